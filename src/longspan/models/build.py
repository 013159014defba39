"""From a source to a model that is ready to train."""

import copy
import dataclasses
import sys
import warnings
from contextlib import nullcontext
from typing import Any

import torch
from peft import PeftModel
from safetensors import SafetensorError
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from longspan.engine.fused.liger import check_liger
from longspan.engine.hf.structure import stack_of, text_config, text_parameters
from longspan.engine.hf.support import check_config, check_model, quantisation
from longspan.engine.prepare import prepare
from longspan.engine.selfcheck.parity import check_exact
from longspan.engine.settings import EngineConfig
from longspan.engine.tiled.moe_aux_loss import routers_of
from longspan.errors import Refused, first_line
from longspan.models.divide import divide, hollow_model, loads_in_shares, untie_if_stored_apart
from longspan.models.divisible import check_division
from longspan.models.hub_code import check_stock_kernels, import_bitsandbytes
from longspan.models.lora import add_lora
from longspan.models.placement import Placement
from longspan.models.quantise import loading_arguments, ready_for_training
from longspan.models.source import Source
from longspan.models.stored import StoredWeights, unfitting, unreadable
from longspan.options.schema import SftOptions
from longspan.parallel.layout import Layout
from longspan.parallel.shard_spec import ShardSpec
from longspan.swap import swapped_item
from longspan.terminal import without_progress_bars


def build_model(
    source: Source, options: SftOptions, placement: Placement, weights: str | None = None, quiet: bool = False
) -> PreTrainedModel | PeftModel:
    """For one rank that holds it all."""
    return build_share(source, options, placement, Layout(), weights, quiet)[0]


def build_share(
    source: Source,
    options: SftOptions,
    placement: Placement,
    layout: Layout,
    weights: str | None = None,
    quiet: bool = False,
) -> tuple[PreTrainedModel | PeftModel, ShardSpec]:
    """Load and quantise, adapt, divide, tile. `weights` is a folder to read the weights from in place of the source.

    Adapters start before the division, so that every layout starts alike. The engine comes last, so that it checks the
    model as it will train.
    """
    name, stored, shard_spec = weights or source.name, None, ShardSpec(layout)
    if loads_in_shares(options):
        model = hollow_model(name, source, **_arguments(options, placement))
        untie_if_stored_apart(model, stored := StoredWeights(name, model))
    else:
        model = load_weights(name, source, options, placement, quiet)
    ready_for_training(model)
    torch.manual_seed(options.seed)
    adapted = _adapt(model, options)
    if not stored:
        move_ends(model, placement.device)
    if options.is_divided:
        shard_spec = divide(adapted, model, source.config, stored, options, layout, placement.device)
    if options.engine == "tiled":
        prepare(adapted, attn_impl=options.attn_impl, **vars(engine_config(options)))
    return adapted.train(), shard_spec


def move_ends(model: PreTrainedModel, device: torch.device) -> None:
    """For a model that was loaded on the host, where the engine leaves the layers' weights."""
    if model.device != device:
        with swapped_item((stack := stack_of(model)).owner._modules, stack.name, nn.ModuleList()):
            nn.Module.to(model, device)


def engine_config(options: SftOptions) -> EngineConfig:
    asked = {field.name: getattr(options, field.name) for field in dataclasses.fields(EngineConfig)}
    return EngineConfig(**{name: value for name, value in asked.items() if value != "auto"})


def build_on_meta(source: Source, options: SftOptions, placement: Placement, trains: bool = True) -> PreTrainedModel:
    """Build the model without weights, so that what cannot work is refused before they load."""
    if options.engine == "tiled":
        check_config(source.config)
        if options.use_liger_kernel is True:
            check_liger(placement.device.type)
        if options.offload_weights and options.quant_bits == 8:
            raise Refused("--offload_weights cannot move 8-bit weights. Use --quant_bits 4, or leave it out.")
    else:
        check_stock_kernels(source.config, options, placement.device.type)
    import_bitsandbytes(options)
    check_division(source.config, options)
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        model = _weightless(source, options, placement)
        if options.quant_bits and options.shard == "full" and any(isinstance(x, Conv1D) for x in model.modules()):
            raise Refused("--shard full cannot quantise this model's transposed matrices. Use --shard optimizer.")
        _adapt(model, options) if trains else model.requires_grad_(False)
        if options.engine == "tiled":
            check_model(model)
            check_exact(model)
        if options.router_aux_loss_coef:
            routers_of(model)
        layers: list[Any] = [x for part in model.modules() if isinstance(part, nn.ModuleList) for x in part.modules()]
        for saved in (x.original_module for x in layers if options.quant_bits and hasattr(x, "original_module")):
            if any(isinstance(part, nn.Linear) for part in saved.modules()):
                raise Refused("--modules_to_save names a quantised matrix, which cannot train. Adapt it instead.")
    return model


def _weightless(source: Source, options: SftOptions, placement: Placement) -> PreTrainedModel:
    config = copy.deepcopy(source.config)
    vars(config).pop("quantization_config", None)
    try:
        with torch.device("meta"):
            return source.auto_class.from_config(config, **_arguments(options, placement))
    except (ImportError, ValueError) as error:
        raise Refused(
            f"Cannot build {source.name} as a causal language model: {first_line(error)}. "
            "Check --model and --attn_impl."
        ) from error


def _adapt(model: PreTrainedModel, options: SftOptions) -> nn.Module:
    if options.engine == "stock" and model.supports_gradient_checkpointing:
        # transformers is renaming this method; 5.17 has only the old name.
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    for parameter in set(model.parameters()) - text_parameters(model):  # a vision tower is kept as it is
        parameter.requires_grad = False
    for owner in (model, text_config(model)) if options.router_aux_loss_coef else ():
        if hasattr(owner, "router_aux_loss_coef"):
            owner.router_aux_loss_coef = options.router_aux_loss_coef
    return model if options.tuner_type == "full" else add_lora(model, options)


def _arguments(options: SftOptions, placement: Placement) -> dict[str, object]:
    arguments = {"dtype": placement.dtype, "trust_remote_code": options.trust_remote_code}
    if options.engine == "stock" and options.attn_impl != "auto":
        arguments["attn_implementation"] = options.attn_impl
    return arguments


def load_weights(
    name: str, source: Source, options: SftOptions, placement: Placement, quiet: bool = False
) -> PreTrainedModel:
    offloads = options.offload_weights and options.engine == "tiled" and options.tuner_type != "full"
    quantises = options.quant_bits and not quantisation(source.config)
    quantising = loading_arguments(_weightless(source, options, placement), options) if quantises else {}
    try:
        with nullcontext() if sys.stderr.isatty() and not quiet else without_progress_bars():
            model, report = source.auto_class.from_pretrained(
                name,
                config=copy.deepcopy(source.config),
                device_map={"": "cpu" if offloads else placement.device},
                output_loading_info=True,
                use_kernels=False,  # on a GPU it would download kernels from the hub, and swap them in
                ignore_mismatched_sizes=True,  # reported below, with the names
                **_arguments(options, placement),
                **quantising,
            )
    except (OSError, SafetensorError) as error:
        raise unreadable(name, error) from error
    # transformers fills these with random numbers and goes on.
    if lacking := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
        raise unfitting(name, lacking)
    return model
