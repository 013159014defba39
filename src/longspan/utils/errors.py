"""The two errors whose message is written for the user: each gives a cause and a remedy."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from longspan.utils.text import printable


class Refused(ValueError):
    """The input or the settings cannot be used. The command exits with status 2."""


class BadFlags(Refused):
    """Every problem found in the flags, one to a line."""

    def __init__(self, problems: list[str]) -> None:
        super().__init__(problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(self.problems)


class Failed(RuntimeError):
    """Work began and could not go on. The command exits with status 1."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in a message of ours."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


@contextmanager
def paths_checked() -> Iterator[None]:
    """Turn an OSError into `Refused`. Use it during set-up, where every path comes from the user."""
    try:
        yield
    except OSError as error:
        raise Refused(
            f"Cannot use a path that was given: {first_line(error)}. Check it and its permissions."
        ) from error


def explain(error: BaseException) -> None:
    """Print a `Refused`, `Failed` or KeyboardInterrupt to stderr as "longspan: ...", unless another process does."""
    if not is_shown_elsewhere(error):
        message = "interrupted." if isinstance(error, KeyboardInterrupt) else printable(str(error))
        with suppress(OSError):  # a broken stderr must not change the exit status
            for line in message.split("\n") if isinstance(error, BadFlags) else [message]:
                print(f"longspan: {line}", file=sys.stderr, flush=True)


def shown_elsewhere(error: BaseException) -> BaseException:
    """Mark `error` so that this process does not print it. Every rank raises it, and another process prints it."""
    vars(error)["is_shown_elsewhere"] = True
    return error


def is_shown_elsewhere(error: BaseException) -> bool:
    return "is_shown_elsewhere" in vars(error)
