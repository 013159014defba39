"""The objective of `sft` and `pt`: the mean cross-entropy of the labelled tokens, each times its weight."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longspan.batch.row import IGNORE, Row
from longspan.objectives.base import Forward, Objective, Score, Scores, StepLoss, TokenScores
from longspan.utils.devices import upload


class Supervised(Objective):
    metrics = ("token_acc",)

    def step_loss(self, rows: Sequence[Row], score: Score, reference: Scores) -> StepLoss:
        labelled = sum(row.trained for row in rows)

        def of(forward: Forward) -> tuple[Tensor, Tensor]:
            def weighted(scores: TokenScores) -> tuple[Tensor, Tensor]:
                logprobs, weights = torch.cat([*scores.logprobs]), torch.cat([*map(_weights, forward.call.documents)])
                return -(logprobs * upload(weights, logprobs.device)).sum() / labelled, torch.cat(
                    [*scores.correct]
                ).sum()

            is_plain = all(row.weights is None for row in forward.call.rows)
            return forward.cross_entropy() if is_plain else forward.through(weighted)

        return StepLoss(of, labelled, {"token_acc": labelled})

    def sample_rows(self, ids: NDArray[np.int32]) -> list[Row]:
        return [Row(ids, ids, "")]


def _weights(row: Row) -> Tensor:
    if row.weights is None:
        return torch.ones(row.trained, device="cpu")
    return torch.from_numpy(row.weights[1:][row.labels[1:] != IGNORE])
