"""Differentiable all-to-all and all-gather. Each gradient is sent back to the rank that its tensor came from."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from longspan.parallel.ranks import Ranks, Shape


def all_to_all(
    ranks: Ranks, outgoing: Sequence[Sequence[Tensor]], shapes: Sequence[Sequence[Shape]]
) -> list[list[Tensor]]:
    """Send `outgoing[r]` to rank r, and receive tensors of `shapes[r]` from it. All these lists are equally long."""
    return _by_rank(_AllToAll.apply(ranks, shapes, *(x for tensors in outgoing for x in tensors)), ranks)


def all_gather(ranks: Ranks, own: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
    """Return every rank's `own` tensor, given all their `shapes`. The backward pass sums gradients over the ranks."""
    # Copy with `expand`, whose backward pass sums in fp32. If `own` were simply used several times, autograd would sum
    # its gradients in its own dtype, such as bf16.
    copies = own.expand(ranks.size, *own.shape).unbind()
    return [x for (x,) in all_to_all(ranks, [[x] for x in copies], [[shape] for shape in shapes])]


def _by_rank(tensors: Sequence[Tensor], ranks: Ranks) -> list[list[Tensor]]:
    each = len(tensors) // ranks.size
    return [list(tensors[start : start + each]) for start in range(0, len(tensors), each)]


class _AllToAll(torch.autograd.Function):
    """Takes the tensors as flat arguments, rank by rank, because autograd does not track tensors inside lists."""

    @staticmethod
    def forward(ctx: Any, ranks: Ranks, shapes: Sequence[Sequence[Shape]], *tensors: Tensor) -> tuple[Tensor, ...]:
        outgoing = _by_rank(tensors, ranks)
        ctx.ranks, ctx.shapes = ranks, [[x.shape for x in each] for each in outgoing]
        return tuple(x for each in ranks.all_to_all(outgoing, shapes, tensors[0]) for x in each)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_AllToAll.apply(ctx.ranks, ctx.shapes, *grads)
