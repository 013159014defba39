"""Loads a model's weights and makes the model ready to train."""

import copy
import sys
import warnings
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from peft import PeftModel
from safetensors import SafetensorError
from torch import nn
from transformers import PreTrainedModel, modeling_utils
from transformers.pytorch_utils import Conv1D

from longspan.engine.hf.structure import stack_of, text_config
from longspan.engine.hf.support import DEQUANTISED, check_model, quantisation
from longspan.engine.offload.weights import onload_layers
from longspan.engine.planner.choose import Planner
from longspan.engine.planner.memory import MemoryBudget
from longspan.engine.selfcheck.parity import check_exact
from longspan.engine.tables import is_table
from longspan.engine.tiled.moe_aux_loss import routers_of
from longspan.engine.tiled.rank_sync import Parallelism
from longspan.models.adapter_files import AdapterFiles
from longspan.models.compact import held_formats, is_compact
from longspan.models.compact_weights import CompactWeights
from longspan.models.divide import divide, fill, hollow_model, loads_in_shares, untie_if_stored_apart
from longspan.models.divisible import check_division
from longspan.models.hub_code import import_bitsandbytes
from longspan.models.lora import add_lora, load_adapter, tied_transposes
from longspan.models.placement import Placement
from longspan.models.quantise import loading_arguments, ready_for_training
from longspan.models.runner import choose_runner
from longspan.models.source import SCORE, Source
from longspan.models.stored import StoredWeights, tensor_files, unfitting, unreadable
from longspan.models.tower import check_unfrozen, tunable_parameters
from longspan.options.schema import BuildOptions, ObjectiveOptions
from longspan.parallel.layout import Layout
from longspan.parallel.shard_spec import ShardSpec
from longspan.utils.errors import Refused, first_line
from longspan.utils.swap import swapped, swapped_item
from longspan.utils.terminal import without_progress_bars

_SAVES_QUANTISED = "--modules_to_save names a quantised matrix, which cannot train. Put it in --target_modules instead."


def load_model(
    source: Source,
    options: BuildOptions,
    placement: Placement,
    layout: Layout | None = None,
    weights: str | None = None,
    quiet: bool = False,
    *,
    parallelism: Parallelism | None = None,
    budget: MemoryBudget | None = None,
    planner: Planner | None = None,
    trains: bool = True,
) -> tuple[PreTrainedModel | PeftModel, ShardSpec]:
    """Load and quantise a model, add its adapters, split it over the ranks, and attach the engine, in that order.

    Training, reference models and inference all use this. Adapters are initialised before the split, so that they start
    with the same values in every parallel layout. The engine comes last, so that it checks the final model.

    `weights` is a folder to read the weights from in place of the source. `parallelism`, `budget` and `planner` go to
    the engine. If `trains` is false, the model is frozen and its only adapter is `options.adapters`, if given.
    """
    layout = layout or Layout()
    name, stored, shard_spec = weights or source.name, None, ShardSpec(layout)
    if loads_in_shares(options):
        model, stored = _hollow(name, source, options, placement)
    else:
        model = load_weights(name, source, options, placement, quiet)
    ready_for_training(model)
    if trains:
        torch.manual_seed(options.seed)
        adapted = _adapt(model, options)
    else:
        adapted = load_adapter(model, options, trains=False) if options.adapters else model
        adapted.requires_grad_(False)
    if not stored:
        _move_ends(model, placement.device)
    if options.is_divided:
        shard_spec = divide(adapted, model, source.config, stored, options, layout, placement.device)
    choose_runner(options).attach(adapted, parallelism, budget, planner)
    return adapted.train(trains), shard_spec


def _move_ends(model: PreTrainedModel, device: torch.device) -> None:
    """Move everything but the decoder layers to `device`, for a model that was loaded into CPU memory."""
    if model.device != device:
        with swapped_item((stack := stack_of(model)).owner._modules, stack.name, nn.ModuleList()):
            nn.Module.to(model, device)


def build_on_meta(source: Source, options: BuildOptions, placement: Placement, trains: bool = True) -> PreTrainedModel:
    """Build the model without weights, so that what cannot work is refused before they load."""
    choose_runner(options).check_config(source.config, placement.device.type)
    import_bitsandbytes(options)
    check_division(source.config, options)
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        model = _weightless(source, options, placement)
        if options.quant_bits and options.shard == "full" and any(isinstance(x, Conv1D) for x in model.modules()):
            raise Refused("--shard full cannot quantise this model's transposed matrices. Use --shard optimizer.")
        if trains:
            if tied_transposes(_adapt(model, options)) and options.is_divided:
                raise Refused("An adapter with tied embeddings cannot be divided. Leave out --shard and --tp_size.")
            check_unfrozen(model, options)
        else:
            model.requires_grad_(False)
        if options.is_tiled:
            check_model(model)
            check_exact(model)
        if options.router_aux_loss_coef:
            routers_of(model)
        if options.quant_bits:
            _check_saved_modules(model)
        if any(".original_module." in name for name in held_formats(model, source.config, options)):
            raise Refused(_SAVES_QUANTISED)
    return model


def with_adapters_vocabulary(source: Source, options: BuildOptions, placement: Placement) -> Source:
    """Resize the vocabulary in `source.config` to that of the adapter's embeddings, if it holds any."""
    if not options.adapters:
        return source
    choose_runner(options).check_config(source.config, placement.device.type)
    with warnings.catch_warnings(action="ignore"):
        size = AdapterFiles(options.adapters, _weightless(source, options, placement)).vocabulary()
    if not size or size == source.text.vocab_size:
        return source
    stored, source.text.vocab_size = source.text.vocab_size, size
    return replace(source, stored_vocabulary=stored)


