"""The one way to tell the user something that is not an error.

Code calls `notify` and does not care who listens. A command prints each notice once, as "note: ...". Outside a command,
as under `longspan.prepare`, a notice is a Python warning.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# A context variable, because the web page checks several forms at once in its threads.
_listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)


def notify(*texts: str) -> None:
    """Tell the user these things. Each text is one or more whole sentences."""
    for text in texts:
        if listener := _listener.get():
            listener(text)
        else:
            warnings.warn(text, stacklevel=2)


@contextmanager
def sent_to(listener: Callable[[str], None]) -> Iterator[Callable[[str], None]]:
    """Send the notices of a `with` block to `listener`, each distinct text once. Yields the function that sends."""
    seen: set[str] = set()

    def once(text: str) -> None:
        if text not in seen:
            seen.add(text)
            listener(text)

    token = _listener.set(once)
    try:
        yield once
    finally:
        _listener.reset(token)


@contextmanager
def collected() -> Iterator[list[str]]:
    """Keep this block's notices in a list. Nobody sees them unless the caller passes them on to `notify`."""
    notices: list[str] = []
    with sent_to(notices.append):
        yield notices


@contextmanager
def held_back() -> Iterator[list[str]]:
    """Collect notices for a report that follows this block. If the block fails there is no report, so pass them on."""
    try:
        with collected() as notices:
            yield notices
    except Exception:
        notify(*notices)
        raise
