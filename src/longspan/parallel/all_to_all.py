"""`Ranks.all_to_all` under autograd: gradients go back the way that the tensors came."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from longspan.parallel.ranks import Ranks, Shape


def all_to_all(
    ranks: Ranks, outgoing: Sequence[Sequence[Tensor]], shapes: Sequence[Sequence[Shape]]
) -> list[list[Tensor]]:
    """Send `outgoing[r]` to rank r, and receive tensors of `shapes[r]` from it. Each rank gets equally many."""
    return _by_rank(_AllToAll.apply(ranks, shapes, *(x for tensors in outgoing for x in tensors)), ranks)


def all_gather(ranks: Ranks, own: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
    """Every rank's tensor, of these `shapes`. The gradient of `own` is the sum of what all ranks find for it."""
    # Through `expand`, whose backward adds in fp32. Autograd would add the uses of one tensor in its own dtype.
    copies = own.expand(ranks.size, *own.shape).unbind()
    return [x for (x,) in all_to_all(ranks, [[x] for x in copies], [[shape] for shape in shapes])]


def _by_rank(tensors: Sequence[Tensor], ranks: Ranks) -> list[list[Tensor]]:
    each = len(tensors) // ranks.size
    return [list(tensors[start : start + each]) for start in range(0, len(tensors), each)]


class _AllToAll(torch.autograd.Function):
    """Autograd follows only tensors that are arguments themselves, so they are listed flat, rank by rank."""

    @staticmethod
    def forward(ctx: Any, ranks: Ranks, shapes: Sequence[Sequence[Shape]], *tensors: Tensor) -> tuple[Tensor, ...]:
        outgoing = _by_rank(tensors, ranks)
        ctx.ranks, ctx.shapes = ranks, [[x.shape for x in each] for each in outgoing]
        return tuple(x for each in ranks.all_to_all(outgoing, shapes, tensors[0]) for x in each)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_AllToAll.apply(ctx.ranks, ctx.shapes, *grads)
