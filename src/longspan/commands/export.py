"""`longspan export`: merges a checkpoint's adapter, writes a standard model folder, and can push it to the hub."""

import os
import secrets
import shlex
import shutil
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from longspan.commands.push import Repository, check_push
from longspan.engine.hf.dequantising import dequantise_parameters
from longspan.engine.hf.quantised import bits_of, dequantised
from longspan.engine.hf.structure import text_config
from longspan.evaluation.trained import Trained, find_trained
from longspan.models.build import load_weights
from longspan.models.lora import load_adapter
from longspan.models.quantise import ready_for_training
from longspan.models.stored import copy_processors, save_tokenizer, save_whole
from longspan.options.export import ExportOptions
from longspan.options.idle import notify_idle
from longspan.options.resolve import check_command_values
from longspan.options.schema import SftOptions, TrainOptions
from longspan.runs.card import CARD, Card
from longspan.runs.manifest import sync
from longspan.runs.names import ARGUMENTS
from longspan.runs.stored import read_checkpoint_json
from longspan.utils.errors import Failed, Refused, first_line, paths_checked
from longspan.utils.files import check_new_folder, user_path
from longspan.utils.notices import notify
from longspan.utils.stopping import terminated_as_interrupted
from longspan.utils.terminal import Terminal

# These flags change the exported files, so they are refused when a folder is pushed unchanged.
_OF_WRITING = ("output_dir", "torch_dtype", "rope_scaling", "max_model_len", "chat_template")
_OF_PROMPTING = ("system", "use_chat_template", "enable_thinking")
_OF_PUSHING = ("hub_model_id", "hub_private_repo", "hub_token", "commit_message")
_BLANK_TITLE = b"# Model Card for Model ID"  # the title of the blank model card that PEFT writes
_UNMERGEABLE = {  # a key in adapter_config.json -> why such an adapter cannot be merged
    "alora_invocation_tokens": "acts only after certain tokens (aLoRA)",
    "layer_replication": "adds layers to its base",
    "num_virtual_tokens": "is a learned prompt",
}
_UNMERGED = "Load it with PEFT, or push it as it is with --merge_lora false --push_to_hub true."


def run(given: dict[str, Any]) -> Path:
    terminal = Terminal()
    with terminal.showing_notices(), torch.random.fork_rng([]):
        return _run(*check_command_values(given, ExportOptions), terminal)


def _run(own: ExportOptions, asked: TrainOptions, terminal: Terminal) -> Path:
    notify_idle(own, [(not own.push_to_hub, _OF_PUSHING, "without --push_to_hub true")])
    if own.push_to_hub:
        check_push(own, asked)
    if asked.quant_bits:
        raise Refused(
            "`export` writes unquantised weights. Leave out --quant_bits: a checkpoint records how it was quantised."
        )
    trained = find_trained("export", own.adapters, asked)
    ready = _ready_to_push(trained, own, asked) if own.push_to_hub else None
    folder = ready or _new_folder(trained, own, asked)
    is_adapter = bool(ready and trained.adapter)
    if trained.adapter and not ready:
        _check_mergeable(trained.adapter)
    if is_adapter and trained.adapter and not Card.read(trained.adapter).base_id:
        notify(
            "The base model is a local folder, and its path is not pushed. "
            "Users of the adapter need their own copy of that model, and must name it when loading."
        )
    repository = Repository.open(own, is_adapter, bool(trained.encoder.prompting.system)) if own.push_to_hub else None
    if not ready:
        _export(trained, own, asked, folder)
        terminal.say(f"{'Written' if repository else 'Done'}. Model: {folder}", "bold")
    if repository:
        card = _card(trained, True) if is_adapter and not _has_card(folder) else None
        again = _command_to_push(trained, own, asked, folder, is_adapter)
        terminal.say(f"Done. Pushed: {repository.push(folder, own.commit_message, card, terminal, again)}", "bold")
    return folder


def _ready_to_push(trained: Trained, own: ExportOptions, asked: TrainOptions) -> Path | None:
    """Return the folder to push unchanged, or None if an export must be written first.

    An adapter with --merge_lora false is pushed unchanged. So is a model folder that is not a training checkpoint, such
    as an earlier export.
    """
    folder = trained.checkpoint or Path(trained.blueprint.source.name)
    if own.merge_lora if trained.adapter else (folder / ARGUMENTS).exists():
        return None
    if not (trained.checkpoint or user_path(asked.model).is_dir()):
        raise Refused(f"{asked.model} is not a local folder. Give a checkpoint as --adapters, or an export as --model.")
    for name in (x for x in (*_OF_WRITING, *_OF_PROMPTING) if x in asked.model_fields_set):
        raise Refused(f"{folder} would be pushed as it is, so --{name} cannot apply. Leave out that flag.")
    return folder


