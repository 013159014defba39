"""How far a run has come, read from what `sft` prints and writes."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from longspan.train.checkpoints.names import LOG
from longspan.train.events import Record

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


class Progress(NamedTuple):
    steps: float  # with the fraction of the present one
    total: int


def output_folder(log: str) -> Path | None:
    found = _MOVED.search(log) or _OUTPUT.search(log)
    return Path(found[1]) if found else None


def read_progress(log: str) -> Progress | None:
    """None until the run has read its data."""
    if not (totals := _TOTAL.findall(log)):
        return None
    steps = _STEP.findall(log)
    return Progress(float(steps[-1]) if steps else 0, int(totals[-1]))


def read_records(output: Path) -> list[Record]:
    records = []
    with suppress(OSError):
        for line in (output / LOG).read_bytes().splitlines():
            with suppress(ValueError):  # being written, or cut short by a kill
                records.append(json.loads(line))
    return records
