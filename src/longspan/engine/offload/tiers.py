"""Where the store keeps what does not stay on the device. A tier holds bytes, and moves them in the background."""

from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Generic, TypeVar

import torch
from torch import Tensor

from longspan.engine.offload.copy_stream import Copier, Wait

Place = TypeVar("Place")

_ALIGNMENT = 512
_SLABS = 2**24, 2**30  # only two sizes, because PyTorch keeps freed slabs for others of their size


class Tier(ABC, Generic[Place]):
    """Reads and writes happen in the order of the calls, so a place can be released as soon as its read has begun.

    A call of the model stores tensors of only a few sizes, so a released place waits for another of its size.
    """

    def __init__(self, room: float) -> None:
        self.room = room  # bytes that are left
        self._released: dict[int, list[Place]] = defaultdict(list)

    def claim(self, size: int) -> Place:
        self.room -= size
        return self._released[size].pop() if self._released[size] else self._new_place(size)

    def release(self, place: Place, size: int) -> None:
        self.room += size
        self._released[size].append(place)

    @abstractmethod
    def _new_place(self, size: int) -> Place: ...

    @abstractmethod
    def write(self, place: Place, data: Tensor) -> Wait: ...

    @abstractmethod
    def read(self, place: Place, data: Tensor) -> Wait: ...

    def close(self) -> None:
        self._released.clear()


class HostTier(Tier[Tensor]):
    """Pinned memory, cut from slabs: PyTorch rounds each pinned buffer up to a power of two, wasting up to half."""

    def __init__(self, room: float, copier: Copier) -> None:
        super().__init__(room)
        self._copier = copier
        self._rests: list[Tensor] = []  # of the slabs

    def write(self, place: Tensor, data: Tensor) -> Wait:
        return self._copier.copy(place, data)

    def read(self, place: Tensor, data: Tensor) -> Wait:
        return self._copier.copy(data, place)

    def close(self) -> None:
        super().close()
        self._rests.clear()

    def _new_place(self, size: int) -> Tensor:
        fitting = next((index for index, rest in enumerate(self._rests) if len(rest) >= size), None)
        if fitting is None:
            small, large = _SLABS
            slab = max(size, small if size <= small // 64 else large)
            self._rests.append(self._copier.host_buffer(1 << (slab - 1).bit_length()))
        rest = self._rests.pop(-1 if fitting is None else fitting)
        self._rests.append(rest[size + -size % _ALIGNMENT :])
        return rest[:size]


def as_bytes(tensor: Tensor) -> Tensor:
    """A view, if `tensor` is contiguous."""
    return tensor.contiguous().view(-1).view(torch.uint8)
