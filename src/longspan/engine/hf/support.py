"""The models and settings that the engine refuses, and the families that are tested and so need no self-check."""

from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss, ForSequenceClassificationLoss
from transformers.modeling_layers import GenericForSequenceClassification

from longspan.batch.visual import Kind
from longspan.engine.hf.adapters import has_adapted_convolution, unknown_settings
from longspan.engine.hf.embed_and_head import follows_length
from longspan.engine.hf.hub_kernels import check_no_hub_kernels
from longspan.engine.hf.quantised import bits_of
from longspan.engine.hf.structure import CLASSIFIER, head_of, is_classifier, layers_of
from longspan.engine.tables import device_parameters
from longspan.parallel.fsdp_hooks import is_sharded
from longspan.utils.errors import Refused

# Families whose gradients are tested against the stock model's, with settings that exercise each of their features.
FAMILIES = (
    *("llama", "qwen2", "qwen3", "mistral", "phi3", "olmo2", "glm4", "gpt2", "granite", "cohere"),
    *("gemma2", "gemma3_text", "gemma3", "gemma4_text", "gpt_oss", "deepseek_v3"),
    *("mixtral", "qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_text", "qwen3_5", "qwen3_5_moe_text"),
    *("qwen4_text", "qwen4", "qwen4_moe_text", "qwen4_moe", "deepseek_v32", "glm_moe_dsa"),
)
# Families whose gradients and replies are tested against the stock model's with images, and with videos.
IMAGE_FAMILIES = "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "gemma4_unified", "mistral3", "smolvlm"
VIDEO_FAMILIES = "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma4"
# The `quant_method`s of checkpoints that longspan's commands load themselves, and dequantise one layer at a time.
DEQUANTISED = {"fp8": "FP8", "mxfp4": "MXFP4"}
_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", CLASSIFIER)


def check_config(config: PreTrainedConfig) -> None:
    """Refuse a model whose config shows that it is unsupported. This can run before any weights load."""
    family, text = config.model_type, config.get_text_config(decoder=True)
    if not getattr(text, "is_causal", True) or getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        raise cannot(f"this {family} model's bidirectional attention")
    if (method := quantisation(config).get("quant_method")) not in (None, "bitsandbytes", *DEQUANTISED):
        raise cannot(f"this {family} model's {method} weights", "it needs a bf16 or bitsandbytes checkpoint")


def stock_class(model: PreTrainedModel) -> type[PreTrainedModel]:
    """Return the class that defines the model's `forward`. That skips the subclass which FSDP2 creates."""
    kinds = type(model).__mro__
    return next(x for x in kinds if "forward" in vars(x) or GenericForSequenceClassification in x.__bases__)


def language_class(model: PreTrainedModel) -> type[PreTrainedModel]:
    """Return the class that self-checks run. For a classifier, that is the language model with the same backbone."""
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(model.config)] if is_classifier(model) else stock_class(model)


def has_relative_positions(model: PreTrainedModel) -> bool:
    """Whether adding one number to all positions of a row is known to change nothing, as with plain RoPE."""
    return is_tested(model) and model.config.model_type != "gpt2"


def is_tested(model: PreTrainedModel) -> bool:
    return model.config.model_type in FAMILIES and _is_stock(model)


def is_tested_with(model: PreTrainedModel, kind: Kind) -> bool:
    return model.config.model_type in (IMAGE_FAMILIES if kind == "image" else VIDEO_FAMILIES) and _is_stock(model)


def _is_stock(model: PreTrainedModel) -> bool:
    kind = stock_class(model)
    return kind.__module__.startswith("transformers.models.") and kind.__name__.endswith(_HEADS)


def quantisation(config: PreTrainedConfig) -> dict[str, Any]:
    """Return the quantisation settings in `config` as a dict, which is empty for an unquantised model."""
    found = getattr(config, "quantization_config", None) or {}
    found = dict(found if isinstance(found, dict) else found.to_dict())
    method = found.get(
        "quant_method", "bitsandbytes" if found.get("load_in_4bit") or found.get("load_in_8bit") else "quantised"
    )
    return found and found | {"quant_method": getattr(method, "value", method)}


