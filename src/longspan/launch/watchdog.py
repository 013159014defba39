"""A thread in every rank that notices when the job cannot go on, and ends the rank even if its main thread is stuck.

A stall is detected by lack of progress, not by how long a collective takes. A rank may rightly wait an hour for another
rank that has a longer row, or is tokenising or saving.
"""

import os
import sys
import threading
import time
import traceback

import psutil

from longspan.launch.heartbeat import Heartbeat, LostContact
from longspan.launch.machines import RankInfo
from longspan.launch.status_store import INTERRUPTED, SAVING_GRACE, STOP, Failure, StatusStore
from longspan.utils.errors import Failed, Refused, explain
from longspan.utils.text import show_cursor

TICK = 0.5  # seconds between checks
_COURTESY = 4  # seconds to wait for another process to report the real cause, or for the main thread to exit


class _Stillness:
    """Measures how long a value has stayed the same.

    It counts checks, not clock time, so a job that is suspended as a whole (Ctrl-Z) does not look stalled.
    """

    def __init__(self) -> None:
        self._value: object = None
        self._looks = 0

    def seconds(self, value: object) -> float:
        self._value, self._looks = value, (self._looks + 1 if value == self._value else 0)
        return self._looks * TICK


class Watchdog:
    def __init__(self, rank_info: RankInfo, heartbeat: Heartbeat, status_store: StatusStore, quiet: bool) -> None:
        """`status_store` must not be shared with other code. With `quiet`, the launcher prints failures instead."""
        self._rank_info, self._heartbeat, self._status_store, self._quiet = rank_info, heartbeat, status_store, quiet
        self._main = threading.get_ident()
        self._launcher = os.getppid() if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" else None
        self._own, self._neighbours, self._everyones = _Stillness(), _Stillness(), _Stillness()
        self._beats = 0
        self._sibling: psutil.Process | None = None
        self._sibling_gone = _Stillness()
        status_store.count(f"pid/{rank_info.rank}", os.getpid())
        self._reported = False
        self._dismissed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="longspan-watchdog", daemon=True)
        self._thread.start()

    def dismiss(self) -> None:
        self._dismissed.set()
        self._thread.join()

    def conclude(self, error: BaseException) -> Failure:
        """Handle an error of the main thread: find the job's first failure, print it, save the work, and return it."""
        self.dismiss()
        deadline = time.monotonic() + (_COURTESY if isinstance(error, LostContact) else 0)
        while not (known := self._heartbeat.failure or self._status_store.failure()) and time.monotonic() < deadline:
            if death := self._find_death():
                self._report(Failure(1, death))
            time.sleep(TICK)
        failure = known or self._report(_describe(error, self._rank_info))
        self._wind_up(failure)
        return failure

    def _watch(self) -> None:
        while not self._dismissed.wait(TICK):
            self._heartbeat.asked_to_stop = bool(self._status_store.count(STOP))
            failure = self._status_store.failure()
            if not failure and (fault := self._find_death() or self._find_stall()):
                failure = self._report(Failure(1, fault))
            if failure:
                self._heartbeat.failure = failure
                if not self._dismissed.wait(_COURTESY):
                    self._wind_up(failure)
                    show_cursor()
                    os._exit(failure.status)

    def _find_death(self) -> str | None:
        """A message if the launcher or the next rank on this machine has died. NCCL notices neither."""
        if self._launcher is None:
            return None
        if self._launcher != os.getppid():
            return f"The launcher of rank {self._rank_info.rank} was killed."
        rank = self._rank_info.first_local + (self._rank_info.local_rank + 1) % self._rank_info.local_ranks
        is_gone = self._is_gone(rank)
        # Wait a few checks first. longspan's launcher gives a better report, because it knows how the rank died.
        if self._sibling_gone.seconds(is_gone) > TICK and is_gone:
            return f"Rank {rank} has died without an error of its own: it was killed, or it crashed."
        return None

    def _is_gone(self, sibling: int) -> bool:
        try:
            if self._sibling is None and (pid := self._status_store.count(f"pid/{sibling}")):
                self._sibling = psutil.Process(pid)
            return self._sibling is not None and self._sibling.status() == psutil.STATUS_ZOMBIE
        except psutil.Error as error:  # the process may also have died before the first check
            return isinstance(error, psutil.NoSuchProcess)

    def _find_stall(self) -> str | None:
        """A message if this rank has stalled, the next rank is silent, or all ranks are waiting for each other.

        This must make no CUDA call, which could hang behind the main thread's call while it holds the GIL.
        """
        heartbeat, status_store, (rank, ranks, *_) = self._heartbeat, self._status_store, self._rank_info
        pulse, neighbour = status_store.count(f"pulse/{rank}", 1), (rank + 1) % ranks
        new, self._beats = (beats := heartbeat.beats) - self._beats, beats
        status_store.count(f"beats/{rank}", new)
        advanced = new > 0 or (heartbeat.is_unhurried and not heartbeat.is_waiting)
        limit, remedy = heartbeat.timeout, "If it is only slow, raise --ddp_timeout."
        # With NCCL, a rank that waits for its mates can block outside any collective, and so looks stalled too. Only
        # the rank with the fewest beats reports itself.
        is_still = self._own.seconds(pulse if advanced or heartbeat.is_waiting else 0) > limit
        all_still = self._everyones.seconds(status_store.count("progress", advanced))
        is_still &= not heartbeat.is_coupled or all_still > limit
        if is_still and all(status_store.count(f"beats/{mate}") >= beats for mate in heartbeat.mates):
            return f"Rank {rank} has stalled for {limit} seconds. {remedy} It is here:\n{self._stack()}"
        if self._neighbours.seconds(status_store.count(f"pulse/{neighbour}")) > limit:
            return f"Rank {neighbour} has not answered for {limit} seconds: it is frozen, dead or cut off. {remedy}"
        if all_still > limit + _COURTESY:
            return (
                f"All ranks have waited for each other for {limit} seconds. Check the links between them "
                f"(NCCL_DEBUG=INFO shows more). Rank {rank} is here:\n{self._stack()}"
            )
        return None

    def _stack(self) -> str:
        return "".join(traceback.format_stack(sys._current_frames().get(self._main), limit=12)).rstrip()

    def _report(self, failure: Failure) -> Failure:
        failure = failure._replace(machine=self._rank_info.first_local)
        self._reported = self._status_store.report(failure)
        return self._status_store.failure() or failure

    def _wind_up(self, failure: Failure) -> None:
        """Print the failure, once on each machine, and then save. Exit if that takes over `SAVING_GRACE` seconds."""
        limit = threading.Timer(SAVING_GRACE, os._exit, [failure.status])
        limit.daemon = True
        limit.start()
        from_elsewhere = failure.machine != self._rank_info.first_local and self._rank_info.local_rank == 0
        if not self._quiet and (self._reported or from_elsewhere):
            explain(failure.error())
        if failure.status != INTERRUPTED.status:
            self._heartbeat.rescue()
        limit.cancel()


def _describe(error: BaseException, rank_info: RankInfo) -> Failure:
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED
    if isinstance(error, Refused):  # on a single machine all ranks refuse alike, so no rank is named
        return Failure(2, f"Rank {rank_info.rank}: {error}" if rank_info.first_local else str(error))
    if isinstance(error, Failed):
        return Failure(1, f"Rank {rank_info.rank}: {error}")
    if isinstance(error, LostContact):
        return Failure(1, f"Rank {rank_info.rank} cannot work with the others: {error}")
    return Failure(1, f"Rank {rank_info.rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")
