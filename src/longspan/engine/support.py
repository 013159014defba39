"""Which models the engine runs exactly. Any other is refused, by name."""

from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from longspan.engine.quantised import bits_of
from longspan.engine.units import is_sharded
from longspan.errors import Refused

# Families whose gradients the tests compare with the stock model's.
FAMILIES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}


def check_config(config: PreTrainedConfig) -> None:
    """What can be told before any weights load."""
    family = config.model_type
    if family not in FAMILIES:
        raise _cannot(f"{family} models (it runs {', '.join(FAMILIES)})")
    if kinds := set(getattr(config, "layer_types", None) or ()) - {"full_attention"}:
        raise _cannot(f"this {family} model's {', '.join(sorted(kinds))} layers")
    if not getattr(config, "is_causal", True):
        raise _cannot(f"this {family} model's bidirectional attention")
    if (method := quantisation(config).get("quant_method")) not in (None, "bitsandbytes"):
        raise _cannot(f"this {family} model's {method} weights (it runs bitsandbytes')")


def quantisation(config: PreTrainedConfig) -> dict[str, Any]:
    """How the weights that go with `config` are quantised. Empty if they are not."""
    found = getattr(config, "quantization_config", None) or {}
    found = dict(found if isinstance(found, dict) else found.to_dict())
    method = found.get(
        "quant_method", "bitsandbytes" if found.get("load_in_4bit") or found.get("load_in_8bit") else "quantised"
    )
    return found and found | {"quant_method": getattr(method, "value", method)}


def check_model(model: PreTrainedModel, offload_weights: bool = False) -> None:
    """Runs before every call, because adapters and wrappers can be added after `prepare`."""
    check_config(model.config)
    stock = getattr(transformers, FAMILIES[model.config.model_type])
    if not isinstance(model, stock) or type(model).forward is not stock.forward:
        raise _cannot(f"{type(model).__name__}, whose forward is not that of transformers' {stock.__name__},")
    if model.loss_function is not ForCausalLMLoss:
        raise _cannot("a custom loss_function")
    if getattr(model.get_input_embeddings(), "neftune_noise_alpha", None):
        raise _cannot("NEFTune, whose noise depends on a row's length,")
    for adapter in getattr(model, "peft_config", {}).values():
        check_adapter(adapter)
    _check_quantised(model, offload_weights)
    _check_placement(model, offload_weights)


def check_adapter(adapter: object) -> None:
    kind = getattr(getattr(adapter, "peft_type", None), "value", "unknown")
    if kind != "LORA":
        raise _cannot(f"{kind} adapters (it runs LoRA)")
    if getattr(adapter, "alora_invocation_tokens", None):
        raise _cannot("activated LoRA, which depends on a token's place in its row,")


def _check_quantised(model: PreTrainedModel, offload_weights: bool) -> None:
    modules: list[Any] = [module for module in model.modules() if bits_of(module)]
    if any(bits_of(module) == 8 for module in model.get_output_embeddings().modules()):
        raise _cannot("an 8-bit head")
    for module in modules:
        if module.weight.requires_grad:
            raise _cannot("8-bit layers whose own weights train")
        if getattr(getattr(module.weight, "quant_state", None), "packing_format_for_cpu", False):
            raise Refused("bitsandbytes has repacked this model's weights for inference on a CPU. Load it again.")
        if offload_weights and bits_of(module) == 8:
            raise Refused("offload_weights cannot move 8-bit weights. Use 4 bits, or leave it out.")


def _check_placement(model: PreTrainedModel, offload_weights: bool) -> None:
    devices: set[torch.device] = set()
    movable = set(model.base_model.layers.parameters() if offload_weights else ())
    for parameter in model.parameters():
        if is_sharded(parameter):
            if parameter in movable and not parameter.requires_grad:
                raise Refused("offload_weights cannot move sharded weights. Use FSDP2's own offload_policy.")
        elif parameter not in movable:
            devices.add(parameter.device)
    if len(devices) > 1:
        raise _cannot(f"a model that is spread over {', '.join(sorted(map(str, devices)))}")


def _cannot(what: str) -> Refused:
    return Refused(
        f"The tiled engine cannot yet run {what} exactly. "
        "Train without it: `--engine stock` on the command line, or no `longspan.prepare` in Python."
    )
