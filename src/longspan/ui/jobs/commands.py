"""Starts and tracks the processes that end with the server, which is all of them except training runs."""

import codecs
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from longspan.ui.jobs.progress import read_json_lines
from longspan.utils.errors import Refused

JobState = Literal["running", "cancelling", "cancelled", "done", "failed"]

KILLED = "The process was killed: by the system for lack of memory, by a user, or by a restart of the machine."


class Output(NamedTuple):
    stdout: str
    stderr: str
    status: int | None  # None while it runs

    @property
    def error(self) -> str:
        said = last_error(self.stderr)
        if self.status and self.status < 0:
            return f"{KILLED}\n\n{said}".strip()
        return said or f"The command ended without giving a reason.\nstatus {self.status}"

    @property
    def notes(self) -> list[str]:
        return re.findall("^note: (.+)", f"{self.stderr}\n{self.stdout}", re.MULTILINE)


class Job:
    """A child process of the server, with its output in temporary files. It keeps running if the page is closed."""

    def __init__(self, module: str, words: Sequence[str], **arguments: Any) -> None:
        self._folder, self._is_cancelled = Path(tempfile.mkdtemp(prefix="longspan-job-")), False
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        with (self._folder / "stdout").open("wb") as stdout, (self._folder / "stderr").open("wb") as stderr:
            self.process = spawn(module, words, stdout=stdout, stderr=stderr, **arguments)

    def is_alive(self) -> bool:
        return self.process.poll() is None

    def state(self) -> JobState:
        if self.is_alive():
            return "cancelling" if self._is_cancelled else "running"
        if self.process.returncode == 0:  # even if a cancel came too late to stop it
            return "done"
        return "cancelled" if self._is_cancelled else "failed"

    def output(self) -> Output:
        status = self.process.poll()  # poll before reading, so that a finished job's output is complete
        return Output(read_so_far(self._folder / "stdout"), read_so_far(self._folder / "stderr"), status)

    def results(self) -> dict[str, Any]:
        """What a job of `Commands.call` has yielded so far."""
        return dict(read_json_lines(self._folder / "stdout"))

    def cancel(self) -> None:
        if self.is_alive():
            self._is_cancelled = True
            self.process.terminate()


class Commands:
    def __init__(self) -> None:
        self._jobs: list[Job] = []
        self._lock = threading.Lock()

    def start(self, words: Sequence[str], module: str = "longspan", **arguments: Any) -> Job:
        with self._lock:
            job = Job(module, words, **arguments)
            self._jobs = [*filter(Job.is_alive, self._jobs), job]
        return job

    def call(self, function: Callable[..., Iterator[tuple[str, Any]]], *values: Any) -> Job:
        """Run `function`, a generator of (name, result), in a new process, so that the server need not import torch."""
        return self.start([function.__module__, function.__name__, json.dumps(values)], "longspan.ui.jobs.worker")

    def close(self) -> None:
        for job in self._jobs:
            job.cancel()


def spawn(module: str, words: Sequence[str], **arguments: Any) -> subprocess.Popen[bytes]:
    """Start `python -m module words` without a shell, with plain unbuffered UTF-8 output. All jobs start here."""
    inherited = {name: value for name, value in os.environ.items() if name not in ("FORCE_COLOR", "TTY_COMPATIBLE")}
    environment = inherited | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
    command = [sys.executable, "-P", "-m", module, *words]
    try:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment, **arguments)
    except (OSError, ValueError) as error:
        raise Refused(f"Cannot start the command. Check the text in the form.\n{error}") from error


def read_so_far(path: Path, start: int = 0) -> str:
    """Read a file that is still being written, from byte `start` up to its last complete character."""
    return codecs.getincrementaldecoder("utf-8")("replace").decode(path.read_bytes()[start:])


def last_lines(printed: str, count: int) -> str:
    """The last `count` lines as a terminal would show them, so a redrawn progress bar appears only once."""
    lines = printed.rstrip().split("\n")[-count:]
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)


def last_error(printed: str) -> str:
    """The last "longspan: ..." error in a command's output, or else the output's last 5 lines."""
    _, found, message = f"\n{printed}".rpartition("\nlongspan: ")
    return f"longspan: {message.strip()}" if found else last_lines(printed, 5)
