"""Derives events from a run's printed log. Runs started by the first release's page have no events file."""

import re
from pathlib import Path

from longspan.ui.jobs.progress import Event, Progress

_OUTPUT = re.compile(r"^output {6}(.+)$", re.MULTILINE)
_MOVED = re.compile(r"^note: Another run has taken that output folder\. Writing to (.+)\.$", re.MULTILINE)
_TOTAL = re.compile(r"^steps {7}([0-9]+) of ", re.MULTILINE)
_STEP = re.compile(
    r"""^(?: step\ (?=[0-9]+/[0-9]+\ )  # a logged step
           | (?=[0-9]+\.[0-9]+/[0-9]+\ steps\ )  # within a long step
           | Stopped\ after\ step\ | resuming\ +after\ step\ )
        ([0-9]+(?:\.[0-9]+)?)""",
    re.MULTILINE | re.VERBOSE,
)


def events_in(log: str) -> list[Event]:
    output, progress = output_folder(log), read_progress(log)
    if not output or not progress:
        return []
    planned = {"event": "planned", "output_dir": str(output), "step": 0, "total_steps": progress.total}
    return [planned, {"event": "progress", "step": progress.steps}] if progress.steps else [planned]


def output_folder(log: str) -> Path | None:
    found = _MOVED.search(log) or _OUTPUT.search(log)
    return Path(found[1]) if found else None


def read_progress(log: str) -> Progress | None:
    if not (totals := _TOTAL.findall(log)):
        return None
    steps = _STEP.findall(log)
    return Progress(float(steps[-1]) if steps else 0, int(totals[-1]))
