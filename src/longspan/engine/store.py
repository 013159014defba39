"""The store holds tensors between the forward and the backward pass."""

from collections.abc import Hashable

from torch import Tensor


class Store:
    """Each entry is put once and taken once, so a finished backward pass leaves nothing behind.

    A store belongs to one call of the model and dies with that call's graph. Its tensors stay on their device.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, Tensor] = {}

    def put(self, key: Hashable, tensor: Tensor) -> None:
        assert key not in self._entries, f"{key} is already stored"
        self._entries[key] = tensor.detach()

    def peek(self, key: Hashable) -> Tensor:
        """The entry, which stays stored and must not be written to."""
        return self._entries[key]

    def take(self, key: Hashable) -> Tensor:
        return self._entries.pop(key)

    def clear(self) -> None:
        self._entries.clear()
