"""The two heads of distillation. One keeps the teacher's hidden states, and the other compares both models' logits.

A hidden state is 10 to 40 times smaller than its logits, so the teacher's logits are made one chunk at a time.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from longspan.attention.kernel import sum_dtype
from longspan.engine.tiled.context import CallContext, Handoff
from longspan.engine.tiled.heads import Head, Output, part_of
from longspan.engine.tiled.stream import Tile
from longspan.utils.devices import upload

_PIECES = 8  # the divergence holds about this many fp32 copies of its logits, so it takes a chunk in as many pieces


class TargetStates(Head):
    """The last layer's output at each target, in the order of `Stream.all_targets`. It has no gradient."""

    uses_lm_head = False
    _found: Tensor | None = None

    def chunks(self, tile: Tile) -> Iterator[tuple[Tensor, slice]]:
        """Every rank gets a chunk, even an empty one, so that it learns the width of the hidden states."""
        yield from [(tile.labelled, slice(None))] if tile.has_labels else []

    def project(self, hidden: Tensor) -> Tensor:
        return hidden

    def read(self, projected: Tensor, tile: Tile, part: slice, gradient: Tensor | None) -> None:
        if self._found is None:
            self._found = projected.new_zeros(self.context.target_count, *projected.shape[1:])
        self._found[upload(tile.target_numbers, self.context.device)] = projected

    def result(self, link: Tensor | None) -> Tensor:
        assert self._found is not None
        return self.context.parallelism.ranks.sum(self._found)

    def output(self, value: Tensor, balance: Tensor | None) -> Output:
        return Output(value)


class Divergence(Head):
    """The weighted sum over targets of the divergence from a teacher, and of the cross-entropy."""

    is_scalar = True

    def __init__(
        self, teacher: Callable[[Tensor], Tensor], weights: Tensor, beta: float, balance_weight: float = 0.0
    ) -> None:
        """`teacher` gives the teacher's logits for some indices into `Stream.all_targets`.

        `weights` is [2, targets], for the divergence and for the cross-entropy.
        """
        super().__init__(routers=bool(balance_weight))
        self._teacher, self._weights, self._beta, self._balance_weight = teacher, weights, beta, balance_weight

    def begin(self, context: CallContext, handoff: Handoff) -> None:
        super().begin(context, handoff)
        self._weights = upload(self._weights, context.device).to(sum_dtype(context.dtype))
        self._losses = [self._weights.new_zeros(())]

    def read(self, projected: Tensor, tile: Tile, part: slice, gradient: Tensor | None) -> Tensor | None:
        numbers, targets = upload(tile.target_numbers[part], self.context.device), tile.targets[part]
        size, wide = math.ceil(self.context.loss_chunk / _PIECES), self._weights.dtype
        for own in (slice(start, start + size) for start in range(0, len(numbers), size)):
            # A teacher's vocabulary may have more unused rows at its end.
            theirs = self._teacher(numbers[own])[:, : projected.shape[1]].to(wide).log_softmax(-1)
            with torch.set_grad_enabled(gradient is not None):
                logits = projected[own].detach().to(wide).requires_grad_(gradient is not None)
                ours, weights = logits.log_softmax(-1), self._weights[:, numbers[own]]
                entropies = -ours.gather(1, targets[own].unsqueeze(1)).squeeze(1)
                loss = (weights * torch.stack([divergence(ours, theirs, self._beta), entropies])).sum()
            if gradient is not None:
                projected[own] = torch.autograd.grad(loss, logits, gradient.to(wide))[0]
            self._losses.append(loss.detach())
        return projected

    def result(self, link: Tensor | None) -> Tensor:
        return self.context.parallelism.summing.sum(torch.stack(self._losses).sum())

    def output(self, value: Tensor, balance: Tensor | None) -> Output:
        parallelism = self.context.parallelism
        sharing = parallelism.ranks.size // parallelism.summing.size
        return Output(value if balance is None else value + self._balance_weight * part_of(balance, sharing))


def divergence(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """Return each token's generalised Jensen-Shannon divergence, from log-probabilities.

    As in TRL, `beta` 0 means KL(teacher, student), and 1 means KL(student, teacher).
    """

    def kl(one: Tensor, other: Tensor) -> Tensor:
        return (one.exp() * (one - other)).sum(-1)

    if beta in (0, 1):
        return kl(student, teacher) if beta else kl(teacher, student)
    mixture = torch.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)