def _check_saved_modules(model: PreTrainedModel) -> None:
    """Refuse --modules_to_save on a linear layer inside the decoder layers, since all of those will be quantised."""
    inner: list[Any] = [x for part in model.modules() if isinstance(part, nn.ModuleList) for x in part.modules()]
    for saved in (x.original_module for x in inner if hasattr(x, "original_module")):
        if any(isinstance(part, nn.Linear) for part in saved.modules()):
            raise Refused(_SAVES_QUANTISED)


def _weightless(source: Source, options: BuildOptions, placement: Placement) -> PreTrainedModel:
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


def _adapt(model: PreTrainedModel, options: BuildOptions) -> nn.Module:
    for parameter in set(model.parameters()) - tunable_parameters(model, options):
        parameter.requires_grad = False
    for owner in (model, text_config(model)):
        if options.router_aux_loss_coef and hasattr(owner, "router_aux_loss_coef"):
            owner.router_aux_loss_coef = options.router_aux_loss_coef
    if isinstance(options, ObjectiveOptions) and options.objective.compares:
        _switch_off_dropout(model)
    if options.tuner_type == "full":
        return model
    return load_adapter(model, options) if options.adapters else add_lora(model, options, options.model_revision)


def _switch_off_dropout(model: nn.Module) -> None:
    """Set all dropout and router jitter to 0. A preference loss would mistake their noise for a change in the model."""
    for module in model.modules():
        for name, value in vars(module).items():
            is_rate = name.endswith(("dropout", "jitter_noise")) or (isinstance(module, nn.Dropout) and name == "p")
            if is_rate and isinstance(value, float):
                setattr(module, name, 0.0)


def _arguments(options: BuildOptions, placement: Placement) -> dict[str, object]:
    arguments = {"dtype": placement.dtype, "trust_remote_code": options.trust_remote_code}
    is_chosen = not options.is_tiled and options.attn_impl != "auto"  # the engine brings its own kernels
    return arguments | ({"attn_implementation": options.attn_impl} if is_chosen else {})


def _hollow(
    name: str, source: Source, options: BuildOptions, placement: Placement
) -> tuple[PreTrainedModel, StoredWeights]:
    model = hollow_model(name, source, **_arguments(options, placement))
    if is_compact(model, source.config, options):
        stored: StoredWeights = CompactWeights(name, model, source, options, placement)
    elif tensor_files(name, source.revision):
        stored = StoredWeights(name, model, source)
    else:
        raise Refused(
            f"{name} has no safetensors weights, so a rank cannot read only its share. "
            "Load it with transformers and save it again with `save_pretrained`."
        )
    untie_if_stored_apart(model, stored)
    return model, stored


def load_weights(
    name: str, source: Source, options: BuildOptions, placement: Placement, quiet: bool = False
) -> PreTrainedModel:
    offloads = options.offload_weights and options.can_offload_weights and options.tuner_type != "full"
    has_tables = bool(getattr(source.text, "ple_layer_ids", None)) and options.tuner_type != "full"
    device = torch.device("cpu") if offloads or has_tables else placement.device
    model = _read_weights(name, source, options, placement, device, quiet)
    if has_tables and not offloads:
        for table in (x for path, x in model.named_parameters() if is_table(path)):
            table.requires_grad = False
        _move_ends(model, placement.device)
        onload_layers(list(stack_of(model).layers), placement.device)
    return model


def _quiet_about(source: Source) -> AbstractContextManager[None]:
    """Silence transformers' report that a new head is missing from the files, and that the LM head is not used."""
    return swapped(modeling_utils.logger, "warning", lambda *_, **__: None) if source.has_new_head else nullcontext()


def _read_weights(
    name: str, source: Source, options: BuildOptions, placement: Placement, device: torch.device, quiet: bool
) -> PreTrainedModel:
    may_be_compact = options.quant_bits or quantisation(source.config)
    if may_be_compact and is_compact(_weightless(source, options, placement), source.config, options):
        model, stored = _hollow(name, source, options, placement)
        fill(model, stored, name, device)
        return model.eval()
    config = copy.deepcopy(source.config)
    config.get_text_config(decoder=True).vocab_size = source.stored_vocabulary or source.text.vocab_size
    if quantisation(config).get("quant_method") in DEQUANTISED and not options.trust_remote_code:
        config.quantization_config = quantisation(config) | {"dequantize": True}  # its kernels are from the hub
    quantises = options.quant_bits and not quantisation(source.config)
    quantising = loading_arguments(_weightless(source, options, placement), options) if quantises else {}
    try:
        with nullcontext() if sys.stderr.isatty() and not quiet else without_progress_bars(), _quiet_about(source):
            model, report = source.auto_class.from_pretrained(
                name,
                revision=source.revision,
                config=config,
                device_map={"": device},
                output_loading_info=True,
                use_kernels=False,  # on a GPU it would download kernels from the hub, and swap them in
                ignore_mismatched_sizes=True,  # mismatches are refused below, by name
                **_arguments(options, placement),
                **quantising,
            )
    except (OSError, SafetensorError) as error:
        raise unreadable(name, error) from error
    if source.has_new_head and SCORE in report["missing_keys"]:
        report["missing_keys"].remove(SCORE)
        nn.init.zeros_(model.get_parameter(SCORE))
    # transformers would fill missing or mismatched weights with random numbers and carry on.
    if lacking := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
        raise unfitting(name, lacking)
    if source.stored_vocabulary:  # the adapter then replaces the new rows
        model.resize_token_embeddings(source.text.vocab_size, mean_resizing=False)
    return model
