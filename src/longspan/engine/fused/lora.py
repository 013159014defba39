"""A frozen linear layer with plain LoRA, as one autograd function.

PEFT computes the adapter's output, scales it and adds it, which allocates three more tensors of the output's size.
Autograd does much the same for the input's gradient. Here the adapter's part of both is added in place to the base
layer's result.
"""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from longspan.engine.fused.known_parts import is_untouched
from longspan.engine.hf.quantised import PackedLinear, QuantisedLinear, bits_of, matrix_of


def plain_adapter(module: Any, autocast: bool, dtype: torch.dtype) -> str | None:
    """Return the name of the module's only active adapter, or None unless it is plain LoRA on a frozen linear layer.

    The linear layer may be quantised.
    """
    kind = type(module)
    is_lora = kind is lora.Linear or (kind.__module__ == f"{lora.__name__}.bnb" and kind.__name__.startswith("Linear"))
    if not is_lora or module.disable_adapters or module.merged or not is_untouched(module):
        return None
    names = [name for name in module.active_adapters if name in module.lora_A]
    if len(names) != 1 or names[0] in module.lora_variant:
        return None
    base, (a, b, drops) = (
        module.base_layer,
        (x[names[0]] for x in (module.lora_A, module.lora_B, module.lora_dropout)),
    )
    is_packed = bits_of(base) or type(base) in (PackedLinear, QuantisedLinear)
    is_frozen = (is_packed or type(base) is nn.Linear) and not any(x.requires_grad for x in base.parameters())
    is_plain = all(type(x) is nn.Linear and x.bias is None for x in (a, b))
    is_plain &= type(drops) is nn.Identity or (type(drops) is nn.Dropout and drops.p < 1)
    if not (is_frozen and is_plain and all(map(is_untouched, (base, a, b, drops)))):
        return None
    return names[0] if autocast or b.weight.dtype == (dtype if is_packed else base.weight.dtype) else None


def lora_forward(module: Any, name: str, x: Tensor, graph_only: bool = False) -> Tensor:
    """Run the LoRA layer `module` on `x`. With `graph_only`, compute only what the gradients need and return NaN."""
    drops, a, b = module.lora_dropout[name], module.lora_A[name].weight, module.lora_B[name].weight
    rate = getattr(drops, "p", 0.0) if drops.training else 0.0
    return _Lora.apply(x, a, b, module.base_layer, module.scaling[name], rate, graph_only).unflatten(0, x.shape[:-1])


def dropout(x: Tensor, rate: float) -> tuple[Tensor, Tensor]:
    """Return `x` after dropout, and the mask of the elements that were kept.

    The result is `torch.native_dropout`'s, bit for bit. On a CPU that function works on bools, which PyTorch converts
    one at a time. That would take a tenth of a small model's step, and integers and bytes take half as long.
    """
    if not x.is_cpu or type(x) is not Tensor:  # a trace's fake tensors stand for a GPU's
        return torch.native_dropout(x, rate, True)
    mask = torch.empty_like(x, dtype=torch.int32).bernoulli_(1 - rate).to(torch.uint8)
    return mask.to(x.dtype).mul_(1 / (1 - rate)).mul_(x), mask


class _Lora(torch.autograd.Function):
    """Returns a flat [tokens, features] tensor, because autograd forbids in-place changes to a returned view."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, a: Tensor, b: Tensor, base: nn.Linear, scale: float, rate: float, graph_only: bool
    ) -> Tensor:
        rows, kind = x.flatten(0, -2), x.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
        dropped, mask = dropout(rows, rate) if rate else (rows, None)
        ctx.parameters = a, b
        dropped, a, b = dropped.to(dtype), a.to(dtype), b.to(dtype)
        low = dropped @ a.t()
        ctx.save_for_backward(dropped, mask, low, a, b)
        ctx.base, ctx.scale, ctx.rate, ctx.shape = base, scale, rate, x.shape
        if graph_only:
            return low.new_full((len(rows), len(b)), torch.nan)
        return base(rows).to(dtype).addmm_(low, b.t(), alpha=scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dropped, mask, low, a, b = ctx.saved_tensors
        wants_x, wants_a, wants_b, *_ = ctx.needs_input_grad
        with torch.autocast(grad.device.type, enabled=False):
            # With beta=0, addmm uses its first argument only for the shape. Scaling through alpha saves a kernel
            # launch.
            low_grad = torch.addmm(low, grad, b, beta=0, alpha=ctx.scale)
            a_grad = low_grad.t() @ dropped if wants_a else None
            b_grad = torch.addmm(b.t(), low.t(), grad, beta=0, alpha=ctx.scale).t() if wants_b else None
            x_grad = grad.new_empty(ctx.shape) if wants_x else None  # not a view, so autograd can add in place
            if x_grad is not None:
                rows = torch.mm(grad, matrix_of(ctx.base, grad.dtype), out=x_grad.flatten(0, -2))
                if mask is None:
                    rows.addmm_(low_grad, a)
                else:
                    rows.addcmul_(low_grad @ a, mask, value=1 / (1 - ctx.rate))
        return x_grad, *map(_added_to, ctx.parameters, (a_grad, b_grad)), None, None, None, None


def _added_to(parameter: Tensor, gradient: Tensor | None) -> Tensor | None:
    """Add `gradient` to the parameter's fp32 `grad` and return None. If there is no `grad` yet, return `gradient`.

    Leaving the addition to autograd would cost one more kernel launch, to cast the gradient first.
    """
    if gradient is None or parameter.grad is None:
        return gradient
    parameter.grad.add_(gradient)
    return None
