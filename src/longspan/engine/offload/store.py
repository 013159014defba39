"""The store holds tensors between the forward and the backward pass.

It fills the device first, then CPU memory, then the disk.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from longspan.engine.offload.copy_stream import Copier, Wait
from longspan.engine.offload.disk import DiskTier, offload_folder
from longspan.engine.offload.tiers import HostTier, Tier, TierLimits, as_bytes
from longspan.utils.errors import Failed

Step = TypeVar("Step")

_LEAVING = 3  # the most offloading copies in flight at once; one tile of one layer stores this many tensors


class _Moving(NamedTuple):
    tensor: Tensor
    wait: Wait


@dataclass
class _Away:
    tier: Tier[Any]
    place: Any
    shape: torch.Size
    dtype: torch.dtype
    arriving: _Moving | None = None


class Store:
    """Holds tensors by key. Each is put once and taken once, so the store is empty after the backward pass.

    Each call of the model has a new store, which is freed with that call's autograd graph.
    """

    def __init__(self, limits: TierLimits | None = None, copier: Copier | None = None) -> None:
        self._entries: dict[Hashable, Tensor | _Away] = {}
        self._leaving: deque[_Moving] = deque()
        self._limits, self._copier = limits or TierLimits(), copier or Copier(torch.device("cpu"))
        self._room = self._limits.device
        self._host, self._disk = HostTier(self._limits.host, self._copier), list[DiskTier]()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def __del__(self) -> None:
        self.clear()

    def put(self, key: Hashable, tensor: Tensor, often: bool = False) -> None:
        """Store `tensor`, which must not be modified afterwards.

        Set `often` for an entry that is read many times. It may then use the CPU memory reserved by `TierLimits.spare`.
        """
        assert key not in self._entries, f"{key} is already stored"
        tensor = tensor.detach()
        if self.reserve(tensor.nbytes):
            self._entries[key] = tensor
            return
        tier = self._tier_for(tensor.nbytes + (0 if often else self._limits.spare))
        place, data = tier.claim(tensor.nbytes), as_bytes(tensor)
        self._entries[key] = _Away(tier, place, tensor.shape, tensor.dtype)
        self._leaving.append(_Moving(data, tier.write(place, data)))
        if len(self._leaving) > _LEAVING:
            self._leaving[0].wait()
            self._leaving.popleft()

    def reserve(self, size: int) -> bool:
        """Claim `size` bytes of the store's device budget. Return False, and claim nothing, if too little is left."""
        if size > self._room:
            return False
        self._room -= size
        return True

    def release(self, size: int) -> None:
        self._room += size

    def prefetch(self, keys: Iterable[Hashable]) -> None:
        """Start copying these entries back to the device. Keys that are missing or not offloaded are skipped."""
        for entry in map(self._entries.get, keys):
            if isinstance(entry, _Away) and entry.arriving is None:
                tensor = torch.empty(entry.shape, dtype=entry.dtype, device=self._copier.device)
                entry.arriving = _Moving(tensor, entry.tier.read(entry.place, as_bytes(tensor)))

    def ahead(
        self, steps: Sequence[Step], keys: Callable[[Step], Iterable[Hashable]], then: Iterable[Hashable] = ()
    ) -> Iterator[Step]:
        """Yield each of `steps`, while prefetching the next step's `keys`. During the last step, prefetch `then`."""
        for index, step in enumerate(steps):
            self.prefetch(keys(step))
            self.prefetch(keys(steps[index + 1]) if index + 1 < len(steps) else then)
            yield step

    def peek(self, key: Hashable) -> Tensor:
        """Return the entry for `key` without removing it. The caller must not modify the tensor."""
        entry = self._entries[key]
        if not isinstance(entry, _Away):
            return entry
        self.prefetch([key])
        assert entry.arriving
        entry.arriving.wait()
        (tensor, _), entry.arriving = entry.arriving, None
        return tensor

    def take(self, key: Hashable) -> Tensor:
        tensor = self.peek(key)
        self.drop(key)
        return tensor

    def drop(self, key: Hashable) -> None:
        entry = self._entries.pop(key)
        if not isinstance(entry, _Away):
            self.release(entry.nbytes)
            return
        if entry.arriving:
            entry.arriving.wait()
        entry.tier.release(entry.place, entry.shape.numel() * entry.dtype.itemsize)

    def clear(self) -> None:
        """Free all entries, after waiting for the copies that still use them."""
        while self._disk:
            self._disk.pop().close()
        arriving = [x.arriving for x in self._entries.values() if isinstance(x, _Away) and x.arriving]
        for moving in [*self._leaving, *arriving]:
            with suppress(Failed, CancelledError):
                moving.wait()
        self._leaving.clear()
        self._entries.clear()
        self._host.close()

    def _tier_for(self, size: float) -> Tier[Any]:
        if size <= self._host.room:
            return self._host
        if not self._disk:
            self._disk.append(DiskTier(offload_folder(self._limits.folder), self._copier))
        return self._disk[0]
