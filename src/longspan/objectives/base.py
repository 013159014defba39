"""The base class of objectives. An objective says how its data is read, and what the loss of one step is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from importlib import import_module
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedConfig

from longspan.batch.row import Row
from longspan.dataset.encode import Encoder
from longspan.dataset.row_format import RowFormat
from longspan.dataset.rows import Rows
from longspan.dataset.sharing.calls import Call
from longspan.dataset.visuals.vision import Vision
from longspan.engine.tiled.heads import CrossEntropy, Logprobs, part_of
from longspan.models.runner import Runner
from longspan.models.source import Source
from longspan.options.schema import WorkloadOptions

Scores = Mapping[bytes, float]  # each document's summed log-probability, by its `row_key`
Score = Callable[[Sequence[Row]], Scores]  # scores rows with the model that is being trained, without gradients


class TokenScores(NamedTuple):
    """The model's results for one call: a tensor for each sequence, with one value for each labelled token."""

    logprobs: Sequence[Tensor]
    correct: Sequence[Tensor]  # 1 where the label was the most likely token


@dataclass(frozen=True)
class Forward:
    """One forward pass of the model.

    Both methods return this call's part of the step's loss, and of the metrics' sums. The parts add up over all calls
    and ranks.
    """

    model: nn.Module
    runner: Runner
    call: Call
    labelled: int  # tokens with a label in the whole step
    balance_coefficient: float  # the weight of the experts' load-balancing loss
    ranks: int = 1  # the number of ranks that compute this call together
    on_progress: Callable[[float], None] | None = None

    def cross_entropy(self) -> tuple[Tensor, Tensor]:
        """Return this call's part of the step's mean cross-entropy, and the number of labels predicted right."""
        head = CrossEntropy(self.labelled, bool(self.balance_coefficient), self.balance_weight)
        output = self.runner.run(self.model, self.call.documents, head, self.call.batches, self.on_progress)
        assert output.correct is not None
        return output.value, output.correct

    def through(
        self, loss_of: Callable[[TokenScores], tuple[Tensor, Tensor]], temperature: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Compute any loss of the log-probabilities of `call.documents`. The backward pass recomputes the logits."""
        documents, head = self.call.documents, Logprobs(bool(self.balance_coefficient), temperature)
        output = self.runner.run(self.model, documents, head, self.call.batches, self.on_progress)
        assert output.correct is not None
        sizes = [row.trained for row in documents]
        loss, sums = loss_of(TokenScores(output.value.split(sizes), output.correct.split(sizes)))
        if output.balance is not None:
            loss = loss + self.balance_weight * output.balance
        return part_of(loss, self.ranks), sums.detach() / self.ranks

    @property
    def balance_weight(self) -> float:
        return self.balance_coefficient * sum(row.trained for row in self.call.rows) / self.labelled


class StepLoss(NamedTuple):
    """The loss of one step's rows. It must not depend on how they are divided into calls."""

    of: Callable[[Forward], tuple[Tensor, Tensor]]  # returns a call's part of the mean loss and of the metrics' sums
    weight: float  # the number of items, such as tokens or pairs, that the loss is a mean over
    counts: Mapping[str, float]  # each metric's divisor, in the order of the sums that `of` returns
    known: Mapping[str, tuple[float, float]] = MappingProxyType({})  # the sum and divisor of metrics that need no pass


class Objective(RowFormat, ABC):
    """The base class of objectives. Register a subclass in the table in `options/objectives.py`."""

    options: WorkloadOptions
    metrics: ClassVar[tuple[str, ...]]  # the names of the metrics that are logged besides the loss

    def check_rows(self, rows: Rows, config: PreTrainedConfig) -> None:
        """Refuse rows on which this model would not give the exact loss."""

    def describe(self) -> dict[str, str]:
        """Return this objective's lines for the summary that is printed when a run starts."""
        return {}

    @property
    def updates(self) -> int:
        """How many times a step updates the weights."""
        return 1

    def rollout(self, rows: Sequence[Row], step: int | None) -> Sequence[Row]:
        """Return the rows to compute the loss on, for the data's `rows`. `step` is None in validation."""
        return rows

    def completions(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        """Describe the replies that `rollout` sampled, for the terminal and the log."""
        return []

    def calls(self, rows: Sequence[Row], plan: Callable[[Sequence[Row]], list[list[Call]]]) -> list[list[Call]]:
        """Return each data-parallel group's calls of the model. `plan` finds them from what the rows share."""
        return plan(rows)

    @abstractmethod
    def step_loss(self, rows: Sequence[Row], score: Score, reference: Scores) -> StepLoss:
        """Define the loss of one step. `reference` has the reference model's scores, or is empty if there is none."""

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        """Return the metrics that are computed from the means of other metrics, such as `rewards/margins`."""
        return {}

    @abstractmethod
    def sample_rows(self, ids: NDArray[np.int32]) -> list[Row]:
        """Build rows for this objective from the random tokens `ids`. `verify` compares gradients on them."""


def objective_for(options: WorkloadOptions) -> Objective:
    module, _, name = options.objective.implementation.partition(":")
    return getattr(import_module(f"longspan.objectives.{module}"), name)(options)


def encoder_for(source: Source, options: WorkloadOptions, now: datetime | None = None, trains: bool = True) -> Encoder:
    vision = Vision(source.name, source.revision, source.config, options)
    return Encoder(source.tokenizer, source.text.vocab_size, options, now, source.stop_tokens, trains, vision)
