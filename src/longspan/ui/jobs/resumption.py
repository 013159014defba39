"""Finds the checkpoint that a run would resume from, and the newer ones that are damaged.

Verifying a checkpoint reads all of it. So that runs as a background job, and again only when the files change.
"""

import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from longspan.runs.names import TRAINING
from longspan.ui.jobs.commands import Commands, Job
from longspan.ui.jobs.runs import Run


class Resumption(NamedTuple):
    verdict: Literal["reading", "whole", "damaged", "weights only", "no checkpoint", "unknown"]
    checkpoint: Path | None = None  # the checkpoint to resume from
    problems: tuple[str, ...] = ()  # the damage in newer checkpoints, or why the verdict is unknown

    @property
    def damaged(self) -> int:
        """How many of the newest checkpoints are known to be damaged."""
        return 0 if self.verdict == "unknown" else len(self.problems)


class Resumptions:
    def __init__(self, commands: Commands) -> None:
        self._commands, self._lock = commands, threading.Lock()
        self._jobs: dict[Run, tuple[object, Job]] = {}

    def of(self, run: Run) -> Resumption:
        if not (checkpoints := run.checkpoints()):
            return Resumption("no checkpoint")
        job = self._job(run, checkpoints)
        match job.state():
            case "done":
                verdict, whole, problems = job.results()["found"]
                return Resumption(verdict, Path(whole) if whole else None, tuple(problems))
            case "running":
                return Resumption("reading")
        return Resumption("unknown", checkpoints[0], (job.output().error,))

    def usable(self, run: Run) -> list[Path]:
        """The run's checkpoints, newest first, without those that were found damaged when the run was looked at."""
        is_known = run in self._jobs and not run.is_alive()
        return run.checkpoints()[self.of(run).damaged if is_known else 0 :]

    def _job(self, run: Run, checkpoints: list[Path]) -> Job:
        version = (checkpoints, sorted(_files(checkpoints)))
        with self._lock:
            known, job = self._jobs.get(run, (None, None))
            if job and known == version:
                return job
            if job:
                job.cancel()
            job = self._commands.call(find_whole, list(map(str, checkpoints)))
            self._jobs[run] = version, job
        return job


def _files(checkpoints: list[Path]) -> Iterator[tuple[Path, int, int]]:
    for checkpoint in checkpoints:
        with suppress(OSError):  # the checkpoint is being moved
            for path in checkpoint.rglob("*"):
                facts = path.stat()
                yield path, facts.st_size, facts.st_ctime_ns


def find_whole(checkpoints: list[str]) -> Iterator[tuple[str, Any]]:
    """Find the first undamaged checkpoint in `checkpoints`, as `--resume_from_checkpoint auto` does."""
    from longspan.runs.manifest import find_damage

    problems: list[str] = []
    for folder in map(Path, checkpoints):
        if not (damage := find_damage(folder)):
            has_state = any((folder / TRAINING).glob("*.safetensors"))
            yield "found", ("whole", str(folder), problems) if has_state else ("weights only", None, problems)
            return
        problems.append(f"{folder.name}: {damage}.")
    yield "found", ("damaged", None, problems)
