"""A thread in every rank that notices when the job cannot go on, and ends the rank even if its main thread is stuck.

A stall is told from progress, not from how long a collective takes: ranks may rightly wait an hour for one with a
longer row, or for one that is tokenising or saving.
"""

import os
import sys
import threading
import time
import traceback
from contextlib import nullcontext, suppress

import torch

from longspan.errors import Failed, Refused, explain, first_line
from longspan.parallel.activity import Activity, LostContact
from longspan.parallel.board import INTERRUPTED, SAVING_GRACE, STOP, Board, Failure
from longspan.parallel.machines import Seat

_TICK = 0.5  # seconds between looks
_COURTESY = 4  # seconds to wait for someone who knows more, or for the main thread to leave by itself


class _Stillness:
    """For how long a value has not changed. It counts looks, so a job that is suspended as a whole is not at fault."""

    def __init__(self) -> None:
        self._value: object = None
        self._looks = 0

    def seconds(self, value: object) -> float:
        self._value, self._looks = value, (self._looks + 1 if value == self._value else 0)
        return self._looks * _TICK


class Watchdog:
    def __init__(self, seat: Seat, activity: Activity, board: Board, quiet: bool) -> None:
        """`board` is for this object alone. With `quiet` the launcher shows a failure."""
        self._seat, self._activity, self._board, self._quiet = seat, activity, board, quiet
        self._main = threading.get_ident()
        self._launcher = os.getppid() if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" else None
        self._own, self._neighbours, self._everyones = _Stillness(), _Stillness(), _Stillness()
        self._beats = 0
        self._reported = False
        self._dismissed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="longspan-watchdog", daemon=True)
        self._thread.start()

    def dismiss(self) -> None:
        self._dismissed.set()
        self._thread.join()

    def verdict(self, error: BaseException) -> tuple[Failure, bool]:
        """For an error of the main thread: the job's first failure, and whether this rank is the one to show it."""
        self.dismiss()
        deadline = time.monotonic() + _COURTESY * isinstance(error, LostContact)
        while not (known := self._activity.failure or self._board.failure()) and time.monotonic() < deadline:
            time.sleep(0.1)
        failure = known or self._report(_describe(error, self._seat))
        return failure, self._shows(failure)

    def _watch(self) -> None:
        while not self._dismissed.wait(_TICK):
            failure = self._board.failure()
            if not failure and (fault := self._find_fault()):
                failure = self._report(Failure(1, fault))
            if failure:
                self._activity.failure = failure
                if not self._dismissed.wait(_COURTESY):
                    self._exit(failure)

    def _find_fault(self) -> str | None:
        activity, board, (rank, ranks, *_) = self._activity, self._board, self._seat
        activity.asked_to_stop = bool(board.count(STOP))
        pulse, neighbour = board.count(f"pulse/{rank}", 1), (rank + 1) % ranks
        advanced, self._beats = activity.is_unhurried or activity.beats != self._beats, activity.beats
        try:
            excused = advanced or activity.is_waiting
        except RuntimeError as error:  # asking a GPU that has failed
            return f"Rank {rank} failed: {first_line(error)}."
        limit = activity.timeout
        remedy = "If it is only slow, raise --ddp_timeout."
        if self._launcher not in (None, os.getppid()):
            return f"The launcher of rank {rank} was killed."
        if self._own.seconds(pulse if excused else 0) > limit:
            return f"Rank {rank} has stalled for {limit} seconds. {remedy} It is here:\n{self._stack()}"
        if self._neighbours.seconds(board.count(f"pulse/{neighbour}")) > limit:
            return f"Rank {neighbour} has not answered for {limit} seconds: it is frozen, dead or cut off. {remedy}"
        if self._everyones.seconds(board.count("progress", advanced)) > limit + _COURTESY:
            return (
                f"All ranks have waited for each other for {limit} seconds. Check the links between them "
                f"(NCCL_DEBUG=INFO shows more). Rank {rank} is here:\n{self._stack()}"
            )
        return None

    def _stack(self) -> str:
        return "".join(traceback.format_stack(sys._current_frames().get(self._main), limit=12)).rstrip()

    def _report(self, failure: Failure) -> Failure:
        failure = failure._replace(machine=self._seat.first_local)
        self._reported = self._board.report(failure)
        return self._board.failure() or failure

    def _shows(self, failure: Failure) -> bool:
        """Once on each machine."""
        from_elsewhere = failure.machine != self._seat.first_local and self._seat.local_rank == 0
        return not self._quiet and (self._reported or from_elsewhere)

    def _exit(self, failure: Failure) -> None:
        threading.Timer(SAVING_GRACE, os._exit, [failure.status]).start()
        with suppress(Exception):
            if self._shows(failure):
                explain(failure.error())
        with suppress(Exception):
            gpu = self._activity.gpu  # its usual stream is stuck behind the collective
            with torch.cuda.stream(torch.cuda.Stream(gpu)) if gpu else nullcontext():
                if failure.status != INTERRUPTED.status:
                    self._activity.rescue()
            sys.stdout.flush()
        os._exit(failure.status)


def _describe(error: BaseException, seat: Seat) -> Failure:
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED
    if isinstance(error, Refused):  # on one machine every rank finds the same
        return Failure(2, f"Rank {seat.rank}: {error}" if seat.first_local else str(error))
    if isinstance(error, Failed):
        return Failure(1, f"Rank {seat.rank}: {error}")
    if isinstance(error, LostContact):
        return Failure(1, f"Rank {seat.rank} lost contact with another, which may have been killed: {error}")
    return Failure(1, f"Rank {seat.rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")
