"""Draws a run: its state, what Resume would do, its progress and its settings."""

import math
from datetime import timedelta
from pathlib import Path

from markupsafe import Markup

from longspan.ui.charts import Bar, bars
from longspan.ui.jobs.progress import Event, has_trained, latest, progress_of, seconds_left
from longspan.ui.jobs.resumption import Resumption
from longspan.ui.jobs.runs import Run, State
from longspan.ui.language import say
from longspan.ui.markup import failure, heading, notice, paragraph
from longspan.ui.values import as_text


def describe_run(run: Run, state: State, resumption: Resumption | None = None) -> Markup:
    events, output = run.events(), run.output()
    report, progress = _describe_state(run, state, events), progress_of(events)
    # The output folder is created only after the weights load, so it counts as missing only once steps are done.
    if run.is_displaced() and not run.is_alive():
        report += notice("warning", say("The output folder now holds another run. This run's files are not there."))
    elif output and progress and progress.steps and not output.exists():
        said = say("The output folder has been moved or deleted. To resume the run here, move it back.")
        report += notice(
            "warning", say("The output folder has been moved or deleted.") if state == "finished" else said
        )
    elif resumption and state == "finished":
        report += _describe_damage(resumption)
    elif resumption:
        report += _describe_resumption(resumption)
    if progress:
        done = Bar(say("Steps done"), progress.steps, f"{math.floor(progress.steps)} / {progress.total}")
        report += bars([done], progress.total)
    if state == "running" and (seconds := seconds_left(events)) is not None:
        left = timedelta(seconds=min(round(seconds), timedelta.max.days * 86400))
        report += paragraph(
            say("Time left: about {time}", time=str(left).replace(" days,", " d").replace(" day,", " d"))
        )
    if best := latest(events, "best_checkpoint"):
        report += paragraph(say("Best checkpoint: {name}", name=Path(best).name))
    if output:
        report += paragraph(say("Output folder: {path}", path=output))
    return report


def describe_settings(run: Run) -> Markup:
    rows = (Markup("<dt>--{}</dt><dd>{}</dd>").format(name, as_text(value)) for name, value in run.options.items())
    return heading(say("Settings")) + Markup('<dl class="settings">{}</dl>').format(Markup().join(rows))


def _describe_state(run: Run, state: State, events: list[Event]) -> Markup:
    progress = progress_of(events)
    match state:
        case "running" if has_trained(events):
            said = say("Running. You can close this page: the run goes on.")
            if run.options.get("save_only_model"):
                said += " " + say("With --save_only_model, it cannot be resumed once it is stopped.")
            return notice("busy", said)
        case "running":
            return notice("busy", say("Starting: loading the model and the data…"))
        case "stopping" if has_trained(events):
            return notice("busy", say("Stopping after this step, with a checkpoint…"))
        case "stopping":
            return notice("busy", say("Stopping…"))
        case "stopped":
            return notice("warning", say("Stopped."))
        case "finished" if progress and progress.steps < progress.total and run.options.get("early_stop_interval"):
            return notice("good", say("Finished early, since validation no longer improved."))
        case "finished":
            return notice("good", say("Finished."))
    if run.has_changed_data():
        said = say(
            "The data has changed since the checkpoint was saved. Undo that change and resume, resume with the changed "
            "data, or start over. With changed data, some rows may be trained twice or not at all."
        )
        return notice("error", said)
    report = failure(say("No run was started.") if run.never_began() else say("Failed."), error := run.error())
    advice = say("To change a setting, press “Copy settings to the form”, and start a new run.")
    return report + (paragraph(advice) if " --" in error else "")


def _describe_damage(found: Resumption) -> Markup:
    said = Markup("\n").join([say("These checkpoints are damaged:"), *found.problems])
    return notice("warning", said) if found.damaged else Markup()


def _describe_resumption(found: Resumption) -> Markup:
    problems = "".join(f"\n{problem}" for problem in found.problems)
    name = found.checkpoint.name if found.checkpoint else ""
    match found.verdict:
        case "reading":
            return notice("busy", say("Reading the checkpoints, to find one to resume from…"))
        case "whole":
            said = say("Resume goes on from {name}.", name=name)
            return (
                notice("warning", said + " " + say("Newer ones are damaged:") + problems)
                if problems
                else paragraph(said)
            )
        case "weights only":
            said = say("It cannot be resumed: with --save_only_model, its checkpoints have no optimizer state.")
        case "damaged":
            said = say("It cannot be resumed: all its checkpoints are damaged.")
        case "no checkpoint":
            said = say("It cannot be resumed: it has no checkpoint.")
        case "unknown":
            said = say("Its checkpoints could not be checked. Resume tries {name}.", name=name)
    return notice("warning", said + problems)
