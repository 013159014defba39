"""QLoRA: the layers' frozen matrices in 4 or 8 bits, through bitsandbytes."""

from functools import partial
from importlib.util import find_spec
from typing import Any

from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel
from transformers.quantizers.quantizers_utils import should_convert_module

from longspan.engine.hf.dequantising import has_quantised_tensors
from longspan.engine.hf.quantised import dequantised_forward, is_misread
from longspan.engine.hf.structure import layers_of
from longspan.engine.hf.support import DEQUANTISED, quantisation
from longspan.options.schema import BuildOptions
from longspan.utils.errors import Refused


def settle_quantisation(config: PreTrainedConfig, options: BuildOptions) -> dict[str, Any]:
    """Return the quantisation options that an already quantised checkpoint fixes, and refuse flags that conflict."""
    saved = quantisation(config)
    if saved.get("quant_method") != "bitsandbytes":
        can_be_read = options.quant_bits == 4 and saved.get("quant_method") in DEQUANTISED
        if saved and options.quant_bits and not can_be_read:
            raise Refused(f"The model is already quantised by {saved['quant_method']}. Leave out --quant_bits.")
        return {}
    found: dict[str, Any] = {"quant_bits": 4 if saved.get("load_in_4bit") else 8}
    if found["quant_bits"] == 4:
        found["bnb_4bit_quant_type"] = saved.get("bnb_4bit_quant_type", "fp4")
        found["bnb_4bit_use_double_quant"] = saved.get("bnb_4bit_use_double_quant", False)
    if options.tuner_type == "full":
        raise Refused("The model's weights are quantised, so they cannot train. Use --tuner_type lora.")
    for name in found.keys() & options.model_fields_set:
        if getattr(options, name) not in (None, found[name]):
            remedy = "Use --tuner_type lora" if options.tuner_type == "qlora" else "Use it as it is"
            raise Refused(f"The model is already quantised, with {name} {found[name]}. {remedy}, without --{name}.")
    return found


def require_bitsandbytes(options: BuildOptions) -> None:
    if (options.quant_bits or options.optim == "adamw_8bit") and not find_spec("bitsandbytes"):
        what = "Quantised weights need" if options.quant_bits else "--optim adamw_8bit needs"
        raise Refused(f"{what} bitsandbytes. Run `pip install bitsandbytes`, or install the extra longspan[qlora].")


def loading_arguments(model: PreTrainedModel, options: BuildOptions) -> dict[str, Any]:
    """The arguments that make `from_pretrained` quantise the decoder layers, one tensor at a time.

    `model` is a weightless copy. It shows which linear layers to skip, such as the head or a vision tower.
    """
    wanted = BitsAndBytesConfig(
        load_in_4bit=options.quant_bits == 4,
        load_in_8bit=options.quant_bits == 8,
        bnb_4bit_quant_type=options.bnb_4bit_quant_type,
        bnb_4bit_use_double_quant=options.bnb_4bit_use_double_quant,
        bnb_4bit_compute_dtype=options.torch_dtype,
        llm_int8_skip_modules=unquantised_linears(model),
    )
    return {"quantization_config": wanted}


def unquantised_linears(model: PreTrainedModel) -> list[str]:
    inner = set(layers_of(model).modules())
    return [name for name, x in model.named_modules() if isinstance(x, nn.Linear) and x not in inner]


def ready_for_training(model: Any) -> None:
    for module in model.modules():
        if hasattr(module, "compute_type_is_set"):
            module.compute_dtype, module.compute_type_is_set = model.dtype, True  # override the checkpoint's setting
            module.support_avx512bf16_for_cpu = False  # or validation would repack the weight, and break backward
        if is_misread(module):
            module.forward = partial(dequantised_forward, module)


def packed_size(linear: nn.Linear, options: BuildOptions) -> float:
    """Bytes of `linear`'s matrix once quantised, with a scale per matrix row (8 bits) or per 64 values (4 bits)."""
    count = linear.in_features * linear.out_features
    if options.quant_bits == 8:
        return count + 4 * linear.out_features
    return count / 2 + count / 64 * (1 + 4 / 256 if options.bnb_4bit_use_double_quant else 4)


def with_exact_state(model: nn.Module) -> set[str]:
    """The names of the embeddings, whose optimizer state is never in 8 bits: rare tokens would make it unstable."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    return {name for name, parameter in model.named_parameters() if id(parameter) in tables}


def quantised_names(model: PreTrainedModel, config: PreTrainedConfig, options: BuildOptions) -> list[str]:
    """The linear layers of `model` that the run has yet to quantise. `config` is the checkpoint's own."""
    if has_quantised_tensors(model):
        return []
    inner, skipped = set(layers_of(model).modules()), quantisation(config).get("llm_int8_skip_modules")
    return [
        name
        for name, module in model.named_modules()
        if options.quant_bits and module in inner and type(module) is nn.Linear and not module.weight.requires_grad
        if should_convert_module(name.removesuffix(".base_layer"), skipped)
    ]
