"""From a source to a model that is ready to train."""

import copy
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.utils import logging

from longspan.engine.prepare import prepare
from longspan.engine.support import check_config
from longspan.errors import Refused, first_line
from longspan.models.lora import add_lora
from longspan.models.placement import Placement
from longspan.models.source import Source
from longspan.options.schema import SftOptions


def build_model(
    source: Source, options: SftOptions, placement: Placement, weights: str | None = None, quiet: bool = False
) -> nn.Module:
    """Load, adapt, tile: the engine comes last, so that it checks the model as it will train.

    `weights` is a folder to read the weights from in place of the source.
    """
    with nullcontext() if sys.stderr.isatty() and not quiet else without_progress_bars():
        model = _load(weights or source.name, source, options, placement)
    torch.manual_seed(options.seed)
    return _adapt_and_tile(model, options).train()


def rehearse(source: Source, options: SftOptions, placement: Placement) -> None:
    """Build the model without weights, so that what cannot work is refused before they load."""
    if options.engine == "tiled":
        check_config(source.config)
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        try:
            model = AutoModelForCausalLM.from_config(copy.deepcopy(source.config), **_arguments(options, placement))
        except (ImportError, ValueError) as error:
            raise Refused(
                f"Cannot build {source.name} as a causal language model: {first_line(error)}. "
                "Check --model and --attn_impl."
            ) from error
        _adapt_and_tile(model, options)


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hide transformers' own bars."""
    shown = logging.is_progress_bar_enabled()
    if shown:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


def _adapt_and_tile(model: PreTrainedModel, options: SftOptions) -> nn.Module:
    if options.engine == "stock" and model.supports_gradient_checkpointing:
        # transformers is renaming this method; 5.17 has only the old name.
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    if options.tuner_type == "lora":
        model = add_lora(model, options)
    if options.engine == "tiled":
        prepare(model, options.tile_size, options.offload, attn_impl=options.attn_impl)
    return model


def _arguments(options: SftOptions, placement: Placement) -> dict[str, object]:
    arguments = {"dtype": placement.dtype, "trust_remote_code": options.trust_remote_code}
    if options.engine == "stock" and options.attn_impl != "auto":
        arguments["attn_implementation"] = options.attn_impl
    return arguments


def _load(name: str, source: Source, options: SftOptions, placement: Placement) -> PreTrainedModel:
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            name,
            config=source.config,
            device_map={"": placement.device},
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # reported below, with the names
            **_arguments(options, placement),
        )
    except (OSError, SafetensorError) as error:
        raise Refused(f"Cannot read the weights of {name}: {first_line(error)}. Download them again.") from error
    # transformers fills these with random numbers and goes on.
    if lacking := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
        raise Refused(
            f"The weights of {name} do not fit its config.json: {len(lacking)} are missing or of another shape, "
            f"such as {lacking[0]}. Use a whole causal language model."
        )
    return model
