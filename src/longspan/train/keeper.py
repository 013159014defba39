"""Who saves a checkpoint: the leader as planned, and after a failure any rank that still can."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from longspan.parallel.world import World
from longspan.train.checkpoint import Saver
from longspan.train.events import Listener


class Keeper:
    """Every rank holds all weights and optimizer state, so saving needs no other rank."""

    def __init__(self, saver: Saver, world: World, listeners: Sequence[Listener], step: int) -> None:
        self._saver, self._world, self._listeners = saver, world, listeners
        self.step = self._saved_step = step  # steps finished
        # Held while the weights and `step` change or are written. A watchdog rescues from its own thread.
        self.lock = threading.Lock()
        world.activity.rescue = self.rescue

    def save(self, eval_loss: float | None) -> Path:
        """All ranks call it, and go on when the checkpoint is whole."""
        with self.lock:
            self._saved_step = self.step
            if self._world.leads:
                self._write(eval_loss, rotate=True)
        self._world.everyone.gather(None)
        return self._saver.path(self.step)

    def rescue(self) -> None:
        """The finished steps are good, whatever ended the next one. Nothing older is deleted for this checkpoint."""
        with self.lock, suppress(Exception):
            if self.step > self._saved_step and self._saver.optimizer.is_whole:
                self._saved_step = self.step
                with self._world.volunteering(f"rescue/{self.step}") as chosen:
                    if chosen:
                        self._write(None, rotate=False)

    def _write(self, eval_loss: float | None, rotate: bool) -> None:
        with self._world.saving():
            checkpoint = self._saver.save(self.step, eval_loss)
            if rotate:
                self._saver.rotate(checkpoint)
        for listener in self._listeners:
            listener.saved(checkpoint)