def check_model(model: PreTrainedModel, offload_weights: bool = False) -> None:
    """Refuse an unsupported model. This runs before every call, as adapters and wrappers can be added at any time."""
    check_config(model.config)
    if name := DEQUANTISED.get(quantisation(model.config).get("quant_method", "")):
        raise Refused(
            f"The tiled engine cannot run transformers' {name} layers. Load the model with dequantize=True in its "
            "quantization_config, or train it with `longspan sft`, which keeps the weights quantised."
        )
    check_no_hub_kernels(model)
    if model.config.model_type in FAMILIES and not is_tested(model) and not model.is_remote_code():
        raise cannot(f"{type(model).__name__}, whose forward is not that of transformers' causal language model,")
    try:
        layers = layers_of(model)
    except Refused as error:
        raise cannot(f"this {model.config.model_type} model", str(error)) from None
    if is_classifier(model) and not (is_tested(model) or _is_generic_classifier(model)):
        raise cannot(f"{type(model).__name__}, whose forward is not that of transformers' generic classifier,")
    if head_of(model) is None:
        raise cannot(f"this {model.config.model_type} model", f"{type(model).__name__} has no output embeddings")
    if any(follows_length(getattr(module, "rope_type", None)) for module in layers[0].modules()):
        raise cannot("rotary positions that each layer scales by the row's length")
    usual = ForSequenceClassificationLoss if is_classifier(model) else ForCausalLMLoss
    if getattr(model, "_loss_function", usual) is not usual:
        raise cannot("a custom loss_function")
    if getattr(model.get_input_embeddings(), "neftune_noise_alpha", None):
        raise cannot("NEFTune, whose noise depends on a row's length,")
    for adapter in getattr(model, "peft_config", {}).values():
        check_adapter(adapter)
    if has_adapted_convolution(layers):
        raise cannot("LoRA on a convolution", "the layer reads the convolution's weight, and never calls the adapter")
    _check_quantised(model, offload_weights)
    _check_placement(model, offload_weights)


def check_adapter(adapter: object) -> None:
    kind = getattr(getattr(adapter, "peft_type", None), "value", "unknown")
    if kind != "LORA":
        raise cannot(f"{kind} adapters (it runs LoRA)")
    if getattr(adapter, "alora_invocation_tokens", None):
        raise cannot("activated LoRA, which depends on a token's place in its row,")
    if unknown := unknown_settings(adapter):
        raise cannot(f"LoRA with `{unknown[0]}`")


def _is_generic_classifier(model: PreTrainedModel) -> bool:
    is_generic = type(model).forward is GenericForSequenceClassification.forward
    return is_generic and type(model.config) in MODEL_FOR_CAUSAL_LM_MAPPING


def _check_quantised(model: PreTrainedModel, offload_weights: bool) -> None:
    modules: list[Any] = [module for module in model.modules() if bits_of(module)]
    if any(bits_of(module) == 8 for module in head_of(model).modules()):
        raise cannot("an 8-bit head")
    for module in modules:
        if module.weight.requires_grad:
            raise cannot("8-bit layers whose own weights train")
        if getattr(getattr(module.weight, "quant_state", None), "packing_format_for_cpu", False):
            raise Refused("bitsandbytes has repacked this model's weights for inference on a CPU. Load it again.")
        if offload_weights and bits_of(module) == 8:
            raise Refused("offload_weights cannot move 8-bit weights. Use 4 bits, or leave out offload_weights.")


def _check_placement(model: PreTrainedModel, offload_weights: bool) -> None:
    devices: set[torch.device] = set()
    movable = set(layers_of(model).parameters() if offload_weights else ())
    for parameter in device_parameters(model):
        if is_sharded(parameter):
            if parameter in movable and not parameter.requires_grad:
                raise Refused("offload_weights cannot move sharded weights. Use FSDP2's own offload_policy.")
        elif parameter not in movable:
            devices.add(parameter.device)
    if len(devices) > 1:
        raise cannot(f"a model that is spread over {', '.join(sorted(map(str, devices)))}")


def cannot(what: str, why: str | None = None) -> Refused:
    return Refused(
        f"The tiled engine cannot yet run {what} exactly{f': {why}' if why else ''}. "
        "To run without tiles, pass `--engine stock` on the command line, or do not call `longspan.prepare` in Python."
    )
