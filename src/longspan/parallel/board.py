"""What a job's ranks and launchers tell each other outside collectives, through the rendezvous store.

A collective is no use for bad news: it needs every rank to be well, and to be at the same place.
"""

import json
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from longspan.errors import Failed, Refused

# Counts on the board.
STOP = "stop"  # someone asks the job to save and stop
STARTED = "started"  # ranks that have work to lose
SAVING = "saving"  # ranks that are writing a checkpoint

GRACE = 10  # seconds that ranks have to end after a failure
SAVING_GRACE = 300  # the same, while one of them writes a checkpoint


class Failure(NamedTuple):
    """Why a job ends early."""

    status: int  # as the command exits: 1 failed, 2 refused, 130 interrupted
    message: str = ""
    machine: int = -1  # the lowest rank of the machine that reported it

    def error(self) -> BaseException:
        return {1: Failed, 2: Refused, 130: KeyboardInterrupt}[self.status](self.message)


INTERRUPTED = Failure(130)
_CUT_OFF = Failure(1, "Lost contact with the launcher on machine 0. See its output, and check the network.")


class Board:
    """For one thread. No call waits for another process. Once the store is out of reach, that is the failure."""

    def __init__(self, store: "dist.Store", job: int = 1) -> None:
        """`job` numbers the jobs that the same ranks run one after another."""
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self.store = dist.PrefixStore(f"longspan/{attempt}/{job}", store)
        self._cut_off = False

    def count(self, name: str, add: int = 0) -> int:
        return self._ask(self.store.add, name, add) or 0

    def forget(self, name: str) -> None:
        self._ask(self.store.delete_key, name)

    def is_first(self, name: str, value: str) -> bool:
        """Offer a value. Whether it is the one that the name got first."""
        return self._ask(self.store.compare_set, name, "", value) == value.encode()

    def report(self, failure: Failure) -> bool:
        """Whether it is the job's first. Later ones only follow from that, and are dropped."""
        return self.is_first("failure", json.dumps([*failure, os.getpid()]))

    def failure(self) -> Failure | None:
        if self._ask(self.store.check, ["failure"]) and (found := self._ask(self.store.get, "failure")):
            return Failure(*json.loads(found)[:-1])
        return _CUT_OFF if self._cut_off else None

    def _ask(self, operation: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return None if self._cut_off else operation(*arguments)
        except RuntimeError:
            self._cut_off = True
            return None
