"""How far a run has come, read from its events and its logging.jsonl."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from longspan.runs.events import Record
from longspan.runs.names import LOG

Event = dict[str, Any]

_OF_TRAINING = ("progress", "logged")


class Progress(NamedTuple):
    steps: float  # with the fraction of the present one
    total: int


def latest(events: Sequence[Event], key: str) -> Any:
    """The newest value that any event gives for `key`, or None."""
    return next((event[key] for event in reversed(events) if key in event), None)


def progress_of(events: Sequence[Event]) -> Progress | None:
    """None until the run has read its data."""
    total = latest(events, "total_steps")
    return Progress(latest(events, "step"), total) if total else None


def output_of(events: Sequence[Event]) -> Path | None:
    folder = latest(events, "output_dir")
    return Path(folder) if folder else None


def has_trained(events: Sequence[Event]) -> bool:
    """Whether the latest process is past loading its weights."""
    return any(event["event"] in _OF_TRAINING for event in events)


def seconds_left(events: Sequence[Event]) -> float | None:
    """At the pace of the latest process, with its saving and validation. None until that has made some way."""
    marks, progress = [event for event in events if event["event"] in _OF_TRAINING], progress_of(events)
    if not (marks and progress) or (steps := marks[-1]["step"] - marks[0]["step"]) <= 0:
        return None
    return (progress.total - progress.steps) * (marks[-1]["time"] - marks[0]["time"]) / steps


def read_records(output: Path) -> list[Record]:
    return read_json_lines(output / LOG)


def read_json_lines(path: Path) -> list[Any]:
    values = []
    with suppress(OSError):
        for line in path.read_bytes().splitlines():
            with suppress(ValueError):  # being written, or cut short by a kill
                values.append(json.loads(line))
    return values