def _new_folder(trained: Trained, own: ExportOptions, asked: TrainOptions) -> Path:
    if not trained.checkpoint or (trained.adapter and not own.merge_lora):
        raise Refused(
            "There is nothing to export. Give a checkpoint as --adapters, with --merge_lora true. "
            "To upload an adapter or a model as it is, add --push_to_hub true."
        )
    name = asked.output_dir or f"{trained.checkpoint}-merged"
    if own.push_to_hub and (user_path(name) / "config.json").exists():
        raise Refused(f"{name} holds a model already. To push that, give it as --model; or give another --output_dir.")
    folder = check_new_folder(name)
    if folder.is_mount():
        raise Refused(f"{folder} is a mount point, which cannot be replaced in one step. Name a folder inside it.")
    return folder


def _check_mergeable(adapter: Path) -> None:
    config = read_checkpoint_json(adapter / "adapter_config.json")
    reasons = [reason for key, reason in _UNMERGEABLE.items() if config.get(key)]
    if reasons:
        raise Refused(f"The adapter in {adapter} cannot be merged: it {reasons[0]}. {_UNMERGED}")


def _export(trained: Trained, own: ExportOptions, asked: TrainOptions, folder: Path) -> None:
    dtype, card = trained.blueprint.placement.dtype, _card(trained, False)
    if trained.blueprint.options.quant_bits and "torch_dtype" in asked.model_fields_set:
        # Quantise from the run's own dtype, to get the weights that it trained on. --torch_dtype is for the output.
        as_run = asked.model_dump(exclude_unset=True, exclude={"torch_dtype"})
        trained = find_trained("export", str(trained.checkpoint), SftOptions.model_validate(as_run))
    model = _merged(trained, dtype)
    with terminated_as_interrupted():
        _write(model, trained, folder, card)


def _card(trained: Trained, is_adapter: bool) -> str | None:
    """The model card's text, or None. A merged model's card names the base model used, which --model may override."""
    assert trained.checkpoint
    source = trained.blueprint.source
    try:
        card = Card.read(trained.checkpoint)
        if not (trained.adapter or card.arguments["model"]):  # a plain model folder, not a training checkpoint
            return _own_card(trained.checkpoint)
        if trained.adapter and not is_adapter:
            base = {"model": source.name, "model_revision": source.revision}
            card = replace(card, arguments=card.arguments | base)
        return card.text(is_adapter, source.auto_class.__name__)
    except (OSError, ValueError, TypeError, KeyError) as error:
        notify(f"No model card is written: cannot read the records in {trained.checkpoint}: {first_line(error)}.")
        return None


def _own_card(folder: Path) -> str | None:
    return (folder / CARD).read_text("utf-8") if (folder / CARD).is_file() else None


def _has_card(folder: Path) -> bool:
    with paths_checked():
        return (folder / CARD).is_file() and _BLANK_TITLE not in (folder / CARD).read_bytes()


def _command_to_push(trained: Trained, own: ExportOptions, asked: TrainOptions, folder: Path, is_adapter: bool) -> str:
    flags: dict[str, Any] = {"adapters": folder, "merge_lora": "false"} if is_adapter else {"model": folder}
    flags |= {"model": asked.model} if is_adapter and trained.base_is_named else {}
    flags |= {"trust_remote_code": "true"} if asked.trust_remote_code else {}
    flags |= {"push_to_hub": "true", "hub_model_id": own.hub_model_id}
    flags |= {} if own.hub_private_repo is None else {"hub_private_repo": str(own.hub_private_repo).lower()}
    flags |= {"commit_message": own.commit_message} if "commit_message" in own.model_fields_set else {}
    flags |= {"hub_token": "TOKEN"} if own.hub_token else {}
    return shlex.join(["longspan", "export", *(x for name, value in flags.items() for x in (f"--{name}", str(value)))])


