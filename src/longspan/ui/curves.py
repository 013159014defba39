"""Draws what a run has logged: its curves, with those of other runs laid over them, and its sampled replies."""

import math
from collections.abc import Mapping
from typing import Any

from markupsafe import Markup

from longspan.runs.events import Record
from longspan.ui.charts import BLUE, ORANGE, OTHER_COLOURS, Line, Point, curve, legend
from longspan.ui.jobs.progress import latest, read_records
from longspan.ui.jobs.runs import Run
from longspan.ui.language import say
from longspan.ui.markup import heading

_NEVER_FROM_ZERO = ("loss", "reward", "rewards/margins")


def describe_curves(run: Run, names: Mapping[Run, str] | None = None) -> Markup:
    """`names` has the runs to lay over this one's curves, and this run too."""
    others = [other for other in names or () if other != run]
    records = {each: read_records(folder) if (folder := each.results()) else [] for each in (run, *others)}
    colours, figures = dict(zip(others, OTHER_COLOURS, strict=False)), []
    for key, title in _titles().items():
        if own := _points(records[run], key):
            validation = _points(records[run], f"eval_{key}")
            lines = [Line(own, BLUE), Line(validation, BLUE if others else ORANGE, is_dashed=bool(others))]
            for other, colour in colours.items():
                lines.append(Line(_points(records[other], key), colour))
                lines.append(Line(_points(records[other], f"eval_{key}"), colour, is_dashed=True))
            if any(line.points for line in lines[1::2]):
                title += " " + (say("(validation dashed)") if others else say("(validation in orange)"))
            figures.append(curve(title, lines, from_zero=key not in _NEVER_FROM_ZERO))
    key_to_colours = legend({names[x]: y for x, y in ({run: BLUE} | colours).items()}) if names and others else ""
    return key_to_colours + Markup('<div class="curves">{}</div>').format(Markup().join(figures))


def _titles() -> dict[str, Markup]:
    """The title of each key in logging.jsonl that gets a curve."""
    return {
        "reward": say("Reward"),
        "loss": say("Loss"),
        "accuracy": say("Accuracy"),
        "rewards/accuracies": say("Reward accuracy"),
        "rewards/margins": say("Reward margin"),
        "kl": say("KL divergence from the reference"),
        "completions/mean_length": say("Tokens in a sampled reply"),
        "memory_allocated": say("Peak memory (GiB)"),
        "step_time": say("Step time (s)"),
        "tokens_per_second": say("Tokens/s"),
    }


def _points(records: list[Record], key: str) -> tuple[Point, ...]:
    pairs = ((record.get("global_step") or 0, record.get(key)) for record in records)
    return tuple((step, value) for step, value in pairs if value is not None and math.isfinite(value))


def describe_replies(run: Run) -> Markup:
    """The latest replies that GRPO or distillation has sampled, each under its question."""
    events, report, above = run.events(), Markup(), None
    for reply in latest(events, "replies") or ():
        if above != (above := reply["source"]):
            question = Markup('<div class="question">{}</div>').format(reply["question"]) if "question" in reply else ""
            report += Markup("<small>{}</small>").format(above) + question
        report += Markup('<div class="reply">{}</div>').format(reply["completion"] or "…") + _describe_reward(reply)
    return report and heading(say("Replies sampled in step {step:,}", step=latest(events, "of_step"))) + report


def _describe_reward(reply: dict[str, Any]) -> Markup:
    if reply.get("reward") is None:
        return Markup()
    return Markup("<small>{} <b>{:.4g}</b></small>").format(say("Reward"), reply["reward"])
