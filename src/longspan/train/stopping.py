"""Ctrl-C and SIGTERM end a run at a step boundary, where it can be saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def stop_requests(announce: Callable[[str], None]) -> Iterator[Callable[[], bool]]:
    """Gives a function that tells whether a signal has come. A second signal has its usual effect."""
    requested = False
    may_handle = threading.current_thread() is threading.main_thread()
    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if may_handle}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def request(*_: object) -> None:
        nonlocal requested
        requested = True
        restore()
        # From a thread: the interrupted code may be in the middle of printing.
        message = "Stopping after this step, with a checkpoint. Press Ctrl-C again to stop now, without one."
        threading.Thread(target=announce, args=(message,)).start()

    for number in usual:
        signal.signal(number, request)
    try:
        yield lambda: requested
    finally:
        restore()