def _merged(trained: Trained, dtype: torch.dtype) -> PreTrainedModel:
    """Load the model, dequantise it and merge in the adapter.

    Each update is added in fp32, to exactly the weights that the adapter was trained against, and is rounded once.
    """
    assert trained.checkpoint
    # The run's engine decides whether longspan or transformers reads a model in FP8 or MXFP4.
    engine = read_checkpoint_json(trained.checkpoint / ARGUMENTS).get("engine", "tiled")
    source, options = trained.blueprint.source, trained.options.updated(engine=engine)
    trained.check_base()
    ready_for_training(model := load_weights(source.name, source, options, trained.blueprint.placement))
    trained.set_stop_tokens(model)
    dequantise_parameters(model)
    names = _dequantise(model, loaded := trained.blueprint.placement.dtype)
    for parameter in (x for x in model.parameters() if x.dtype == loaded):
        parameter.data = parameter.data.to(dtype)
    if trained.adapter:
        model = _with_adapter(model, trained, dtype)
    for name in (x for x in names if isinstance(trained.blueprint.skeleton.get_submodule(x), Conv1D)):
        weight = model.get_parameter(f"{name}.weight")  # GPT-2's Conv1D stores its weight transposed
        weight.data = weight.data.t().contiguous()
    if not all(x.isfinite().all() for x in model.parameters()):
        raise Failed("The merged weights are not finite. Use an earlier checkpoint, or --torch_dtype float32.")
    return model


def _with_adapter(model: PreTrainedModel, trained: Trained, dtype: torch.dtype) -> PreTrainedModel:
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    if was_tied := head.weight is table.weight:  # untie them, so that an update changes only one
        head.weight = nn.Parameter(head.weight.detach().clone())
    dtypes = {parameter: parameter.dtype for parameter in model.parameters()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Input and output embeddings are no longer tied")  # tying is settled below
        warnings.filterwarnings("ignore", "`lora_bias=True` was passed")  # the merge below raises an error for this
        adapted = load_adapter(model, trained.options, trains=False, in_fp32=True).eval()
        try:
            model = adapted.merge_and_unload()
        except (RuntimeError, ValueError, AttributeError, NotImplementedError) as error:
            cause = first_line(error).rstrip(".")
            raise Refused(f"The adapter in {trained.adapter} cannot be merged: {cause}. {_UNMERGED}") from error
    for parameter in model.parameters():  # modules_to_save may have come in fp32
        parameter.data = parameter.data.to(dtypes.get(parameter, dtype))
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    if is_tied := was_tied and torch.equal(head.weight, table.weight):
        head.weight = table.weight
    model.config.tie_word_embeddings = text_config(model).tie_word_embeddings = is_tied
    return model


def _dequantise(model: PreTrainedModel, dtype: torch.dtype) -> list[str]:
    """Replace each quantised layer with a plain `nn.Linear`. Returns the names of those layers."""
    quantised = {name: module for name, module in model.named_modules() if bits_of(module)}
    for name, module in quantised.items():
        plain = nn.Linear(module.in_features, module.out_features, device="meta")
        plain.weight, plain.bias = nn.Parameter(dequantised(module, dtype)), module.bias
        model.set_submodule(name, plain)
    for name in ("hf_quantizer", "is_quantized", "quantization_method", "is_loaded_in_4bit", "is_loaded_in_8bit"):
        vars(model).pop(name, None)
    vars(model.config).pop("quantization_config", None)
    return list(quantised)


def _write(model: PreTrainedModel, trained: Trained, folder: Path, card: str | None) -> None:
    partial, source = folder.with_name(f".partial-{folder.name}-{secrets.token_hex(4)}"), trained.blueprint.source
    try:
        partial.mkdir(parents=True)
        save_whole(model, partial)
        copy_processors(source.name, partial, source.revision)
        if source.tokenizer is not None:
            source.tokenizer.model_max_length = trained.limit or source.tokenizer.model_max_length
            trained.encoder.prompting.store(source.tokenizer)
            save_tokenizer(source.tokenizer, partial)
        if card:
            (partial / CARD).write_text(card, "utf-8")
        for path in [*partial.rglob("*"), partial]:
            sync(path)
        if os.name != "posix" and folder.exists():
            folder.rmdir()
        partial.rename(folder)  # fails if something has put files in `folder` meanwhile
        sync(folder.parent)
    except (OSError, SafetensorError) as error:
        raise Failed(
            f"Could not write {folder}: {first_line(error)}. Free some disk space, or give another --output_dir."
        ) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
