"""Standard output and error that are closed, full, or on a terminal that has gone."""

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
    """For a training run, whose results are files: it is worth more than what it prints."""
    with Path(os.devnull).open("w") as nowhere:  # for a stream that was closed at start-up, and is None
        out, err = (cast(TextIO, _Lossy(stream or nowhere)) for stream in (sys.stdout, sys.stderr))
        with redirect_stdout(out), redirect_stderr(err):
            yield


def fill_closed_descriptors() -> None:
    """At the start of a command. A file or a socket would otherwise become descriptor 1, where libraries print."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def drop_unwritten_output() -> None:
    """At the end of a command. Python would try to write it again as it exits, and change the status to 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
