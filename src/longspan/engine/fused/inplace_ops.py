"""Swap faster, leaner `forward` methods into a layer. Gradients stay the same, and unknown modules are left alone."""

from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu
from torch.utils._python_dispatch import TorchDispatchMode

from longspan.engine.fused.fla import mixer_forwards
from longspan.engine.fused.known_parts import has_hooks, is_swiglu, is_tested, is_untouched
from longspan.engine.fused.liger import liger_forwards, swiglu
from longspan.engine.fused.lora import lora_forward, plain_adapter
from longspan.utils.swap import swapped

# Families in which the MLP's output is simply added to the residual stream. Some others apply a norm to it first.
ENDS_IN_A_SUM = {"llama", "qwen2", "qwen3", "mistral", "phi3", "granite", "cohere", "qwen3_5_text"}


@contextmanager
def fused_forwards(
    layer: Any, autocast: bool, dtype: torch.dtype, graph_only: bool = False, liger: bool = False, fla: bool = False
) -> Iterator[None]:
    """Inside this context, run plain LoRA as one function, and apply the MLP's gate in place.

    The in-place gate saves five tensors of the MLP's width. `liger` and `fla` turn on those packages' kernels.

    Set `graph_only` when only the layer's autograd graph is needed, and not its output. The MLP's last matmul is then
    skipped: its result is only added to the residual stream, so no gradient depends on it. The result is filled with
    NaN, so that any gradient which did depend on it would be noticed.
    """
    adapters = {module: name for module in layer.modules() if (name := plain_adapter(module, autocast, dtype))}
    forwards: dict[Any, Any] = {module: partial(lora_forward, module, name) for module, name in adapters.items()}
    last: Any = layer.mlp.down_proj if graph_only else None
    if graph_only and all(map(is_untouched, (layer, layer.mlp, last))):
        if last in adapters:
            forwards[last] = partial(forwards[last], graph_only=True)
        elif type(last) is nn.Linear:
            forwards[last] = partial(_graph_only, last)
    for mlp in filter(is_swiglu, layer.modules()):
        are_fresh = all(_is_fresh(x, adapters) for x in (mlp.gate_proj, mlp.up_proj))
        if are_fresh and "forward" not in vars(mlp) and is_untouched(mlp.act_fn):
            forwards[mlp] = partial(_swiglu_forward, mlp, liger)
    forwards |= mixer_forwards(layer, fla)
    if liger:
        forwards |= liger_forwards(layer)
    with ExitStack() as stack:
        for module, forward in forwards.items():
            stack.enter_context(swapped(module, "forward", forward))
        yield


@contextmanager
def without_queries(layer: nn.Module) -> Iterator[None]:
    """Skip the matmul of the layer's queries, which then are NaN. Use this inside `fused_forwards`, without autograd.

    Only the tested families are known to use their queries for nothing but attention. LoRA still draws its dropout
    mask, so that the keys and values get the same masks as when the whole layer runs.
    """
    attention: Any = getattr(layer, "self_attn", None)
    linear: Any = getattr(attention, "q_proj", None)
    forward: Any = None
    if linear is not None and is_tested(attention) and not any(map(has_hooks, attention.modules())):
        if getattr(linear.forward, "func", None) is lora_forward:
            forward = partial(linear.forward, graph_only=True)
        elif type(linear) is nn.Linear and is_untouched(linear):
            forward = partial(_graph_only, linear)
    with swapped(linear, "forward", forward) if forward else nullcontext():
        yield


def _is_fresh(linear: nn.Module, adapters: Container[nn.Module]) -> bool:
    """Whether the output of `linear` is safe to overwrite, because no hook or other code can keep a reference to it."""
    return linear in adapters or (type(linear) is nn.Linear and is_untouched(linear))


def _swiglu_forward(mlp: Any, liger: bool, x: Tensor) -> Tensor:
    gate, up = mlp.gate_proj(x), mlp.up_proj(x)
    return mlp.down_proj((swiglu if liger else plain_swiglu)(gate, up))


def plain_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return silu(gate) * up. Both inputs may be overwritten, now or in the backward pass."""
    return _Gated.apply(gate, up) if gate.requires_grad or up.requires_grad else silu(gate, inplace=True).mul_(up)


class _Gated(torch.autograd.Function):
    """Computes silu(gate) * up with autograd's formulas, but writes the gradients over the inputs to save memory."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = (x.detach() for x in ctx.saved_tensors)
        torch.ops.aten.silu_backward.grad_input(up.mul_(grad), gate, grad_input=up)
        return up, silu(gate, inplace=True).mul_(grad)


def _graph_only(linear: nn.Linear, x: Tensor) -> Tensor:
    with MatmulsSkipped():
        return nn.Linear.forward(linear, x)


class MatmulsSkipped(TorchDispatchMode):
    """Makes matmuls return NaN without computing. It acts below autograd, which still records the usual backward."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            left, right = args[-2:]
            return left.new_full((left.shape[0], right.shape[1]), torch.nan)
        if func is torch.ops.aten._grouped_mm.default:
            return args[0].new_full((), torch.nan).expand(len(args[0]), args[1].shape[2])
        return func(*args, **kwargs or {})
