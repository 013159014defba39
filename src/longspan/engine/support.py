"""Which models the engine runs exactly. Any other is refused, by name."""

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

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
    if getattr(config, "quantization_config", None):
        raise _cannot(f"this {family} model's quantised weights")


def check_model(model: PreTrainedModel) -> None:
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
    _check_placement(model)


def check_adapter(adapter: object) -> None:
    kind = getattr(getattr(adapter, "peft_type", None), "value", "unknown")
    if kind != "LORA":
        raise _cannot(f"{kind} adapters (it runs LoRA)")
    if getattr(adapter, "alora_invocation_tokens", None):
        raise _cannot("activated LoRA, which depends on a token's place in its row,")


def _check_placement(model: nn.Module) -> None:
    devices: set[torch.device] = set()
    for parameter in model.parameters():
        if any(hasattr(parameter, mark) for mark in ("device_mesh", "ds_id", "_fsdp_flattened")):
            raise _cannot("sharded weights (FSDP, ZeRO-3, tensor parallelism)")
        devices.add(parameter.device)
    if len(devices) > 1:
        raise _cannot(f"a model that is spread over {', '.join(sorted(map(str, devices)))}")


def _cannot(what: str) -> Refused:
    return Refused(
        f"The tiled engine cannot yet run {what} exactly. "
        "Train without it: `--engine stock` on the command line, or no `longspan.prepare` in Python."
    )
