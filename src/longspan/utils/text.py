"""Small pieces of wording that messages share."""

import difflib
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

_CLOSE = 0.75  # how similar a typo must be to a name (difflib's ratio) for that name to be suggested
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that a user's data cannot drive the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def sized(size: float) -> str:
    """Format a number of bytes in KiB, MiB or GiB, such as "1.5 GiB"."""
    unit, scale = next((x for x in (("GiB", 2**30), ("MiB", 2**20)) if size >= x[1]), ("KiB", 2**10))
    return f"{size / scale:,.1f} {unit}"


def some(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def nearest(name: str, names: Iterable[str]) -> str:
    return difflib.get_close_matches(name, list(names), n=1, cutoff=0)[0]


def did_you_mean(name: str, names: Collection[str], form: str = "{!r}") -> str:
    """Return " Did you mean ...?" for a message, or "" if there is nothing to suggest.

    It suggests the closest of `names` if that is similar to `name`, or else the only one that ends in "_" + `name`.
    """
    close = [other for other in names if other.endswith(f"_{name}")]
    if names and difflib.SequenceMatcher(None, name, found := nearest(name, names)).ratio() >= _CLOSE:
        close = [found]
    return f" Did you mean {form.format(close[0])}?" if len(close) == 1 else ""


def show_cursor() -> None:
    """Show the terminal's cursor again. A progress bar hides it, and a killed process cannot restore it."""
    with suppress(OSError, ValueError):
        print("\x1b[?25h" if sys.stdout and sys.stdout.isatty() else "", end="", flush=True)


def percent(share: float) -> str:
    return f"{share:.1%}" if share < 0.1 else f"{share:.0%}"
