"""Ctrl-C, SIGTERM and SIGHUP end a run at a step boundary, where it can be saved."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import copy_context

from longspan.utils.notices import notify

STOPPING = "Stopping after this step, with a checkpoint. Press Ctrl-C again to stop now, without one."


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether a stop signal has arrived. A second Ctrl-C or SIGTERM acts as usual."""
    requested = False

    def request(*_: object) -> None:
        nonlocal requested
        requested = True
        handling.close()
        # Print from a new thread, because the signal may have interrupted another print.
        threading.Thread(target=copy_context().run, args=(notify, STOPPING)).start()

    with _hangups() as has_hung_up, ExitStack() as handling:
        handling.enter_context(_handled(request))
        yield lambda: requested or has_hung_up()


@contextmanager
def first_signal() -> Iterator[Callable[[], bool]]:
    """Like `stop_requests`, for a launcher. A second signal raises KeyboardInterrupt, so that it can clean up."""
    signals: list[int] = []

    def note(number: int, _: object) -> None:
        signals.append(number)
        if len(signals) > 1:
            raise KeyboardInterrupt

    with _hangups() as has_hung_up, _handled(note):
        yield lambda: bool(signals) or has_hung_up()


def terminated_as_interrupted() -> AbstractContextManager[None]:
    """Make SIGTERM raise KeyboardInterrupt as Ctrl-C does, so that half-written files are cleaned up."""
    return _handled(signal.default_int_handler)  # type: ignore[arg-type]


@contextmanager
def suspending(pids: Iterable[int]) -> Iterator[None]:
    """Make Ctrl-Z also suspend the processes `pids`, which do not get the terminal's signals."""
    children = list(pids)

    def suspend(*_: object) -> None:
        for number, targets in ((signal.SIGSTOP, [*children, os.getpid()]), (signal.SIGCONT, children)):
            for pid in targets:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

    with handlers_kept():
        if _may_handle() and hasattr(signal, "SIGTSTP"):
            signal.signal(signal.SIGTSTP, suspend)
        yield


@contextmanager
def handlers_kept() -> Iterator[None]:
    """Put back every signal handler that the block changes."""
    if not _may_handle():
        yield
        return
    usual = {number: signal.getsignal(number) for number in signal.valid_signals()}
    try:
        yield
    finally:
        for number, handler in usual.items():
            if signal.getsignal(number) != handler:
                signal.signal(number, handler or signal.SIG_DFL)


@contextmanager
def _hangups() -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether SIGHUP has arrived. Under `nohup` the signal stays ignored.

    A closed terminal sends SIGHUP more than once, so a repeat never counts as the second signal that stops a run.
    """
    hangups: list[int] = []
    with handlers_kept():
        if _may_handle() and hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signal.signal(signal.SIGHUP, lambda number, _: hangups.append(number))
        yield lambda: bool(hangups)


@contextmanager
def _handled(handler: Callable[[int, object], None]) -> Iterator[None]:
    with handlers_kept():
        if _may_handle():
            signal.signal(signal.SIGINT, handler)
            signal.signal(signal.SIGTERM, handler)
        yield


def _may_handle() -> bool:
    return threading.current_thread() is threading.main_thread()
