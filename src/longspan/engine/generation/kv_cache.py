"""One layer's keys and values during generation."""

from collections.abc import Hashable, Iterator

from torch import Size, Tensor

from longspan.attention.blockwise import Page
from longspan.engine.offload.store import Store


class KVCache:
    """A KV cache whose first tokens are in one tensor on the device, the **front**, which takes one kernel call.

    The front grows by `size` tokens at a time while the device has room. Later tokens go into pages of `size` tokens.
    The last page is on the device, and the pages before it are in the store. A cache that `forgets` old tokens, as for
    a sliding window, has only pages.
    """

    def __init__(self, store: Store, name: Hashable, size: int, like: Tensor, forgets: bool = False) -> None:
        """`like` is a sample of keys, which gives the cache its head shape, dtype and device."""
        self._store, self._name, self._size, self._forgets = store, name, size, forgets
        self._front = like.new_empty(2, 0, *like.shape[1:])
        self._last: Tensor | None = None  # the last page; None until the front is full
        self._first = self._start = 0  # the first token of the oldest page that is kept, and of the last page
        self.length = 0

    def append(self, k: Tensor, v: Tensor) -> None:
        while len(k):
            free = self._free_space()
            count = min(len(k), free.shape[1])
            free[0, :count], free[1, :count] = k[:count], v[:count]
            self.length, k, v = self.length + count, k[count:], v[count:]

    def pages(self, first: int = 0) -> Iterator[Page]:
        """Yield the cached keys and values from token `first` on."""
        front = self._front.shape[1]
        if first < min(front, self.length):
            yield Page(first, *self._front[:, first : self.length])
        first = max(first, front)
        starts = range(first - first % self._size, self.length if first < self.length else 0, self._size)
        for start in self._store.ahead(starts, lambda start: [(self._name, start)]):
            page = self._last if start == self._start else self._store.peek((self._name, start))
            assert page is not None
            yield Page(max(first, start), *page[:, max(first - start, 0) : self.length - start])

    def truncate(self, length: int) -> None:
        front = self._front.shape[1]
        while self._start > max(length, front):
            self._start -= self._size
            if self._start > length:
                self._store.drop((self._name, self._start))
            else:
                self._last = self._store.take((self._name, self._start))
        if length < front:
            self._last = None
        self.length = length

    def forget(self, before: int) -> None:
        """Free the pages whose tokens all come before index `before`."""
        while self._first + self._size <= min(before, self._start):
            self._store.drop((self._name, self._first))
            self._first += self._size

    def _free_space(self) -> Tensor:
        """Return a view of the unused space for the next tokens. Grow the front or start a page if there is none."""
        if self._last is None and (self.length < self._front.shape[1] or self._grow_front()):
            return self._front[:, self.length :]
        if self._last is None or self.length == self._start + self._size:
            if self._last is not None:
                self._store.put((self._name, self._start), self._last)
            self._start, self._last = self.length, self._front.new_empty(2, self._size, *self._front.shape[2:])
        return self._last[:, self.length - self._start :]

    def _grow_front(self) -> bool:
        old = self._front
        shape = Size([2, old.shape[1] + self._size, *old.shape[2:]])
        if self._forgets or not self._store.reserve(shape.numel() * old.itemsize):
            return False
        self._front = old.new_empty(shape)
        self._front[:, : old.shape[1]] = old
        self._store.release(old.nbytes)
        return True
