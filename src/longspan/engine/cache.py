"""One layer's keys and values during generation, in pages of a fixed size. Nothing is ever copied to grow it."""

from collections.abc import Hashable, Iterator

from torch import Tensor

from longspan.attention.blockwise import Page
from longspan.engine.store import Store


class Cache:
    """The last page is on the device. Those before it are in the store, in whichever tier had room."""

    def __init__(self, store: Store, name: Hashable, size: int, like: Tensor) -> None:
        """`like` is some keys."""
        self._store, self._name, self._size = store, name, size
        self._last = like.new_empty(2, size, *like.shape[1:])
        self._first = self._start = 0  # where the oldest page that is kept begins, and the last
        self.length = 0

    def append(self, k: Tensor, v: Tensor) -> None:
        while len(k):
            if self.length == self._start + self._size:
                self._store.put((self._name, self._start), self._last)
                self._start, self._last = self.length, self._last.new_empty(self._last.shape)
            at = self.length - self._start
            count = min(len(k), self._size - at)
            self._last[0, at : at + count], self._last[1, at : at + count] = k[:count], v[:count]
            self.length, k, v = self.length + count, k[count:], v[count:]

    def pages(self, first: int = 0) -> Iterator[Page]:
        """All keys from the `first` on."""
        starts = range(first - first % self._size, self.length if first < self.length else 0, self._size)
        for start in self._store.ahead(starts, lambda start: [(self._name, start)]):
            page = self._last if start == self._start else self._store.peek((self._name, start))
            yield Page(max(first, start), *page[:, max(first - start, 0) : self.length - start])

    def truncate(self, length: int) -> None:
        while self._start > length:
            self._start -= self._size
            if self._start > length:
                self._store.drop((self._name, self._start))
            else:
                self._last = self._store.take((self._name, self._start))
        self.length = length

    def forget(self, before: int) -> None:
        """Free the pages that hold only earlier keys."""
        while self._first + self._size <= min(before, self._start):
            self._store.drop((self._name, self._first))
            self._first += self._size
