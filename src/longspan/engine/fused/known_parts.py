"""Recognise the norms and MLPs that can be replaced with a faster implementation.

Most families copy Llama's norm and MLP exactly, so these are recognised by their bytecode. Gemma's and Qwen3.5's norms
are recognised by their results on a test input.
"""

import functools
import inspect
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from longspan.engine.hf.support import FAMILIES

_GATED_NORMS = {
    f"{family}RMSNormGated"
    for family in ("Qwen3Next", "Qwen3_5", "Qwen3_5Moe", "Qwen4Text", "Qwen4MoeText", "Qwen4ExpText")
}


class NormForm(NamedTuple):
    """Describes an RMS norm that computes x / sqrt(mean(x²) + epsilon) * (offset + weight)."""

    epsilon: float
    offset: float
    casting: str  # Liger's casting mode: "llama" rounds before multiplying by the weight, and "gemma" after


def has_hooks(module: nn.Module) -> bool:
    return any((module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks))


def is_untouched(module: nn.Module) -> bool:
    return not has_hooks(module) and "forward" not in vars(module)


def is_tested(attention: nn.Module) -> bool:
    """Whether `attention` is transformers' own module, of a family whose gradients the tests compare."""
    family = getattr(getattr(attention, "config", None), "model_type", None)
    return family in FAMILIES and type(attention).__module__.startswith("transformers.models.")


def gate_of(module: Any) -> str | None:
    """If `module` is linear attention's gated norm, RMSNorm(x) * activation(gate), return the activation's name."""
    kind, name = type(module), getattr(module, "activation", None)
    is_known = kind.__name__ in _GATED_NORMS and kind.__module__.startswith("transformers.models.")
    return name if is_known and name in ("silu", "sigmoid") else None


def norm_form(module: Any) -> NormForm | None:
    """Describe `module` if it is an RMS norm with a weight. Otherwise return None."""
    kind = module.__class__
    if _has_forward_of(kind, LlamaRMSNorm):
        return NormForm(module.variance_epsilon, 0.0, "llama")
    is_like_gemma = kind.__module__.startswith("transformers.models.") and hasattr(kind, "_norm")
    if not is_like_gemma or module._modules or list(module._parameters) != ["weight"]:
        return None
    settings = tuple((name, x) for name, x in vars(module).items() if isinstance(x, int | float | None))
    return _probed_form(kind, settings, tuple(getattr(module.weight, "ds_shape", module.weight.shape)))


def is_swiglu(module: Any) -> bool:
    return _has_forward_of(module.__class__, LlamaMLP) and type(module.act_fn).__name__ in ("SiLU", "SiLUActivation")


@functools.cache
def _has_forward_of(kind: Any, original: Any) -> bool:
    ours, theirs = (getattr(inspect.unwrap(x.forward), "__code__", None) for x in (kind, original))
    return all(getattr(ours, name, None) == getattr(theirs, name) for name in ("co_code", "co_names", "co_consts"))


@functools.cache
def _probed_form(kind: Any, settings: tuple[tuple[str, Any], ...], shape: tuple[int, ...]) -> NormForm | None:
    """Work out a norm's formula by running a copy of it on two tokens, one so small that epsilon matters."""
    twin = object.__new__(kind)
    vars(twin).update(settings, weight=torch.arange(shape[-1], dtype=torch.float32, device="cpu").cos())
    epsilon = getattr(twin, "eps", getattr(twin, "variance_epsilon", None))
    if epsilon is None or len(shape) != 1:
        return None
    x = torch.stack([100 * (twin.weight + 2), epsilon**0.5 * (twin.weight - 2)])
    try:
        found = kind.forward(twin, x)
    except (TypeError, AttributeError, RuntimeError):  # this norm needs other arguments or attributes
        return None
    for offset in (0.0, 1.0):
        if torch.allclose(found, nn.functional.rms_norm(x, shape, offset + twin.weight, epsilon), atol=1e-6):
            return NormForm(epsilon, offset, "gemma")
    return None
