"""How far a run has come, read from its events and its logging.jsonl."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from longspan.runs.events import Record
from longspan.runs.names import LOG

Event = dict[str, Any]

_OF_TRAINING = ("progress", "logged")


class Progress(NamedTuple):
    steps: float  # includes the finished fraction of the current step
    total: int


def latest(events: Sequence[Event], key: str) -> Any:
    """The newest value that any event gives for `key`, or None."""
    return next((event[key] for event in reversed(events) if key in event), None)


def progress_of(events: Sequence[Event]) -> Progress | None:
    """The steps done and the total, or None until the run has read its data."""
    total = latest(events, "total_steps")
    return Progress(latest(events, "step"), total) if total else None


def place_of(events: Sequence[Event]) -> Event:
    """Those of `output_dir` and `run_id` that the events give. Runs of earlier versions give no `run_id`."""
    return {key: event[key] for event in events for key in ("output_dir", "run_id") if key in event}


def has_trained(events: Sequence[Event]) -> bool:
    """Whether the run has got past loading its weights since it was last started or resumed."""
    return any(event["event"] in _OF_TRAINING for event in events)


def seconds_left(events: Sequence[Event]) -> float | None:
    """Estimate the seconds left, or None before any progress.

    It uses the pace since the run was last started or resumed, including the time spent saving and validating.
    """
    marks, progress = [event for event in events if event["event"] in _OF_TRAINING], progress_of(events)
    if not (marks and progress) or (steps := marks[-1]["step"] - marks[0]["step"]) <= 0:
        return None
    return (progress.total - progress.steps) * (marks[-1]["time"] - marks[0]["time"]) / steps


def read_records(output: Path) -> list[Record]:
    return read_json_lines(output / LOG)


def last_values(output: Path) -> Record:
    """The latest value of each metric in the run's log."""
    try:
        facts = (output / LOG).stat()
    except OSError:
        return {}
    return _last_values(output, (facts.st_size, facts.st_mtime_ns))


@lru_cache(1024)  # the page asks about every run every few seconds
def _last_values(output: Path, _version: object) -> Record:
    return {key: value for record in read_records(output) for key, value in record.items()}


def read_json_lines(path: Path) -> list[Any]:
    values = []
    with suppress(OSError):
        for line in path.read_bytes().splitlines():
            with suppress(ValueError):  # skip a line that is still being written, or that a kill cut short
                values.append(json.loads(line))
    return values
