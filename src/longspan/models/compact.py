""" "Compact" models, which longspan loads itself: those with 4-bit stacked experts, or stored in block FP8 or MXFP4.

transformers cannot serve here. It quantises only linear layers, and runs FP8 and MXFP4 with kernels from the hub. In
this file, `model` is always unquantised, and `config` is the configuration stored with its checkpoint.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers.quantizers_utils import should_convert_module

from longspan.engine.hf.formats import BlockFp8, Bnb4bit, Format, Mxfp4
from longspan.engine.hf.structure import has_stacked_experts, layers_of
from longspan.engine.hf.support import DEQUANTISED, quantisation
from longspan.options.schema import BuildOptions

StoredAs = Callable[[str, torch.Size], Format | None]  # (parameter name, shape) -> its format in the checkpoint


def stored_format(config: PreTrainedConfig, options: BuildOptions) -> str | None:
    """ "FP8" or "MXFP4" if longspan reads the checkpoint in that format itself, or else None.

    With --engine stock and no --quant_bits, transformers reads the checkpoint.
    """
    is_stock = not options.is_tiled and not options.quant_bits
    return None if is_stock else DEQUANTISED.get(quantisation(config).get("quant_method", ""))


def is_compact(model: PreTrainedModel, config: PreTrainedConfig, options: BuildOptions) -> bool:
    if quantisation(config):
        return bool(stored_format(config, options))
    return options.quant_bits == 4 and options.quant_experts and has_stacked_experts(model)


def stays_quantised(options: BuildOptions) -> bool:
    """Whether the weights stay quantised in memory. Full tuning and tensor parallelism dequantise them on loading."""
    return options.tuner_type != "full" and options.tp_size == 1


def held_formats(
    model: PreTrainedModel, config: PreTrainedConfig, options: BuildOptions, stored_as: StoredAs | None = None
) -> dict[str, Format]:
    """The format of each parameter that longspan keeps quantised in memory, by parameter name.

    `stored_as` gives a parameter's format in the checkpoint. Without it, the formats are inferred from `config`.
    """
    if not (is_compact(model, config, options) and stays_quantised(options)):
        return {}
    stored_as = stored_as or partial(_as_configured, quantisation(config))
    in_4_bits = Bnb4bit(options.bnb_4bit_quant_type, options.bnb_4bit_use_double_quant)
    formats, wide = dict[str, Format](), list(model._keep_in_fp32_modules or ())
    for name, x in _frozen_matrices(model):
        stored = stored_as(name, x.shape)
        is_asked = options.quant_bits and (x.ndim == 2 or options.quant_experts) and should_convert_module(name, wide)
        if is_asked and not isinstance(stored, Mxfp4):
            formats[name] = in_4_bits
        elif stored:
            formats[name] = stored
    return formats


def fp8_format(saved: dict[str, Any], rows: int, columns: int) -> BlockFp8:
    """The FP8 format of a matrix, from the quantization_config `saved`. A null block size means one scale in all."""
    height, width = saved.get("weight_block_size", (128, 128)) or (rows, columns)
    return BlockFp8((min(height, rows), min(width, columns)))


def describe_frozen_weights(model: PreTrainedModel, config: PreTrainedConfig, options: BuildOptions) -> list[str]:
    """Notes for the user on which weights stay unquantised, and on what dequantising costs."""
    name, dtype = stored_format(config, options), options.torch_dtype
    if name and not stays_quantised(options):
        cause = "--tuner_type full" if options.tuner_type == "full" else "--tp_size"
        factor = model.dtype.itemsize / (1 if name == "FP8" else 1 / 2 + 1 / Mxfp4.block)
        return [
            f"With {cause} the {name} weights are dequantised to {dtype} as they load, "
            f"and take {factor:.2g} times as much memory."
        ]
    if name == "FP8" and options.quant_bits:
        return ["The FP8 weights are rounded again, to 4 bits. To keep them in FP8, leave out --quant_bits."]
    if name:
        return [
            f"The {name} weights stay as they are, and each layer is dequantised to {dtype} while it computes. "
            f"That costs some time and the memory of one {dtype} layer. Faster {name} arithmetic is not used."
        ]
    if not options.quant_bits or not has_stacked_experts(model) or is_compact(model, config, options):
        return []
    if quantisation(config):
        remedy = "To quantise them to 4 bits, start from the unquantised model"
    else:
        remedy = "To quantise them to 4 bits, start a new run with --quant_bits 4 --quant_experts true"
    return [f"The stacked experts, which are most of this model, stay in {dtype}. {remedy}."]


def _as_configured(saved: dict[str, Any], name: str, shape: torch.Size) -> Format | None:
    if saved.get("quant_method") == "mxfp4":
        return Mxfp4() if len(shape) == 3 else None
    module = name.replace(".base_layer", "").rpartition(".")[0]
    skipped = saved.get("modules_to_not_convert") or saved.get("ignored_layers")
    return fp8_format(saved, *shape[-2:]) if saved and should_convert_module(module, skipped) else None


def _frozen_matrices(model: PreTrainedModel) -> Iterator[tuple[str, nn.Parameter]]:
    """Yield the decoder layers' linear weights and stacked experts, except adapters and weights kept in fp32."""
    inner = set(layers_of(model).modules())
    for path, module in model.named_modules():
        if module not in inner or ".lora_" in path:
            continue
        for name, x in module.named_parameters(path, recurse=False):
            is_stack = x.ndim == 3 and "experts" in name and not name.endswith("bias")
            if (is_stack or (type(module) is nn.Linear and x is module.weight)) and x.dtype == model.dtype:
                yield name, x
