"""Multiply each token by the matrices of the experts that it chose: in plain PyTorch, or on fused kernels.

A token has one **slot** for each expert that it chose. Between an expert's two matrices, tensors have a row for each
slot. Weights are [experts, inputs, outputs].
"""

import math
from contextlib import nullcontext
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.integrations.moe import _grouped_mm

from longspan.engine.fused.inplace_ops import MatmulsSkipped

_BLOCK = 128  # a program computes a square of this size
_SIZES = {"BLOCK": _BLOCK, "STEP": 32, "num_warps": 4, "num_stages": 4}


class LowRank(NamedTuple):
    """LoRA adds `scale * down @ up` to the experts' weights. Its matrices may have a wider dtype than those."""

    down: Tensor
    up: Tensor
    scale: float


class Routes:
    """Uses PyTorch's grouped matmul, for which the rows are sorted by expert.

    Except in bf16 on Hopper and Blackwell, that waits for the GPU and then launches one matmul for each expert.
    """

    def __init__(self, chosen: Tensor, experts: int, graph_only: bool = False) -> None:
        """`chosen` holds each token's experts. With `graph_only`, sums by token have a graph but NaN for a value."""
        (self.tokens, self.top_k), self.graph_only = chosen.shape, graph_only
        # The slots of expert e are order[edges[e] : edges[e + 1]]. A stable order keeps sums over them repeatable.
        ordered, self.order = chosen.flatten().sort(stable=True)
        numbers = torch.arange(experts + 1, dtype=chosen.dtype, device=chosen.device)
        self.edges = torch.searchsorted(ordered, numbers, out_int32=True)

    def of_slots(self, x: Tensor) -> Tensor:
        """Put `x`, which is [tokens, top_k], into the order of the rows."""
        return x.flatten()[self.order]

    def of_tokens(self, x: Tensor) -> Tensor:
        """Turn `x`, which has a row for each token, into an input of `linear`."""
        return _Moved.apply(x, self, False)

    def linear(self, x: Tensor, weight: Tensor, lora: LowRank | None = None, by_token: bool = False) -> Tensor:
        """Multiply each slot by its expert's matrix. With `by_token`, return the sum of each token's slots."""
        with MatmulsSkipped() if by_token and self.graph_only else nullcontext():
            out = self._multiplied(x, weight)
        out = _Moved.apply(out, self, True) if by_token else out
        if not lora:
            return out
        down, up = _for_grouped_mm(lora, x.dtype)
        return out.add_(self.linear(self.linear(x, down), up, by_token=by_token))

    def moved(self, x: Tensor, by_token: bool) -> Tensor:
        """Copy each token's row to its slots, or with `by_token` sum its slots. Each is the other's gradient."""
        if by_token:
            return self.summed(x.new_empty(x.shape).index_copy_(0, self.order, x))
        return x.index_select(0, self.order // self.top_k)

    def skipped(self, like: Tensor, width: int) -> Tensor:
        """Return what stands for a sum by token under `graph_only`."""
        return like.new_full((self.tokens, width), torch.nan)

    def summed(self, x: Tensor) -> Tensor:
        """Add up each token's slots, which must be adjacent rows of `x`."""
        return x.view(self.tokens, self.top_k, -1).sum(1, dtype=x.dtype)  # autocast would return fp32

    def _multiplied(self, x: Tensor, weight: Tensor) -> Tensor:
        return _grouped_mm(x, weight, offs=self.edges[1:])


def _for_grouped_mm(lora: LowRank, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return LoRA's matrices with the scale applied. PyTorch's grouped matmul needs a rank that 8 divides."""
    down, up = lora.down.to(dtype), lora.up.to(dtype)
    if missing := -down.shape[2] % 8:
        down, up = pad(down, (0, missing)).contiguous(), pad(up, (0, 0, 0, missing))
    return down, up.contiguous() * lora.scale


class _Moved(torch.autograd.Function):
    """Autograd's own gradients would copy the rows twice, and add them up in bf16."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, routes: Routes, by_token: bool) -> Tensor:
        ctx.routes, ctx.by_token = routes, by_token
        return routes.skipped(x, x.shape[1]) if by_token and routes.graph_only else routes.moved(x, by_token)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.routes.moved(grad, not ctx.by_token), None, None


class FusedRoutes(Routes):
    """Uses kernels that read and write each slot's row where it lies, so no row is copied. It never waits for the GPU.

    Liger's fused experts do not serve: they wait in every call, and compute gradients for frozen weights.
    """

    def of_slots(self, x: Tensor) -> Tensor:
        return x.flatten()

    def of_tokens(self, x: Tensor) -> Tensor:
        return x

    def linear(self, x: Tensor, weight: Tensor, lora: LowRank | None = None, by_token: bool = False) -> Tensor:
        return _FusedLinear.apply(x, weight, *lora or (None, None, 1), self, by_token)

    def product(self, x: Tensor, weight: Tensor, scale: float = 1, onto: Tensor | None = None) -> Tensor:
        """Return each slot's product, added in place to `onto` if given. `x` has a row for each token or each slot."""
        slots, (experts, inputs, outputs) = len(self.order), weight.shape
        out, most_blocks = x.new_empty(slots, outputs) if onto is None else onto, slots // _BLOCK + min(experts, slots)
        self.launch(
            "multiply_slots", (most_blocks * math.ceil(outputs / _BLOCK),), x, weight, out, self.order, self.edges,
            experts, *weight.stride(), float(scale), ADDS=onto is not None, FAN=slots // len(x), INPUTS=inputs,
            OUTPUTS=outputs, MOST_EXPERTS=1 << (experts - 1).bit_length(), **_SIZES,
        )  # fmt: skip
        return out

    def weight_gradient(self, x: Tensor, grad: Tensor, weight: Tensor) -> Tensor:
        """The result has the dtype and the layout of `weight`, so autograd need not copy it."""
        slots, (experts, inputs, outputs), out = len(self.order), weight.shape, torch.empty_like(weight)
        self.launch(
            "sum_outer_products", (math.ceil(outputs / _BLOCK), math.ceil(inputs / _BLOCK), experts), x, grad, out,
            self.order, self.edges, *out.stride(), FAN=slots // len(x), GRAD_FAN=slots // len(grad), INPUTS=inputs,
            OUTPUTS=outputs, **_SIZES,
        )  # fmt: skip
        return out

    def launch(self, name: str, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        with torch.cuda.device(self.order.get_device()):  # Triton launches on the current device
            getattr(import_module("longspan.engine.fused.routes_triton"), name)[grid](*arguments, **constants)


class _FusedLinear(torch.autograd.Function):
    """LoRA's part of the output, and of the input's gradient, is added in place to the weights' part."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, down: Any, up: Any, scale: float, routes: FusedRoutes, by_token: bool
    ) -> Tensor:
        x, ctx.routes, ctx.scale, ctx.is_of_tokens = x.contiguous(), routes, scale, len(x) < len(routes.order)
        ctx.adapter, lora = (down, up), []
        if down is not None:
            down, up = (each.to(x.dtype, copy=True, memory_format=torch.contiguous_format) for each in ctx.adapter)
            lora = [down, up, low := routes.product(x, down, scale)]
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:3]) else None, weight, *lora)
        if by_token and routes.graph_only:
            return routes.skipped(x, weight.shape[2])
        out = routes.product(x, weight)
        if lora:
            routes.product(low, up, onto=out)
        return routes.summed(out) if by_token else out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, *lora), grad, routes = ctx.saved_tensors, grad.contiguous(), ctx.routes
        wants_x, wants_weight, wants_down, wants_up, *_ = ctx.needs_input_grad
        x_grad, down_grad, up_grad = routes.product(grad, weight.mT) if wants_x else None, None, None
        if lora:
            down, up, low = lora
            low_grad = routes.product(grad, up.mT, ctx.scale)
            down_grad = routes.weight_gradient(x, low_grad, ctx.adapter[0]) if wants_down else None
            up_grad = routes.weight_gradient(low, grad, ctx.adapter[1]) if wants_up else None
            if wants_x:
                routes.product(low_grad, down.mT, onto=x_grad)
        if wants_x and ctx.is_of_tokens:
            x_grad = routes.summed(x_grad)
        weight_grad = routes.weight_gradient(x, grad, weight) if wants_weight else None
        return x_grad, weight_grad, down_grad, up_grad, None, None, None
