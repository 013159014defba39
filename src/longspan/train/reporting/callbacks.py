"""The `callbacks=` argument: calls `transformers.TrainerCallback` objects at the points where `Trainer` would."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from transformers import TrainerCallback, TrainerControl, TrainerState

from longspan.launch.world import World
from longspan.runs.events import Record
from longspan.train.cadence import Cadence
from longspan.utils.errors import Refused
from longspan.utils.notices import notify

_EVENTS = (
    *("on_init_end", "on_train_begin", "on_epoch_begin", "on_step_begin", "on_step_end"),
    *("on_log", "on_evaluate", "on_save", "on_epoch_end", "on_train_end"),
)


class Requests(NamedTuple):
    """What callbacks have asked for, on any rank."""

    log: bool = False
    validation: bool = False
    save: bool = False
    stop: bool = False


def checked_callbacks(given: Any) -> list[TrainerCallback]:
    """Return `given` as a list of `TrainerCallback` objects. A class is instantiated, as `Trainer` does."""
    listed = given if isinstance(given, list | tuple) else [given]
    callbacks = [each() if isinstance(each, type) else each for each in listed]
    for callback in callbacks:
        if not isinstance(callback, TrainerCallback):
            raise Refused(f"callbacks= has a {type(callback).__name__}. Give transformers.TrainerCallback objects.")
    return callbacks


class Callbacks:
    """Calls the user's callbacks. Every rank must use it at the same points, even a rank that has no callbacks.

    A callback gets the run's options as its `args`, and `objects` as keyword arguments.
    """

    def __init__(self, callbacks: Sequence[TrainerCallback], cadence: Cadence, world: World, **objects: Any) -> None:
        self._callbacks, self._cadence, self._world, self._objects = callbacks, cadence, world, objects
        self._is_used = any(world.everyone.gather(bool(callbacks)))
        self._control = TrainerControl()
        self._state = TrainerState(
            max_steps=cadence.total,
            num_train_epochs=-(-cadence.total // cadence.per_epoch),
            logging_steps=cadence.options.logging_steps,
            save_steps=cadence.save_interval,
            eval_steps=cadence.options.eval_steps,
            is_world_process_zero=world.leads,
            is_local_process_zero=world.rank_info.local_rank == 0,
        )
        for callback in callbacks:
            if never := [name for name in _overridden(callback) if name not in _EVENTS]:
                notify(f"{type(callback).__name__}: longspan never calls {', '.join(never)}.")

    def move_to(self, step: int, epoch: float) -> None:
        self._state.global_step, self._state.epoch = step, epoch

    def call(self, event: str, **keywords: Any) -> None:
        if not self._callbacks:
            return
        with self._world.heartbeat.unhurried():  # a callback may take minutes, to generate samples for instance
            for callback in self._callbacks:
                method, options = getattr(callback, event), self._cadence.options
                self._control = (
                    method(options, self._state, self._control, **self._objects, **keywords) or self._control
                )

    def logged(self, record: Record) -> None:
        if self._callbacks:
            logs = {name: value for name, value in record.items() if name != "global_step"}
            self._state.log_history.append(logs | {"step": record["global_step"]})
            self.call("on_log", logs=logs)

    def validated(self, record: Record) -> None:
        """Call `on_evaluate`, and only then update `best_metric`, in the same order as `Trainer`."""
        self.call("on_evaluate", metrics=dict(record))
        self.note_best()

    def note_best(self) -> None:
        if (step := self._cadence.metric.best_step(self._cadence.scores)) is not None:
            self._state.best_global_step, self._state.best_metric = step, self._cadence.scores[step]

    def take_requests(self) -> Requests:
        """Return what callbacks on any rank have asked for, and clear the requests.

        A request to stop is not cleared.
        """
        if not self._is_used:
            return Requests()
        control = self._control
        if control.should_epoch_stop:
            notify("A callback set should_epoch_stop, which is ignored. To end the run, set should_training_stop.")
        own = control.should_log, control.should_evaluate, control.should_save, control.should_training_stop
        self._control = TrainerControl(should_training_stop=control.should_training_stop)
        return Requests(*map(any, zip(*self._world.everyone.gather(own), strict=True)))


def _overridden(callback: TrainerCallback) -> list[str]:
    events = (name for name in vars(TrainerCallback) if name.startswith("on_"))
    return [name for name in events if getattr(type(callback), name) is not getattr(TrainerCallback, name)]
