"""A run, drawn: its state, its progress and its curves."""

import math
from pathlib import Path

from markupsafe import Markup

from longspan.train.checkpoints.names import checkpoints_in
from longspan.train.events import Record
from longspan.ui.charts import Bar, Point, bars, curve
from longspan.ui.jobs.progress import output_of, progress_of, read_records
from longspan.ui.jobs.runs import Run, State
from longspan.ui.language import say
from longspan.ui.markup import notice, paragraph


def describe_run(run: Run, state: State, log: str = "") -> Markup:
    """`log` is not needed, and is accepted because released programs pass it."""
    events = run.events()
    output, progress = output_of(events), progress_of(events)
    checkpoints = checkpoints_in(output) if output else []
    match state:
        case "running" if progress:
            report = notice("busy", say("Running. You can close this page: the run goes on."))
        case "running":
            report = notice("busy", say("Starting: loading the model and the data…"))
        case "stopping":
            report = notice("busy", say("Stopping after this step, with a checkpoint…"))
        case "stopped" if checkpoints:
            report = notice("warning", say("Stopped. Resume goes on from {name}.", name=checkpoints[0].name))
        case "stopped":
            report = notice("warning", say("Stopped before the first checkpoint."))
        case "finished":
            report = notice("good", say("Finished. Ask it a question in the Try tab."))
        case "failed":
            report = notice("error", say("Failed.") + "\n" + run.error())
    if progress:
        report += bars([Bar(say("Step"), progress.steps, f"{progress.steps:.10g} / {progress.total}")], progress.total)
    if output:
        report += paragraph(say("Output folder: {path}", path=output)) + _curves(output)
    return report


def _curves(output: Path) -> Markup:
    records, figures = read_records(output), []
    if loss := _points(records, "loss"):
        validation = _points(records, "eval_loss")
        title = say("Loss (validation in orange)") if validation else say("Loss")
        figures.append(curve(title, loss, validation, from_zero=False))
    if accuracy := _points(records, "rewards/accuracies"):
        validation = _points(records, "eval_rewards/accuracies")
        title = say("Reward accuracy (validation in orange)") if validation else say("Reward accuracy")
        figures.append(curve(title, accuracy, validation))
    titles = {
        "memory_allocated": say("Peak memory (GiB)"),
        "step_time": say("Step time (s)"),
        "tokens_per_second": say("Tokens/s"),
    }
    figures += [curve(title, points) for key, title in titles.items() if (points := _points(records, key))]
    return Markup('<div class="curves">{}</div>').format(Markup().join(figures))


def _points(records: list[Record], key: str) -> list[Point]:
    pairs = ((record.get("global_step") or 0, record.get(key)) for record in records)
    return [(step, value) for step, value in pairs if value is not None and math.isfinite(value)]
