"""Commands whose answer the page waits for: data, plan, infer, eval and export. They end with the server."""

import codecs
import os
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from longspan.errors import Refused

_POLL = 0.2  # seconds


class Output(NamedTuple):
    stdout: str
    stderr: str
    status: int | None  # None while it runs

    @property
    def error(self) -> str:
        return last_error(self.stderr) or f"The command ended with status {self.status}, and gave no reason."


class Commands:
    def __init__(self) -> None:
        self._running: set[subprocess.Popen[bytes]] = set()

    def stream(self, words: Sequence[str]) -> Iterator[Output]:
        """All that `longspan WORDS` has printed so far, again and again. Dropping the iterator ends the command."""
        with tempfile.TemporaryDirectory() as scratch:
            out, err = Path(scratch, "stdout"), Path(scratch, "stderr")
            with out.open("wb") as stdout, err.open("wb") as stderr:
                process = spawn("longspan", words, stdout=stdout, stderr=stderr)
            self._running.add(process)
            try:
                while process.returncode is None:
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(_POLL)
                    yield Output(read_so_far(out), read_so_far(err), process.returncode)
            finally:
                process.terminate()
                self._running.discard(process)

    def run(self, words: Sequence[str]) -> Output:
        return deque(self.stream(words), maxlen=1)[0]

    def close(self) -> None:
        for process in list(self._running):
            process.terminate()


def spawn(module: str, words: Sequence[str], **arguments: Any) -> subprocess.Popen[bytes]:
    """Every process of the page starts here: from a list of arguments, with no shell, printing plain UTF-8 at once."""
    inherited = {name: value for name, value in os.environ.items() if name not in ("FORCE_COLOR", "TTY_COMPATIBLE")}
    environment = inherited | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
    command = [sys.executable, "-P", "-m", module, *words]
    try:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment, **arguments)
    except (OSError, ValueError) as error:
        raise Refused(f"Cannot start the command: {error}. Check the text in the form.") from error


def read_so_far(path: Path, start: int = 0) -> str:
    """A file that is being written, up to its last whole character."""
    return codecs.getincrementaldecoder("utf-8")("replace").decode(path.read_bytes()[start:])


def last_lines(printed: str, count: int) -> str:
    """As a terminal would show them: a progress bar that has redrawn itself appears once."""
    lines = printed.rstrip().split("\n")[-count:]
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)


def last_error(printed: str) -> str:
    """The command's own message, or else the end of what it printed."""
    _, found, message = f"\n{printed}".rpartition("\nlongspan: ")
    return f"longspan: {message.strip()}" if found else last_lines(printed, 5)
