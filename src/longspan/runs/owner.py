"""Tells which run wrote a folder or a checkpoint. A run deletes and overwrites only what carries its own id."""

import json
import secrets
from pathlib import Path
from typing import Any

from longspan.runs.names import ARGUMENTS, STATE

RUN_FILE = ".run.json"


def checkpoint_owner(checkpoint: Path) -> str | None:
    """The id of the run that wrote `checkpoint`, or None if it is unknown.

    Checkpoints of longspan 0.1 have no id, so the run's start time and output folder stand in for one.
    """
    state = read_object(checkpoint / STATE)
    if "run_id" in state or "started" not in state:
        return state.get("run_id")
    return f"{state['started']} {read_object(checkpoint / ARGUMENTS).get('output_dir')}"


def continued_run(folder: Path, checkpoint: Path) -> str | None:
    """The id of the run in `folder`, if that run wrote `checkpoint` or began from it."""
    owner = checkpoint_owner(checkpoint)
    if run := read_object(folder / RUN_FILE):
        return run.get("id") if owner in (run.get("id"), run.get("branched_from")) else None
    if "run_id" in read_object(checkpoint / STATE):
        return None
    places = [read_object(each / ARGUMENTS).get("output_dir") for each in (folder, checkpoint)]
    return owner if places[0] == places[1] else None


def claim(folder: Path, resumed: Path | None) -> None:
    """Record the run's id in `folder`. A run that resumes in its own folder keeps its id; any other gets a new id."""
    continued = continued_run(folder, resumed) if resumed else None
    if continued and (folder / RUN_FILE).exists():
        return
    run = {"id": continued or new_run_id(), "branched_from": checkpoint_owner(resumed) if resumed else None}
    partial = folder / f"{RUN_FILE}.partial"
    partial.write_text(json.dumps(run) + "\n")
    partial.replace(folder / RUN_FILE)


def run_id(folder: Path) -> str:
    return read_object(folder / RUN_FILE).get("id") or new_run_id()


def new_run_id() -> str:
    return secrets.token_hex(8)


def read_object(path: Path) -> dict[str, Any]:
    """Read a JSON object. Returns {} if the file is missing, damaged or holds something else."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
