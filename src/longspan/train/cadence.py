"""When a run logs, validates, saves, and ends early."""

from dataclasses import dataclass, field

from longspan.dataset.load import Data
from longspan.objectives.base import objective_for
from longspan.options.output import OutputOptions
from longspan.options.schema import TrainOptions
from longspan.runs.best import Metric
from longspan.runs.events import Record
from longspan.utils.errors import Refused


@dataclass
class Cadence:
    """Decides when to log, validate, save and stop early.

    Every rank sees each validation's result, so all ranks reach the same decisions.
    """

    options: OutputOptions
    per_epoch: int  # steps in an epoch
    total: int
    scores: dict[int, float | None] = field(default_factory=dict)  # each validation's score so far, by step
    compared_after: int = 0  # validations up to this step used other rows or another loss, so are ignored

    @property
    def metric(self) -> Metric:
        return metric_of(self.options)

    @property
    def save_interval(self) -> int:
        intervals = {"steps": self.options.save_steps, "epoch": self.per_epoch, "no": self.total}
        return intervals[self.options.save_strategy]

    @property
    def has_stalled(self) -> bool:
        """Whether the last `early_stop_interval` validations have all failed to beat the best score."""
        best, patience = self.metric.best_step(self.scores) or 0, self.options.early_stop_interval
        return bool(patience and sum(step > best for step in self.scores) >= patience)

    def logs(self, step: int) -> bool:
        return step in (1, self.total) or step % self.options.logging_steps == 0

    def validates(self, step: int) -> bool:
        """Whether a validation is due after `step` steps and has not been run yet."""
        options = self.options
        if options.eval_strategy == "no" or step in self.scores or 0 < step <= self.compared_after:
            return False
        if step == 0:
            return options.eval_on_start
        interval = self.per_epoch if options.eval_strategy == "epoch" else options.eval_steps
        return step == self.total or step % (interval or self.total) == 0

    def saves(self, step: int) -> bool:
        return step % self.save_interval == 0

    def saves_as_best(self, step: int) -> bool:
        return self.metric.best_step(self.scores) == step

    def validated(self, step: int, record: Record) -> None:
        if step:
            self.scores[step] = record.get(self.metric.key)


def metric_of(options: OutputOptions) -> Metric:
    return Metric.named(options.metric_for_best_model, options.greater_is_better)


def check_metric(options: TrainOptions, data: Data) -> None:
    """Refuse an unknown --metric_for_best_model before training, and not only at the first validation."""
    names = ["loss", *(f"{name}_loss" for name in data.validation_sets), *objective_for(options).metrics]
    if data.validation and metric_of(options).key.removeprefix("eval_") not in names:
        raise Refused(
            f"--metric_for_best_model cannot be {options.metric_for_best_model!r}. "
            f"This run's validation gives {', '.join(names)}."
        )
