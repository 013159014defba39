"""Liger's kernels for a layer's norms, SwiGLU and RoPE, and for the loss.

Liger's own entry points patch transformers' classes for the whole process. Here the kernels are swapped into one model,
and only while a layer runs. A module is replaced only if it is known to compute the same as the kernel.
"""

import functools
import inspect
import math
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

from longspan.batch.row import IGNORE
from longspan.engine.fused.known_parts import NormForm, gate_of, has_hooks, is_tested, norm_form
from longspan.utils.errors import Refused
from longspan.utils.swap import with_globals

_ROPE = "apply_rotary_pos_emb"


def check_liger(device_type: str) -> None:
    if not find_spec("liger_kernel"):
        raise Refused("use_liger_kernel needs a package. Run `pip install liger-kernel`, or leave out the option.")
    if device_type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        raise Refused("Liger's kernels need a GPU, and this model is on the CPU. Leave out use_liger_kernel.")


def liger_forwards(layer: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
    """Return a `forward` that uses Liger for each of the layer's norms and attention modules that can use it."""
    found: dict[nn.Module, Callable[..., Any]] = {}
    for module in (x for x in layer.modules() if "forward" not in vars(x)):
        kind: Any = type(module)
        if form := norm_form(module):
            found[module] = partial(_norm_forward, module, form)
        elif gate_of(module):
            found[module] = partial(gated_norm, module, rms_norm, swiglu)
        elif _may_rotate_in_place(module) and (forward := _with_rope(kind)):
            found[module] = MethodType(forward, module)
    return found


def _norm_forward(module: Any, form: NormForm, x: Tensor) -> Tensor:
    if x.dtype != module.weight.dtype:  # the stock norm may then return the wider dtype, and Liger would not
        return type(module).forward(module, x)
    return rms_norm(x, module.weight, form)


def gated_norm(
    module: Any, norm: Callable[..., Tensor], gated: Callable[..., Tensor], x: Tensor, gate: Tensor
) -> Tensor:
    """Run a module that `gate_of` knows on the kernels `norm` and `gated`. Its own code makes ten passes in fp32."""
    if not x.dtype == gate.dtype == module.weight.dtype:
        return type(module).forward(module, x, gate)
    normed = norm(x, module.weight, NormForm(module.variance_epsilon, 0.0, "llama"))
    if module.activation == "sigmoid":
        return normed * gate.sigmoid()
    if torch.is_grad_enabled():  # the backward pass overwrites the gate, which other code may have kept
        gate = gate.clone(memory_format=torch.contiguous_format)
    # The kernel gives each row a block of threads, which one head's channels would leave mostly idle.
    rows = -1, x.shape[-1] * math.gcd(len(x), 16)
    return gated(gate.reshape(rows), normed.reshape(rows)).view(x.shape)


def rms_norm(x: Tensor, weight: Tensor, form: NormForm) -> Tensor:
    """Run Liger's RMS norm. Its backward pass is not in place, because a residual connection uses the same gradient."""
    return _op("rms_norm").LigerRMSNormFunction.apply(x, weight, form.epsilon, form.offset, form.casting, False)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return silu(gate) * up. The backward pass overwrites `gate` and `up`."""
    return _op("swiglu").LigerSiLUMulFunction.apply(gate, up)


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Apply RoPE to `q` and `k` in place. The kernel reads only the first half of the channels of `cos` and `sin`."""
    return _op("rope").LigerRopeFunction.apply(q, k, cos, sin)


def weighted_cross_entropy(logits: Tensor, targets: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return each token's cross-entropy loss in fp32, and its most likely prediction.

    If `weight` is given, `logits` is overwritten with the gradient of `weight * losses.sum()`, rounded only once.
    `logits` must be contiguous.

    The kernel is launched directly, because Liger's wrapper synchronises with the device three times.
    """
    (tokens, vocabulary), op = logits.shape, _op("cross_entropy")
    losses, guesses = logits.new_empty(tokens, dtype=torch.float32), torch.empty_like(targets)
    by_class = None if weight is None else weight.float().expand(vocabulary).contiguous()
    op.liger_cross_entropy_kernel[(tokens,)](
        X_ptr=logits, X_stride=logits.stride(0), n_cols=vocabulary, Y_ptr=targets, Y_stride=targets.stride(0),
        loss_ptr=losses, loss_stride=1, reduction="none", ignore_index=IGNORE, n_non_ignore=1,
        HAS_GRADIENTS=weight is not None, HAS_WEIGHT=weight is not None, weight_ptr=by_class,
        sum_non_ignore_weight=1.0, weight_sum=0.0,
        RETURN_PREDICTED_TOKENS=True, predicted_tokens_ptr=guesses, predicted_tokens_stride=guesses.stride(0),
        RETURN_TOKEN_ACCURACY=False, token_accuracy_ptr=None, token_accuracy_stride=0,
        RETURN_Z_LOSS=False, z_loss_ptr=None, lse_square_scale=0.0, label_smoothing=0.0,
        HAS_SOFTCAPPING=False, softcap=None,
        BLOCK_SIZE=min(op.MAX_FUSED_SIZE, 1 << (vocabulary - 1).bit_length()), num_warps=16 if op.is_hip() else 32,
    )  # fmt: skip
    if weight is None:
        return losses, guesses
    torch.autograd.graph.increment_version(logits)  # so that autograd raises an error if it had saved the logits
    return losses / weight, guesses


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each token's loss. If `logits` needs a gradient, overwrite it with the gradient of the summed loss."""
    return weighted_cross_entropy(logits, targets, logits.new_ones(()) if logits.requires_grad else None)[0]


def _op(name: str) -> Any:
    return import_module(f"liger_kernel.ops.{name}")


def _may_rotate_in_place(module: nn.Module) -> bool:
    """Whether Liger's in-place RoPE is safe in `module`.

    `cos` and `sin` must each have two equal halves, and nothing else may use the unrotated queries and keys. That is
    known only for the tested families, and only if no submodule has a hook.
    """
    return is_tested(module) and not any(has_hooks(part) for child in module.children() for part in child.modules())


@functools.cache
def _with_rope(kind: Any) -> Callable[..., Any] | None:
    """Return a copy of the class's `forward` that calls Liger's RoPE. None if the class's RoPE is not Llama's."""
    forward = inspect.unwrap(kind.forward)
    if not isinstance(forward, FunctionType) or _ROPE not in forward.__code__.co_names:
        return None
    own, probe = forward.__globals__[_ROPE], torch.arange(48.0, device="cpu").sin().view(3, 1, 1, 2, 8)
    q, cos, sin = probe[0], probe[1, 0], probe[2, 0]
    try:
        if not all(map(torch.allclose, own(q, q, cos, sin), llama.apply_rotary_pos_emb(q, q, cos, sin))):
            return None
    except (TypeError, RuntimeError):  # this family's RoPE function has another signature
        return None

    def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, **others: Any) -> tuple[Tensor, Tensor]:
        if others or cos.shape[-1] != q.shape[-1]:
            return own(q, k, cos, sin, **others)
        return rotate(q, k, cos, sin)

    return with_globals(forward, {_ROPE: rope})
