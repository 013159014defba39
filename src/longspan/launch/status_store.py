"""The status that a job's ranks and launchers share through the rendezvous TCPStore, such as failures.

A collective cannot report a failure: it needs every rank to be healthy and at the same point in the code.
"""

import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from longspan.utils.errors import Failed, Refused

# Names of shared counters.
STOP = "stop"  # above 0 once the job has been asked to save and stop
STARTED = "started"  # how many ranks have begun training, and so have work to lose

GRACE = 10  # seconds that ranks have to end after a failure
SAVING_GRACE = 300  # the longer limit that applies while a rank writes a checkpoint


class Failure(NamedTuple):
    """Why a job ends early."""

    status: int  # the command's exit status: 1 failed, 2 refused, 130 interrupted
    message: str = ""
    machine: int = -1  # the lowest rank of the machine that reported it

    def error(self) -> BaseException:
        return {1: Failed, 2: Refused, 130: KeyboardInterrupt}[self.status](self.message)


INTERRUPTED = Failure(130)
_CUT_OFF = Failure(1, "Lost contact with the launcher on machine 0. See its output, and check the network.")


class StatusStore:
    """Counters and the first failure, shared by all processes of a job.

    If the TCPStore is unreachable, or silent for `timeout` seconds, `failure` reports lost contact with machine 0.
    """

    def __init__(self, store: "dist.Store", timeout: int, job: int = 1) -> None:
        """`job` numbers the jobs that the same ranks run one after another."""
        self.store, self._timeout = dist.PrefixStore(f"longspan/{job}", store), timeout
        self._cut_off = False
        self._saver_pulse, self._saver_heard = 0, time.monotonic()

    def count(self, name: str, add: int = 0) -> int:
        """Add `add` to the counter `name` and return its value, or 0 if the TCPStore is unreachable."""
        return self._ask(self.store.add, name, add) or 0

    def is_first(self, name: str, value: str) -> bool:
        """Set `name` to `value` unless it is already set. Return whether it now holds `value`."""
        return self._ask(self.store.compare_set, name, "", value) == value.encode()

    def report(self, failure: Failure) -> bool:
        """Record `failure`, and return whether it is the job's first.

        Later failures are consequences, and are dropped.
        """
        return self.is_first("failure", json.dumps([*failure, os.getpid()]))

    def failure(self) -> Failure | None:
        if self._ask(self.store.check, ["failure"]) and (found := self._ask(self.store.get, "failure")):
            return Failure(*json.loads(found)[:-1])
        return _CUT_OFF if self._cut_off else None

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Tell the other processes to wait while this rank saves a checkpoint.

        A thread raises a counter every second, so that they can tell if this rank dies and stop waiting.
        """
        done = threading.Event()

        def pulse() -> None:
            while self.count("saving/pulse", 1) and not done.wait(1):
                pass

        self.count("saving", 1)
        threading.Thread(target=pulse, daemon=True).start()
        try:
            yield
        finally:
            done.set()
            self.count("saving", -1)

    def someone_saves(self) -> bool:
        if (pulse := self.count("saving/pulse")) != self._saver_pulse:
            self._saver_pulse, self._saver_heard = pulse, time.monotonic()
        return self.count("saving") > 0 and time.monotonic() - self._saver_heard < GRACE

    def _ask(self, operation: Callable[..., Any], *arguments: Any) -> Any:
        """Call a TCPStore method, or return None if it fails or times out.

        The call runs in another thread, because TCPStore's calls have no time limit and ignore Ctrl-C.
        """
        answers = []

        def ask() -> None:
            with suppress(RuntimeError):
                answers.append(operation(*arguments))

        if self._cut_off:
            return None
        thread = threading.Thread(target=ask, daemon=True)
        thread.start()
        for _ in range(self._timeout):  # second by second, so that time spent suspended does not count
            thread.join(1)
            if not thread.is_alive():
                break
        self._cut_off |= not answers
        return answers[0] if answers else None
