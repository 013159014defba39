"""Finds the best checkpoint of a run, by the validation scores in the run's log. This file imports no torch."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from longspan.runs.names import ARGUMENTS, LOG, STATE, checkpoints_in, step_of, versions_in
from longspan.runs.owner import read_object
from longspan.utils.errors import Refused
from longspan.utils.notices import notify

Scores = Mapping[int, float | None]  # validation scores by step; None if a score was not finite


class Metric(NamedTuple):
    key: str  # the metric's key in logging.jsonl, such as eval_loss
    greater_is_better: bool

    @classmethod
    def named(cls, name: str, greater_is_better: bool | None) -> "Metric":
        """Build the metric from the values of --metric_for_best_model and --greater_is_better."""
        is_greater = not name.endswith("loss") if greater_is_better is None else greater_is_better
        return cls(f"eval_{name.removeprefix('eval_')}", is_greater)

    def best_step(self, scores: Scores) -> int | None:
        """The step with the best score, or None if there is no score. The earliest step wins a tie."""
        known = {step: score for step, score in sorted(scores.items()) if score is not None}
        choose = max if self.greater_is_better else min
        return choose(known, key=known.__getitem__) if known else None


class Best(NamedTuple):
    checkpoint: Path
    key: str
    score: float

    @property
    def figure(self) -> str:
        return f"{self.key} {self.score:.4f}"


def logged_scores(run: Path, metric: Metric) -> dict[int, float | None]:
    """The validation scores in the run's log, by step. Step 0 is left out, because it has no checkpoint."""
    scores: dict[int, float | None] = {}
    with suppress(OSError), (run / LOG).open("rb") as log:
        for line in log:
            with suppress(ValueError, KeyError, TypeError):  # the line is half written, or lacks this metric
                record = json.loads(line)
                if record["global_step"] > 0:
                    scores[record["global_step"]] = record[metric.key]
    return scores


def best_among(run: Path, checkpoints: Iterable[Path], metric: Metric) -> Best | None:
    """Return the best of `checkpoints`, or None if none has a validation score.

    Only checkpoints that were validated on the same rows and with the same loss as the newest are compared. Scores come
    from the log. If the log is lost, the validation loss that each checkpoint records is used.
    """
    since = {path: compared_after(path) for path in sorted(checkpoints, key=step_of)}
    newest = next(reversed(since.values()), 0)
    logged, by_step = logged_scores(run, metric), {step_of(path): path for path in since if since[path] == newest}
    recorded = {step: read_object(path / STATE).get(metric.key) for step, path in by_step.items()}
    scores: dict[int, Any] = {step: logged.get(step, recorded[step]) for step in by_step}
    if (step := metric.best_step(scores)) is None:
        return None
    return Best(by_step[step], metric.key, float(scores[step]))


def compared_after(checkpoint: Path) -> int:
    """The step at which the checkpoint's run last resumed with other validation rows or another loss, or 0."""
    return read_object(checkpoint / STATE).get("compared_after", 0)


def best_of(run: Path) -> Best | None:
    """The run's best checkpoint by its own --metric_for_best_model, or None if no checkpoint was validated."""
    arguments = read_object(run / ARGUMENTS)
    metric = Metric.named(arguments.get("metric_for_best_model") or "loss", arguments.get("greater_is_better"))
    return best_among(run, checkpoints_in(run), metric)


def choose_checkpoint(folder: Path) -> Path:
    """Given a run's folder, return its best checkpoint, or its last if none was validated.

    For an --output_dir that holds several runs, the latest run is used. Any other folder is returned unchanged.
    """
    if any((folder / name).is_file() for name in ("adapter_config.json", "config.json")):
        return folder
    versions = versions_in(folder)
    run = versions[max(versions)] if versions and not checkpoints_in(folder) else folder
    if not (found := checkpoints_in(run)):
        if run != folder:
            raise Refused(
                f"The latest run in {folder}, {run.name}, has no checkpoint. Wait for one, or name another run."
            )
        if (run / LOG).exists():
            raise Refused(f"The run in {run} has no checkpoint. Wait for one, or name another run.")
        return folder
    of_run = "the latest run's" if run != folder else "the run's"
    if not (best := best_of(run)):
        notify(f"Using {found[0]}, {of_run} last checkpoint.")
        return found[0]
    last = "" if best.checkpoint == found[0] else f" The last is {found[0].name}."
    notify(f"Using {best.checkpoint}, {of_run} best checkpoint ({best.figure}).{last}")
    return best.checkpoint
