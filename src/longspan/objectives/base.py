"""An objective gives the loss of one step, a call of the model at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from longspan.batch.row import Row
from longspan.dataset.batches import collate
from longspan.dataset.sharing.calls import Call
from longspan.engine.hf.structure import text_config
from longspan.models.runners.base import Batch, Runner, Scores
from longspan.models.runners.tiled import tree_batch

Score = Callable[[Sequence[Row]], Mapping[bytes, float]]  # by `row_key`: summed log-probabilities, without gradients


@dataclass(frozen=True)
class Forward:
    """One call of the model. What its methods return adds up over the ranks that share it."""

    model: nn.Module
    runner: Runner
    device: torch.device
    call: Call
    labelled: int  # tokens in the whole step
    balance_coefficient: float
    ranks: int
    on_progress: Callable[[float], None]

    def cross_entropy(self) -> tuple[Tensor, Tensor]:
        """Its part of the step's mean, and how many labels were the model's first guess."""
        (rows, _, batches), host = self.call, torch.device("cpu")
        batch: Batch = tree_batch(rows, batches, host) if batches else collate(rows, host)
        if self.balance_coefficient or getattr(text_config(self.model), "output_router_logits", False):
            batch["output_router_logits"] = bool(self.balance_coefficient)
        return self.runner.loss(self.model, batch, self.device, self.labelled, self._share, self.on_progress)

    def through(self, find: Callable[[Scores], tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """The loss and the sums that `find` makes of the log-probabilities of `call.documents`."""
        call, balances = self.call, bool(self.balance_coefficient)
        scores = self.runner.scores(self.model, call.documents, call.batches, self.device, balances, self.on_progress)
        loss, sums = find(scores)
        if scores.balance is not None:
            loss = loss + self.balance_coefficient * self._share * scores.balance
        # Every rank has the whole value, and its own part of the gradient.
        return loss - loss.detach() * (1 - 1 / self.ranks), sums.detach() / self.ranks

    @property
    def _share(self) -> float:
        return sum(row.trained for row in self.call.rows) / self.labelled


class StepLoss(ABC):
    """Of some rows. It is the same however they are divided into calls."""

    weight: float  # of its mean, among those of other rows
    counts: dict[str, float]  # for each metric: what its sum is divided by

    @abstractmethod
    def of(self, forward: Forward) -> tuple[Tensor, Tensor]:
        """The call's part of the mean loss, and of each metric's sum."""


Objective = Callable[[Sequence[Row], Score], StepLoss]
