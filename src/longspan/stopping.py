"""Ctrl-C and SIGTERM end a run at a step boundary, where it can be saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

STOPPING = "Stopping after this step, with a checkpoint. Press Ctrl-C again to stop now, without one."


@contextmanager
def stop_requests(announce: Callable[[str], None]) -> Iterator[Callable[[], bool]]:
    """Gives a function that tells whether a signal has come. A second signal has its usual effect."""
    requested = False

    def request(*_: object) -> None:
        nonlocal requested
        requested = True
        handling.close()
        # From a thread: the interrupted code may be in the middle of printing.
        threading.Thread(target=announce, args=(STOPPING,)).start()

    with ExitStack() as handling:
        handling.enter_context(_handled(request))
        yield lambda: requested


@contextmanager
def counted_signals() -> Iterator[list[int]]:
    """Gives the list of signals that have come. They have no other effect."""
    signals: list[int] = []
    with _handled(lambda number, _: signals.append(number)):
        yield signals


@contextmanager
def handlers_kept() -> Iterator[None]:
    """Put back every signal handler that the block changes."""
    usual = {number: signal.getsignal(number) for number in signal.valid_signals()}
    try:
        yield
    finally:
        for number, handler in usual.items() if _may_handle() else ():
            if signal.getsignal(number) != handler:
                signal.signal(number, handler or signal.SIG_DFL)


@contextmanager
def _handled(handler: Callable[[int, object], None]) -> Iterator[None]:
    with handlers_kept():
        for number in (signal.SIGINT, signal.SIGTERM) if _may_handle() else ():
            signal.signal(number, handler)
        yield


def _may_handle() -> bool:
    return threading.current_thread() is threading.main_thread()
