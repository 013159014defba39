"""`longspan export`: merges a checkpoint's adapter, writes a standard model folder, and can push it to the hub."""

import os
import secrets
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from longspan.commands.push import Repository, check_push
from longspan.evaluation.trained import Trained, find_trained
from longspan.models.as_trained import WeightsAsTrained
from longspan.models.heritage import Heritage
from longspan.options.export import ExportOptions
from longspan.options.idle import notify_idle
from longspan.options.resolve import check_command_values
from longspan.options.schema import TrainOptions
from longspan.runs.card import CARD, Card
from longspan.runs.manifest import sync
from longspan.runs.names import ARGUMENTS
from longspan.runs.stored import is_on_a_hub, read_checkpoint_json
from longspan.serving.check import check_export
from longspan.serving.formats import Formats
from longspan.serving.gguf import LlamaCpp
from longspan.serving.merge import Merger, check_mergeable
from longspan.utils.errors import Failed, Refused, first_line, paths_checked
from longspan.utils.files import check_new_folder, user_path
from longspan.utils.notices import notify
from longspan.utils.stopping import terminated_as_interrupted
from longspan.utils.terminal import Terminal, progress_bar

# These flags change the exported files, so they are refused when a folder is pushed unchanged.
_OF_WRITING = ("output_dir", "torch_dtype", "rope_scaling", "max_model_len", "chat_template")
_OF_PROMPTING = ("system", "use_chat_template", "enable_thinking")
_OF_PUSHING = ("hub_model_id", "hub_private_repo", "hub_token", "commit_message")
_BLANK_TITLE = b"# Model Card for Model ID"  # the title of the blank model card that PEFT writes


def run(given: dict[str, Any]) -> Path:
    terminal = Terminal()
    with terminal.showing_notices(), torch.random.fork_rng([]):
        return _run(*check_command_values(given, ExportOptions), terminal)


def _run(own: ExportOptions, asked: TrainOptions, terminal: Terminal) -> Path:
    without_push = (not own.push_to_hub, _OF_PUSHING, "without --push_to_hub true")
    notify_idle(own, [without_push, (not own.to_gguf, ("llama_cpp_dir",), "without --to_gguf")])
    llama_cpp = LlamaCpp.find(own.to_gguf, own.llama_cpp_dir) if own.to_gguf else None
    if own.push_to_hub:
        check_push(own, asked)
    if asked.quant_bits:
        raise Refused(
            "`export` writes unquantised weights. Leave out --quant_bits: a checkpoint records how it was quantised."
        )
    converts = bool(own.to_gguf or own.to_ollama)
    if converts and not own.adapters and asked.model and user_path(asked.model).is_dir():  # such as an earlier export
        own = own.updated(adapters=asked.model)
        asked = type(asked).model_validate(asked.model_dump(exclude_unset=True, exclude={"model"}))
    trained = find_trained("export", own.adapters, asked)
    ready = _ready_to_push(trained, own, asked) if own.push_to_hub and not converts else None
    folder = ready or _new_folder(trained, own, asked)
    is_adapter = bool(ready and trained.adapter)
    if trained.adapter and not ready:
        check_mergeable(trained.adapter)
    if not ready:
        _apply_prompting(trained)
    formats = Formats.of(trained, llama_cpp, own.to_ollama, asked.max_model_len)
    if is_adapter and trained.adapter and not Card.read(trained.adapter).base_id:
        notify(
            "The base model is a local folder, and its path is not pushed. "
            "Users of the adapter need their own copy of that model, and must name it when loading."
        )
    repository = Repository.open(own, is_adapter, bool(trained.encoder.prompting.system)) if own.push_to_hub else None
    if not ready:
        _export(trained, asked, formats, folder, terminal)
        terminal.say(f"{'Written' if repository else 'Done'}. Model: {folder}", "bold")
        for command in formats.commands(folder):
            terminal.say(f"To run it: {command}")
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
    beside = Path(own.adapters).name if own.adapters and is_on_a_hub(own.adapters) else trained.checkpoint
    name = asked.output_dir or f"{beside}-merged"
    if own.push_to_hub and (user_path(name) / "config.json").exists():
        raise Refused(f"{name} holds a model already. To push that, give it as --model; or give another --output_dir.")
    folder = check_new_folder(name)
    if folder.is_mount():
        raise Refused(f"{folder} is a mount point, which cannot be replaced in one step. Name a folder inside it.")
    return folder


def _apply_prompting(trained: Trained) -> None:
    """Put the chat template, the system prompt and the limit into the tokenizer, which is saved with them."""
    if (tokenizer := trained.blueprint.source.tokenizer) is not None:
        tokenizer.model_max_length = trained.limit or tokenizer.model_max_length
        trained.encoder.prompting.store(tokenizer)


def _export(trained: Trained, asked: TrainOptions, formats: Formats, folder: Path, terminal: Terminal) -> None:
    source, options, card = trained.blueprint.source, trained.options, _card(trained, False)
    trained.check_base()
    of_run = _dtype_of_run(trained)
    dtype = of_run if asked.torch_dtype == "auto" else getattr(torch, asked.torch_dtype)
    # Quantised weights depend on the dtype that they were rounded to first. --torch_dtype is only for the output.
    weights = WeightsAsTrained(source.name, source, options, of_run if options.quant_bits else dtype)
    merger = Merger(trained, weights, dtype)
    model = merger.model
    if not source.is_classifier:
        trained.set_stop_tokens(model)
    with terminated_as_interrupted(), _written_whole(folder) as partial:
        with progress_bar(terminal.console, "writing the weights") as bar:
            for done in merger.write(partial):
                bar.report(done)
        Heritage.of(source, weights, trained.encoder.image_size).complete(partial, model, dtype)
        if card:
            (partial / CARD).write_text(card, "utf-8")
        check_export(partial, source, model.config, options.trust_remote_code)
        if not source.is_classifier:
            formats.write(partial, folder.name, model.generation_config, terminal)


def _dtype_of_run(trained: Trained) -> torch.dtype:
    """The dtype that the checkpoint's run names, or else the base model's own."""
    assert trained.checkpoint
    source, named = trained.blueprint.source, read_checkpoint_json(trained.checkpoint / ARGUMENTS).get("torch_dtype")
    if isinstance(dtype := getattr(torch, str(named).removeprefix("torch."), None), torch.dtype):
        return dtype
    if dtype := source.config.dtype or source.text.dtype:
        return dtype
    return WeightsAsTrained(source.name, source, trained.options, torch.float32).head().dtype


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


@contextmanager
def _written_whole(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder to write to, which becomes `folder` if all goes well."""
    partial = folder.with_name(f".partial-{folder.name}-{secrets.token_hex(4)}")
    try:
        partial.mkdir(parents=True)
        yield partial
        for path in partial.glob(
            "*.safetensors"
        ):  # safetensors makes them private, so a server's user could not read them
            shutil.copymode(partial / "config.json", path)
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
