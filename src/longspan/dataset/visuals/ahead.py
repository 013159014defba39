"""Decodes the next few images in worker threads, while the model computes on the current one."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class ReadAhead(Generic[Key, Value]):
    """Holds at most `depth` values, however many are expected. One that was not expected is read when it is needed."""

    def __init__(self, read: Callable[[Key], Value], workers: Callable[[], Executor], depth: int) -> None:
        self._read, self._workers, self._depth, self._lock = read, workers, depth, threading.Lock()
        self._order: Sequence[Key] = ()
        self._next = 0  # the position in `_order` after the last key that was asked for
        self._started: dict[Key, Future[Value]] = {}

    def expect(self, order: Sequence[Key]) -> None:
        with self._lock:
            self._order, self._next = order, 0
            self._start()

    def get(self, key: Key) -> Value:
        with self._lock:
            future, order = self._started.pop(key, None), self._order
            # A trained tower asks for a call's images a second time, in the backward pass.
            places = (at for part in (range(self._next, len(order)), range(self._next)[::-1]) for at in part)
            self._next = next((at + 1 for at in places if order[at] == key), self._next)
            self._start()
        return future.result() if future else self._read(key)

    def _start(self) -> None:
        wanted = dict.fromkeys(self._order[self._next : self._next + self._depth])
        for key in self._started.keys() - wanted.keys():
            self._started.pop(key).cancel()
        self._started |= {key: self._workers().submit(self._read, key) for key in wanted if key not in self._started}
