"""Records what a rank's main thread is doing: working, waiting in a collective, or on a task with no time limit."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from longspan.launch.status_store import Failure
from longspan.utils.devices import is_out_of_memory


class LostContact(RuntimeError):
    """A collective failed, which nearly always means that another rank has failed first."""


class Heartbeat:
    """The state that a rank's main thread shares with its watchdog thread.

    The watchdog writes `failure` and `asked_to_stop`. The main thread writes all the other fields.
    """

    def __init__(self, timeout: int = 0) -> None:
        self.timeout = timeout  # seconds without a beat that count as a stall
        self.gpu: torch.device | None = None
        self.beats = 0
        self.is_unhurried = True
        self.is_waiting = False
        self.mates: Sequence[int] = ()  # the ranks that share this rank's rows, and so count the same beats
        self.is_coupled = False  # whether sharding makes this rank also wait for ranks with other rows
        self.rescue: Callable[[], None] = lambda: None  # saves a checkpoint after a failure, from any thread
        self.failure: Failure | None = None
        self.asked_to_stop = False
        self._is_timed = False  # off until the first `take_waited`, or unread CUDA events would pile up
        self._waited = 0.0
        self._events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    def beat(self) -> None:
        """Record that some work is done. If the job has failed meanwhile, raise its error so that work stops."""
        self.beats += 1
        if self.failure:
            raise self.failure.error()

    @contextmanager
    def unhurried(self, is_unhurried: bool = True) -> Iterator[None]:
        before, self.is_unhurried = self.is_unhurried, is_unhurried
        try:
            yield
        finally:
            self.is_unhurried = before

    @contextmanager
    def collective(self) -> Iterator[None]:
        """Wrap a collective: mark this rank as waiting, time the wait, and raise `LostContact` if it fails.

        NCCL's calls return at once and make the GPU's stream wait, so on a GPU the wait is timed with CUDA events.
        Waits on FSDP2's separate streams overlap with computation, and are not counted.
        """
        self.beat()
        began = self._mark()
        self.is_waiting, start = True, time.perf_counter()
        try:
            yield
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise LostContact(str(error)) from error
        finally:
            self.is_waiting = False
        if began and (ended := self._mark()):
            self._events.append((began, ended))
        elif self.gpu is None:
            self._waited += time.perf_counter() - start

    def take_waited(self) -> float:
        """Seconds spent in collectives since the last call."""
        self._is_timed = True
        waited, events, self._waited, self._events = self._waited, self._events, 0.0, []
        for began, ended in events:
            ended.synchronize()
            waited += began.elapsed_time(ended) / 1000
        return waited

    def _mark(self) -> torch.cuda.Event | None:
        if self.gpu is None or not self._is_timed:
            return None
        stream = torch.cuda.current_stream(self.gpu)
        if stream != torch.cuda.default_stream(self.gpu):
            return None
        return stream.record_event(torch.cuda.Event(enable_timing=True))
