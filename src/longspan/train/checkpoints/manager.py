"""Decides which ranks save a checkpoint: normally the main process, and after a failure any rank that still can."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from longspan.launch.world import World
from longspan.runs.events import Listener
from longspan.runs.manifest import find_damage
from longspan.runs.names import checkpoints_in, step_of
from longspan.train.checkpoints.checkpoint import Saver
from longspan.utils.errors import Failed

_clock = time.monotonic


class CheckpointManager:
    """Saves checkpoints, on schedule and after a failure.

    If every rank holds all the weights and optimizer state, one rank can save alone. A sharded model needs all ranks.
    """

    def __init__(self, saver: Saver, world: World, listeners: Sequence[Listener], step: int) -> None:
        self._saver, self._world, self._listeners = saver, world, listeners
        self._is_divided = saver.options.is_divided
        self.step = self._saved_step = step  # steps finished
        self._saved_at = _clock()
        # Held while the weights and `step` are changed or saved, because the watchdog's thread may save at any time.
        self.lock = threading.Lock()
        if not self._is_divided:
            world.heartbeat.rescue = lambda: world.take_turns_at(self._rescue)

    @property
    def folder(self) -> Path:
        return self._saver.run

    @property
    def is_overdue(self) -> bool:
        """Whether `save_minutes` have passed since the last checkpoint, by this rank's clock."""
        return 0 < 60 * self._saver.options.save_minutes <= _clock() - self._saved_at

    def save(self, eval_loss: float | None, rotate: bool = True, timed: bool = False) -> Path:
        """Save a checkpoint of the current step. Every rank must call this, and waits until the save is complete."""
        if self._world.leads or self._is_divided:
            with self.lock:
                self._saved_step = self.step  # set first, so that `_rescue` does not repeat a failed save
                self._write(eval_loss, rotate and self._world.leads, timed)
        self._world.everyone.gather(None)
        self._saved_step, self._saved_at = self.step, _clock()
        return self._saver.path(self.step)

    def save_before_failing(self) -> None:
        """Save a sharded model's unsaved steps before an error is raised.

        A sharded save needs every rank. Call this only when all ranks hit the same error.
        """
        if self._is_divided and self.step > self._saved_step:
            self.save(None, rotate=False)

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """If the `with` block raises `Failed` on any rank of a sharded run, save, then raise it on every rank.

        Use it around reading or writing files. The block must not contain a collective.
        """
        if not self._is_divided:
            yield
            return
        failure = None
        try:
            yield
        except Failed as error:
            failure = str(error)
        if failure := next(filter(None, self._world.everyone.gather(failure)), None):
            self.save_before_failing()
            raise Failed(failure)

    def _rescue(self) -> None:
        """After a failure, save the steps that had finished, unless another rank already has.

        Those steps are sound, whatever went wrong in the next one. No older checkpoint is deleted to make room.
        """
        with self.lock:
            if self.step > self._saved_step and self._saver.optimizer.is_whole:
                by_others = (path for path in checkpoints_in(self._saver.run) if step_of(path) >= self.step)
                if all(map(find_damage, by_others)):
                    self._write(None, rotate=False)

    def _write(self, eval_loss: float | None, rotate: bool, timed: bool = False) -> None:
        with self._world.saving():
            checkpoint = self._saver.save(self.step, eval_loss, timed)
            if rotate:
                self._saver.rotate(checkpoint)
        if self._world.leads or not self._is_divided:
            for listener in self._listeners:
                listener.saved(checkpoint)
