"""Who saves a checkpoint: the leader as planned, and after a failure any rank that still can."""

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
    """Where every rank holds all weights and optimizer state, saving needs no other rank. Otherwise it needs all."""

    def __init__(self, saver: Saver, world: World, listeners: Sequence[Listener], step: int) -> None:
        self._saver, self._world, self._listeners = saver, world, listeners
        self._is_divided = saver.options.is_divided
        self.step = self._saved_step = step  # steps finished
        self._saved_at = _clock()
        # Held while the weights and `step` change or are written. A watchdog rescues from its own thread.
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
        """All ranks call it, and go on when the checkpoint is whole."""
        if self._world.leads or self._is_divided:
            with self.lock:
                self._saved_step = self.step  # a save that fails is not tried again here
                self._write(eval_loss, rotate and self._world.leads, timed)
        self._world.everyone.gather(None)
        self._saved_step, self._saved_at = self.step, _clock()
        return self._saver.path(self.step)

    def save_before_failing(self) -> None:
        """For a fault that all ranks have seen at the same place, which is the only kind that shards can outlive."""
        if self._is_divided and self.step > self._saved_step:
            self.save(None, rotate=False)

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """Around reading or writing files, with no collective. One rank's failure becomes that of all, so they save."""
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
        """The finished steps are good, whatever ended the next one. Nothing older is deleted for this checkpoint."""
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
