"""A layer's stacked experts on fused kernels, with no wait for the GPU.

Each token has one **slot** for each expert that it chose. A kernel multiplies every slot by its expert's matrix. It
reads the slot's input and writes its result where they lie, so nothing is ever sorted but the slots' numbers. The
router's weights are applied before the last matrix and not after it. That is the same sum on a narrower tensor, and the
backward pass then has no need of the experts' outputs.

Liger's fused experts do not serve here: they wait for the GPU in every call, and compute gradients for frozen weights.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.integrations.moe import ExpertsInterface

from longspan.engine.hf.structure import EXPERTS_NAME
from longspan.utils.swap import swapped

_BLOCK = 128  # a program computes a square of this size
_SIZES = {"BLOCK": _BLOCK, "STEP": 32, "num_warps": 4, "num_stages": 4}

Launch = Callable[..., None]


def launch(name: str, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    with torch.cuda.device(arguments[0].get_device()):  # Triton launches on the current device
        getattr(import_module("longspan.engine.fused.experts_triton"), name)[grid](*arguments, **constants)


@contextmanager
def experts_run_by(config: PreTrainedConfig, name: str) -> Iterator[None]:
    """Inside this context, experts use the implementation `name`, unless the user has chosen one.

    transformers looks it up in the experts' innermost `forward`, so LoRA and quantisation need no special handling.
    """
    ExpertsInterface.register(EXPERTS_NAME, experts_forward)
    asked = config._experts_implementation
    with swapped(config, "_experts_implementation_internal", name if asked == "auto" else asked):
        yield


def experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, launch: Launch = launch
) -> Tensor:
    """Compute what transformers' `grouped_mm_experts_forward` does. The activation is the model's own code."""
    first = "gate_up_proj" if experts.has_gate else "up_proj"
    up, down = (x if experts.is_transposed else x.mT for x in (getattr(experts, first), experts.down_proj))
    routes = Routes.of(top_k_index, len(up), launch)
    wide = _Linear.apply(hidden_states.to(up.dtype), up, routes, False)
    if experts.has_bias:
        wide.add_(getattr(experts, f"{first}_bias")[top_k_index.flatten()])
    narrow = experts._apply_gate(wide) if experts.has_gate else experts.act_fn(wide)
    out = _Linear.apply((narrow * top_k_weights.reshape(-1, 1)).to(down.dtype), down, routes, True)
    if experts.has_bias:
        shares = out.new_zeros(len(out), len(down)).scatter_add(1, top_k_index, top_k_weights.to(out.dtype))
        out = out.addmm(shares, experts.down_proj_bias)
    return out.to(hidden_states.dtype)


class Routes(NamedTuple):
    """Which slots each expert has: those of expert `e` are `order[edges[e] : edges[e + 1]]`."""

    order: Tensor
    edges: Tensor
    tokens: int
    launch: Launch

    @classmethod
    def of(cls, chosen: Tensor, experts: int, launch: Launch) -> "Routes":
        """`chosen` holds the experts of each token."""
        ordered, order = chosen.flatten().sort(stable=True)  # a stable order keeps the sums over slots repeatable
        numbers = torch.arange(experts + 1, dtype=chosen.dtype, device=chosen.device)
        return cls(order, torch.searchsorted(ordered, numbers, out_int32=True), len(chosen), launch)

    def product(self, x: Tensor, weight: Tensor, by_token: bool) -> Tensor:
        """Multiply each slot by its expert's matrix in `weight`, which is [experts, inputs, outputs].

        `x` has a row for each token or for each slot. The result has one for each slot, or `by_token` for each token:
        the sum of its slots.
        """
        slots, (experts, inputs, outputs) = len(self.order), weight.shape
        out, blocks = x.new_empty(slots, outputs), slots // _BLOCK + min(experts, slots)
        self.launch(
            "multiply_slots", (blocks * math.ceil(outputs / _BLOCK),), x, weight, out, self.order, self.edges, experts,
            *weight.stride(), FAN=slots // len(x), INPUTS=inputs, OUTPUTS=outputs,
            MOST_EXPERTS=1 << (experts - 1).bit_length(), **_SIZES,
        )  # fmt: skip
        return out.view(self.tokens, -1, outputs).sum(1, dtype=out.dtype) if by_token else out

    def weight_gradient(self, x: Tensor, grad: Tensor, weight: Tensor) -> Tensor:
        slots, (experts, inputs, outputs), out = len(self.order), weight.shape, torch.empty_like(weight)
        self.launch(
            "sum_outer_products", (math.ceil(outputs / _BLOCK), math.ceil(inputs / _BLOCK), experts), x, grad, out,
            self.order, self.edges, *out.stride(), FAN=slots // len(x), GRAD_FAN=slots // len(grad), INPUTS=inputs,
            OUTPUTS=outputs, **_SIZES,
        )  # fmt: skip
        return out


class _Linear(torch.autograd.Function):
    """`Routes.product` from tokens to slots, or with `by_token` from slots to tokens. Each is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, routes: Routes, by_token: bool) -> Tensor:
        x, ctx.routes, ctx.by_token = x.contiguous(), routes, by_token
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return routes.product(x, weight, by_token)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), grad, (wants_x, wants_weight, *_) = ctx.saved_tensors, grad.contiguous(), ctx.needs_input_grad
        x_grad = ctx.routes.product(grad, weight.mT, not ctx.by_token) if wants_x else None
        return x_grad, ctx.routes.weight_gradient(x, grad, weight) if wants_weight else None, None, None
