"""`longspan export`: a checkpoint as a standard model folder, with its adapter merged in."""

import os
import secrets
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

from longspan.engine.hf.dequantising import dequantise_parameters
from longspan.engine.hf.quantised import bits_of, dequantised
from longspan.engine.hf.structure import text_config
from longspan.errors import Failed, Refused, first_line
from longspan.files import check_new_folder
from longspan.infer.trained import Trained, find_trained
from longspan.models.stored import copy_processors, save_tokenizer, save_whole
from longspan.options.adapter import read_checkpoint_json
from longspan.options.commands import ExportOptions
from longspan.options.resolve import check_command_values
from longspan.options.schema import SftOptions
from longspan.stopping import terminated_as_interrupted
from longspan.terminal import Terminal
from longspan.train.checkpoints.manifest import sync


def export(**given: Any) -> Path:
    """Takes the command's flags as keywords, and returns the new folder. It works on the CPU."""
    own, asked, notices = check_command_values(given, ExportOptions)
    terminal = Terminal()
    with terminal.showing_warnings():
        trained = find_trained("export", own.adapters, asked)
        if not trained.checkpoint or (trained.adapter and not own.merge_lora):
            raise Refused("There is nothing to export. Give a checkpoint as --adapters, with --merge_lora true.")
        if asked.quant_bits:
            raise Refused("`export` writes unquantised weights. Leave out --quant_bits: a checkpoint has its own.")
        folder = check_new_folder(asked.output_dir or f"{trained.checkpoint}-merged")
        if folder.is_mount():
            raise Refused(f"{folder} is a mount point, which cannot be replaced in one step. Name a folder inside it.")
        for notice in notices + trained.notices:
            terminal.note(notice)
        if trained.blueprint.options.system:
            terminal.note("The run had a --system prompt, which the folder cannot hold. Send it with each request.")
        dtype = trained.blueprint.placement.dtype
        if trained.blueprint.options.quant_bits and "torch_dtype" in asked.model_fields_set:
            as_run = asked.model_dump(exclude_unset=True, exclude={"torch_dtype"})  # which quantising starts from
            trained = find_trained("export", own.adapters, SftOptions.model_validate(as_run))
        model = _merged(trained, dtype)
        with terminated_as_interrupted():
            _write(model, trained, folder)
    terminal.say(f"Done. Model: {folder}", "bold")
    return folder


def _merged(trained: Trained, dtype: torch.dtype) -> PreTrainedModel:
    """Each update is added in fp32 and rounded once, into the very weights that it was trained against."""
    model = _as_loaded_by_its_run(trained).load_base()
    dequantise_parameters(model)
    names = _dequantise(model, loaded := trained.blueprint.placement.dtype)
    for parameter in (x for x in model.parameters() if x.dtype == loaded):
        parameter.data = parameter.data.to(dtype)
    if trained.adapter:
        model = _with_adapter(model, trained, dtype)
    for name in (x for x in names if isinstance(trained.blueprint.skeleton.get_submodule(x), Conv1D)):
        weight = model.get_parameter(f"{name}.weight")  # GPT-2's own layers hold it transposed
        weight.data = weight.data.t().contiguous()
    if not all(x.isfinite().all() for x in model.parameters()):
        raise Failed("The merged weights are not finite. Use an earlier checkpoint, or --torch_dtype float32.")
    return model


def _as_loaded_by_its_run(trained: Trained) -> Trained:
    """The engine decides who reads a checkpoint in FP8 or MXFP4."""
    assert trained.checkpoint
    engine = read_checkpoint_json(trained.checkpoint / "args.json").get("engine", "tiled")
    return replace(trained, blueprint=trained.blueprint.with_options(engine=engine))


def _with_adapter(model: PreTrainedModel, trained: Trained, dtype: torch.dtype) -> PreTrainedModel:
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    if was_tied := head.weight is table.weight:  # an update to one of them must not reach the other
        head.weight = nn.Parameter(head.weight.detach().clone())
    dtypes = {parameter: parameter.dtype for parameter in model.parameters()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Input and output embeddings are no longer tied")  # which is decided below
        model = trained.adapt(model, in_fp32=True).merge_and_unload()
    for parameter in model.parameters():  # modules_to_save may have come in fp32
        parameter.data = parameter.data.to(dtypes.get(parameter, dtype))
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    if is_tied := was_tied and torch.equal(head.weight, table.weight):
        head.weight = table.weight
    model.config.tie_word_embeddings = text_config(model).tie_word_embeddings = is_tied
    return model


def _dequantise(model: PreTrainedModel, dtype: torch.dtype) -> list[str]:
    """Returns the names of the layers that were quantised."""
    quantised = {name: module for name, module in model.named_modules() if bits_of(module)}
    for name, module in quantised.items():
        plain = nn.Linear(module.in_features, module.out_features, device="meta")
        plain.weight, plain.bias = nn.Parameter(dequantised(module, dtype)), module.bias
        model.set_submodule(name, plain)
    for name in ("hf_quantizer", "is_quantized", "quantization_method", "is_loaded_in_4bit", "is_loaded_in_8bit"):
        vars(model).pop(name, None)
    vars(model.config).pop("quantization_config", None)
    return list(quantised)


def _write(model: PreTrainedModel, trained: Trained, folder: Path) -> None:
    partial, source = folder.with_name(f".partial-{folder.name}-{secrets.token_hex(4)}"), trained.blueprint.source
    try:
        partial.mkdir(parents=True)
        save_whole(model, partial)
        copy_processors(source.name, partial, source.revision)
        if source.tokenizer is not None:
            source.tokenizer.model_max_length = trained.limit or source.tokenizer.model_max_length
            save_tokenizer(source.tokenizer, partial)
        for path in [*partial.rglob("*"), partial]:
            sync(path)
        if os.name != "posix" and folder.exists():
            folder.rmdir()
        partial.rename(folder)  # which fails if the folder has got any files meanwhile
        sync(folder.parent)
    except (OSError, SafetensorError) as error:
        raise Failed(
            f"Could not write {folder}: {first_line(error)}. Free some disk space, or name another."
        ) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
