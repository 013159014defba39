"""The mean cross-entropy of the labelled tokens, each times its weight."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from longspan.batch.row import IGNORE, Row
from longspan.models.runners.base import Scores
from longspan.objectives.base import Forward, Score, StepLoss
from longspan.utils.devices import upload


class Supervised(StepLoss):
    def __init__(self, rows: Sequence[Row], _: Score) -> None:
        self.weight = sum(row.trained for row in rows)
        self.counts = {"token_acc": self.weight}

    def of(self, forward: Forward) -> tuple[Tensor, Tensor]:
        if all(row.weights is None for row in forward.call.rows):
            return forward.cross_entropy()  # which computes the logits once, and not twice
        return forward.through(partial(self._weighted, forward.call.documents))

    def _weighted(self, rows: Sequence[Row], scores: Scores) -> tuple[Tensor, Tensor]:
        logprobs, weights = torch.cat(scores.logprobs), torch.cat(list(map(_label_weights, rows)))
        return -(logprobs * upload(weights, logprobs.device)).sum() / self.weight, torch.cat(
            scores.is_first_guess
        ).sum()


def _label_weights(row: Row) -> Tensor:
    if row.weights is None:
        return torch.ones(row.trained, device="cpu")
    return torch.from_numpy(row.weights[1:][row.labels[1:] != IGNORE])
