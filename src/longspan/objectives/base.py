"""What an objective is: how it reads its data, and the loss of one step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedConfig

from longspan.batch.row import Row
from longspan.dataset.row_format import RowFormat
from longspan.dataset.rows import Rows
from longspan.dataset.sharing.calls import Call
from longspan.engine.tiled.heads import CrossEntropy, Logprobs, part_of
from longspan.models.runner import Runner
from longspan.options.schema import WorkloadOptions

Scores = Mapping[bytes, float]  # each document's summed log-probability, by its `row_key`
Score = Callable[[Sequence[Row]], Scores]  # computes them with the model in training, without gradients


class TokenScores(NamedTuple):
    """One tensor for each document of a call, with a value for each of its labels."""

    logprobs: Sequence[Tensor]
    correct: Sequence[Tensor]  # 1 where the label was the most likely token


@dataclass(frozen=True)
class Forward:
    """One call of the model. Both methods return a loss and sums for metrics, which add up over calls and ranks."""

    model: nn.Module
    runner: Runner
    call: Call
    labelled: int  # tokens with a label in the whole step
    balance_coefficient: float  # of the experts' load-balancing loss
    ranks: int = 1  # that share this call
    on_progress: Callable[[float], None] | None = None

    def cross_entropy(self) -> tuple[Tensor, Tensor]:
        """The call's part of the step's mean cross-entropy, and the number of labels that were predicted right."""
        head = CrossEntropy(self.labelled, bool(self.balance_coefficient), self._balance_weight)
        output = self.runner.run(self.model, self.call.documents, head, self.call.batches, self.on_progress)
        assert output.correct is not None
        return output.value, output.correct

    def through(self, loss_of: Callable[[TokenScores], tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """Any loss of the log-probabilities of `call.documents`. It computes the logits twice."""
        documents, head = self.call.documents, Logprobs(bool(self.balance_coefficient))
        output = self.runner.run(self.model, documents, head, self.call.batches, self.on_progress)
        assert output.correct is not None
        sizes = [row.trained for row in documents]
        loss, sums = loss_of(TokenScores(output.value.split(sizes), output.correct.split(sizes)))
        if output.balance is not None:
            loss = loss + self._balance_weight * output.balance
        return part_of(loss, self.ranks), sums.detach() / self.ranks

    @property
    def _balance_weight(self) -> float:
        return self.balance_coefficient * sum(row.trained for row in self.call.rows) / self.labelled


class StepLoss(NamedTuple):
    """The loss of one step's rows. It must not depend on how they are divided into calls."""

    of: Callable[[Forward], tuple[Tensor, Tensor]]  # a call's part of the mean loss, and of each metric's sum
    weight: float  # what the loss is a mean over, such as tokens or pairs
    counts: Mapping[str, float]  # for each metric, in the order of the sums: what its sum is divided by


class Objective(RowFormat, ABC):
    """A subclass has a line in the table of `options/objectives.py`."""

    options: WorkloadOptions
    metrics: ClassVar[tuple[str, ...]]  # that it logs besides the loss

    def check_rows(self, rows: Rows, config: PreTrainedConfig) -> None:
        """Refuse rows on which this model would not give the exact loss."""

    def describe(self) -> dict[str, str]:
        """Lines for the summary that a run starts with."""
        return {}

    @abstractmethod
    def step_loss(self, rows: Sequence[Row], score: Score, reference: Scores) -> StepLoss:
        """`reference` has the reference model's scores, and is empty for an objective without one."""

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        """Those of `metrics` that follow from the means of the others."""
        return {}

    @abstractmethod
    def sample_rows(self, ids: NDArray[np.int32]) -> list[Row]:
        """Rows in this objective's form, made from random tokens. `verify` compares gradients on them."""


def objective_for(options: WorkloadOptions) -> Objective:
    module, _, name = options.objective.implementation.partition(":")
    return getattr(import_module(f"longspan.objectives.{module}"), name)(options)
