"""Handling for a stdout or stderr that is closed, on a full disk, or on a terminal that has gone."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO, cast


class _Lossy:
    """A stream that drops what it cannot write, and tries again with the next text."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()


@contextmanager
def lossy_output() -> Iterator[None]:
    """Ignore errors in writing to stdout and stderr. A training run must not die because it cannot print."""
    with Path(os.devnull).open("w") as nowhere:  # for a stream that was closed at start-up, and is None
        out, err = (cast(TextIO, _Lossy(stream or nowhere)) for stream in (sys.stdout, sys.stderr))
        with redirect_stdout(out), redirect_stderr(err):
            yield


def fill_closed_descriptors() -> None:
    """Open /dev/null on any of stdin, stdout and stderr that is closed. Call this at the start of a command.

    Otherwise the next file or socket to be opened could become descriptor 1, and libraries would print into it.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def drop_unwritten_output() -> None:
    """Flush stdout and stderr, and discard what cannot be written. Call this at the end of a command.

    Otherwise Python would try to write it again on exit, fail, and change the exit status to 120.
    """
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
