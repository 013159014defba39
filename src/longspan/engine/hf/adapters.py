"""The PEFT settings that are known to give exact results in tiles. Any other, such as a new one, is refused."""

import dataclasses
from typing import Any

from peft.tuners.lora import LoraLayer
from torch import nn

_KNOWN = {
    # What the adapter is called and where it goes.
    *("task_type", "peft_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "runtime_config", "target_modules", "exclude_modules", "target_parameters"),
    *("layers_to_transform", "layers_pattern", "modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
    # How the adapter is initialised.
    *("init_lora_weights", "loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    # What the adapter computes. None of these makes a token's result depend on its tile.
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "lora_dropout", "fan_in_fan_out", "bias", "lora_bias"),
    *("use_rslora", "use_dora", "use_bdlora", "kasa_config", "arrow_config", "use_qalora", "qalora_group_size"),
}


def unknown_settings(adapter: Any) -> list[str]:
    """The settings of a `LoraConfig` that are not known to be exact, and are not at their default."""
    fields = (field for field in dataclasses.fields(adapter) if field.name not in _KNOWN)
    return [field.name for field in fields if getattr(adapter, field.name) != _default(field)]


def has_adapted_convolution(layers: nn.Module) -> bool:
    return any(isinstance(x, LoraLayer) and isinstance(x.get_base_layer(), nn.Conv1d) for x in layers.modules())


def adapter_names(model: nn.Module) -> list[str] | None:
    """Return the `adapter_names` argument of the current call, with one name per row, or None.

    PEFT does not pass this argument to the model, so it is read from the hooks that PEFT installs.
    """
    if model.training:  # PEFT refuses `adapter_names` in training mode
        return None
    hooks = (hook for module in model.modules() for hook in module._forward_pre_hooks.values())
    found = (getattr(hook, "keywords", {}).get("adapter_names") for hook in hooks)
    return next(filter(None, found), None)


def _default(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
