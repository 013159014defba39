"""A tier is a place off the device where the store keeps tensors. It holds raw bytes, and copies in the background."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from longspan.engine.offload.copy_stream import Copier, Wait

Piece = TypeVar("Piece", Tensor, range)  # bytes of a buffer, or offsets in a file

_ALIGNMENT = 512
_PIECES = 8  # a tensor does not take released places under 1/8 of its size, because each piece is one more copy
_SLABS = 2**24, 2**30  # the smallest and the largest size of a pinned buffer (slab), in bytes


class Tier(ABC, Generic[Piece]):
    """Hands out places for tensors, and copies bytes to and from them. A place is a list of pieces of the tier.

    Reads and writes run in the order of the calls, so a place can be released as soon as its read has started. A call
    of the model stores only a few different sizes, so a released place usually goes whole to a tensor of its own size.
    Otherwise it is cut up for other sizes before the tier grows.
    """

    def __init__(self, room: float) -> None:
        self.room = room  # bytes that are left
        self._released: dict[int, list[list[Piece]]] = defaultdict(list)
        self._unused: list[Piece] = []  # what is left of the last new piece, or of a place that was cut up

    def claim(self, size: int) -> list[Piece]:
        self.room -= size
        if self._released[size]:
            return self._released[size].pop()
        place, missing = list[Piece](), size
        while missing or not place:
            if not self._unused:
                largest = max((x for x, places in self._released.items() if places), default=0)
                self._unused = self._released[largest].pop() if largest > size / _PIECES else [self._grow(missing)]
            piece = self._unused.pop()
            if len(rest := piece[aligned(missing) :]):
                self._unused.append(rest)
            place.append(piece[:missing])
            missing -= len(place[-1])
        return place

    def release(self, place: list[Piece], size: int) -> None:
        self.room += size
        self._released[size].append(list(place))

    @abstractmethod
    def _grow(self, size: int) -> Piece:
        """Return a new piece. `size` bytes are wanted, but it may have more or fewer."""

    @abstractmethod
    def write(self, place: list[Piece], data: Tensor) -> Wait: ...

    @abstractmethod
    def read(self, place: list[Piece], data: Tensor) -> Wait: ...

    def close(self) -> None:
        self._released.clear()
        self._unused.clear()


class HostTier(Tier[Tensor]):
    """Keeps tensors in pinned CPU memory, packed into large buffers (slabs).

    One buffer per tensor could waste half the memory, because PyTorch rounds each pinned buffer up to a power of two. A
    tensor may span slabs, so only the last slab has unused space.
    """

    def __init__(self, room: float, copier: Copier) -> None:
        super().__init__(room)
        self._copier, self._pinned = copier, 0

    def write(self, place: list[Tensor], data: Tensor) -> Wait:
        return self._copy(zip(place, data.split(list(map(len, place))), strict=True))

    def read(self, place: list[Tensor], data: Tensor) -> Wait:
        return self._copy(zip(data.split(list(map(len, place))), place, strict=True))

    def close(self) -> None:
        super().close()
        self._pinned = 0

    def _copy(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> Wait:
        """Start all the copies, and return the last one's `Wait`. Copies run in order, so that covers them all."""
        return [self._copier.copy(target, source) for target, source in pairs][-1]

    def _grow(self, size: int) -> Tensor:
        """Allocate a slab of at most 1/64 of the bytes pinned so far, but within the limits in `_SLABS`.

        Every call of the model thus asks for the same sizes in the same order, so PyTorch can reuse the freed slabs.
        """
        least, most = _SLABS
        size = min(max(power_of_two(self._pinned // 128), least), most)
        self._pinned += size
        return self._copier.host_buffer(size)


def power_of_two(size: float) -> int:
    """Round `size` up to a power of two, as PyTorch does for a pinned buffer."""
    return 1 << max(math.ceil(size) - 1, 0).bit_length()


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def as_bytes(tensor: Tensor) -> Tensor:
    """Return `tensor` as flat bytes: a view if it is contiguous, and otherwise a copy."""
    return tensor.contiguous().view(-1).view(torch.uint8)


class TierLimits(NamedTuple):
    """Bytes that the store may keep on the device and in CPU memory. Anything more goes to a file in `folder`."""

    device: float = math.inf
    host: float = 0
    folder: Path | None = None
    spare: float = 0  # the part of `host` that is reserved for entries which are read often, such as streamed K/V


def tier_limits(offload: str, device: float, host: float) -> TierLimits:
    """Return the limits for a value of `--offload`, given the free bytes on the device and in CPU memory (`host`).

    When the device is itself the CPU, `host` is 0.
    """
    if offload == "none":
        return TierLimits(math.inf, host)
    if offload == "disk":
        return TierLimits(0, 0)
    if offload == "cpu" and host:
        return TierLimits(0, host)
    return TierLimits(max(device, 0), host)
