"""A frozen linear layer with plain LoRA, as one autograd function.

PEFT writes the adapter's product, scales it and adds it, which makes three more tensors of the output's size, and
autograd does the like with the input's gradient. Here both are added into the base layer's result in place.
"""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from longspan.engine.fused.known_parts import is_untouched
from longspan.engine.hf.quantised import PackedLinear, QuantisedLinear, bits_of, matrix_of


def plain_adapter(module: Any, autocast: bool, dtype: torch.dtype) -> str | None:
    """The name of the module's one active adapter, if it is ordinary LoRA on a frozen or quantised linear layer."""
    kind = type(module)
    is_lora = kind is lora.Linear or (kind.__module__ == f"{lora.__name__}.bnb" and kind.__name__.startswith("Linear"))
    if not is_lora or module.disable_adapters or module.merged or not is_untouched(module):
        return None
    names = [name for name in module.active_adapters if name in module.lora_A]
    if len(names) != 1 or names[0] in module.lora_variant:
        return None
    base, (a, b, dropout) = (
        module.base_layer,
        (x[names[0]] for x in (module.lora_A, module.lora_B, module.lora_dropout)),
    )
    is_packed = bits_of(base) or type(base) in (PackedLinear, QuantisedLinear)
    is_frozen = (is_packed or type(base) is nn.Linear) and not any(x.requires_grad for x in base.parameters())
    is_plain = all(type(x) is nn.Linear and x.bias is None for x in (a, b))
    is_plain &= type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and dropout.p < 1)
    if not (is_frozen and is_plain and all(map(is_untouched, (base, a, b, dropout)))):
        return None
    return names[0] if autocast or b.weight.dtype == (dtype if is_packed else base.weight.dtype) else None


def lora_forward(module: Any, name: str, x: Tensor, graph_only: bool = False) -> Tensor:
    """With `graph_only` the result is NaN, and only what the gradients need is computed."""
    dropout, a, b = module.lora_dropout[name], module.lora_A[name].weight, module.lora_B[name].weight
    rate = getattr(dropout, "p", 0.0) if dropout.training else 0.0
    return _Lora.apply(x, a, b, module.base_layer, module.scaling[name], rate, graph_only).unflatten(0, x.shape[:-1])


class _Lora(torch.autograd.Function):
    """The result is [tokens, features], because autograd lets nothing write into a view that a function returns."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, a: Tensor, b: Tensor, base: nn.Linear, scale: float, rate: float, graph_only: bool
    ) -> Tensor:
        rows, kind = x.flatten(0, -2), x.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
        dropped, mask = torch.native_dropout(rows, rate, True) if rate else (rows, None)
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
            # With beta 0 the first argument gives only the shape, and the scale costs no launch.
            low_grad = torch.addmm(low, grad, b, beta=0, alpha=ctx.scale)
            a_grad = low_grad.t() @ dropped if wants_a else None
            b_grad = torch.addmm(b.t(), low.t(), grad, beta=0, alpha=ctx.scale).t() if wants_b else None
            x_grad = grad.new_empty(ctx.shape) if wants_x else None  # no view, so that autograd adds to it in place
            if x_grad is not None:
                rows = torch.mm(grad, matrix_of(ctx.base, grad.dtype), out=x_grad.flatten(0, -2))
                if mask is None:
                    rows.addmm_(low_grad, a)
                else:
                    rows.addcmul_(low_grad @ a, mask, value=1 / (1 - ctx.rate))
        return x_grad, *map(_added_to, ctx.parameters, (a_grad, b_grad)), None, None, None, None


def _added_to(parameter: Tensor, gradient: Tensor | None) -> Tensor | None:
    """What is left for autograd to add to a stage's fp32 sum. It would take one more launch, to cast it first."""
    if gradient is None or parameter.grad is None:
        return gradient
    parameter.grad.add_(gradient)
    return None
