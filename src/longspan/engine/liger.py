"""Liger's kernels for a layer's norms, SwiGLU and RoPE, and for the loss, on one model and for one stage at a time.

Liger's own entry points patch transformers' classes, family by family. Here a part is replaced only if it is Llama's
in all but name, and any other keeps its own code.
"""

import functools
import inspect
import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama import modeling_llama as llama

from longspan.engine.likeness import is_rms_norm, is_swiglu
from longspan.engine.stream import IGNORE
from longspan.errors import Refused

_ROPE = "apply_rotary_pos_emb"


def check_liger(device_type: str) -> None:
    if not find_spec("liger_kernel"):
        raise Refused("use_liger_kernel needs its package. Run `pip install liger-kernel`, or leave it out.")
    if device_type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        raise Refused("Liger's kernels need a GPU, and this model is on the CPU. Leave out use_liger_kernel.")


def liger_forwards(layer: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
    found: dict[nn.Module, Callable[..., Any]] = {}
    for module in (x for x in layer.modules() if "forward" not in vars(x)):
        kind: Any = type(module)
        if is_rms_norm(module):
            found[module] = partial(_norm, module)
        elif is_swiglu(module):
            found[module] = partial(_swiglu, module)
        elif forward := _with_rope(kind):
            found[module] = MethodType(forward, module)
    return found


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Each token's loss. If `logits` needs a gradient, their sum's is written over it. It waits for the device."""
    return _op("cross_entropy").cross_entropy_forward(logits, targets, None, IGNORE, 0.0, 0.0, "none", None, False)[0]


def _op(name: str) -> Any:
    return import_module(f"liger_kernel.ops.{name}")


def _norm(module: Any, x: Tensor) -> Tensor:
    # Not in place: a residual connection shares the gradient.
    return _op("rms_norm").LigerRMSNormFunction.apply(x, module.weight, module.variance_epsilon, 0.0, "llama", False)


def _swiglu(module: Any, x: Tensor) -> Tensor:
    return module.down_proj(_op("swiglu").LigerSiLUMulFunction.apply(module.gate_proj(x), module.up_proj(x)))


@functools.cache
def _with_rope(kind: Any) -> Callable[..., Any] | None:
    """The class's `forward`, among globals in which its rotary function is Liger's, if that does what Llama's does."""
    forward = inspect.unwrap(kind.forward)
    if not isinstance(forward, FunctionType) or _ROPE not in forward.__code__.co_names:
        return None
    own, probe = forward.__globals__[_ROPE], torch.arange(48.0, device="cpu").sin().view(3, 1, 1, 2, 8)
    q, cos, sin = probe[0], probe[1, 0], probe[2, 0]
    try:
        if not all(map(torch.allclose, own(q, q, cos, sin), llama.apply_rotary_pos_emb(q, q, cos, sin))):
            return None
    except (TypeError, RuntimeError):  # it takes other arguments
        return None

    def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, **others: Any) -> tuple[Tensor, Tensor]:
        if others or cos.shape[-1] != q.shape[-1]:
            return own(q, k, cos, sin, **others)
        return _op("rope").LigerRopeFunction.apply(q, k, cos, sin)

    names = forward.__globals__ | {_ROPE: rope}
    changed = FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, forward.__closure__)
    changed.__kwdefaults__ = forward.__kwdefaults__
    return changed
