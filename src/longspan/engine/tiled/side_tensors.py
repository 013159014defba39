"""Tensors other than the hidden states that a stage reads or writes while it runs on one tile.

- a recurrent state, passed to the next tile
- the keys that sparse attention selected, passed to the backward pass
- shared keys and values, passed to later layers
- per-layer inputs, passed from the embedding to a layer

All of these wait in the store, and their gradients return through the store to the stage that wrote them.
"""

from collections import UserDict
from collections.abc import Callable, Hashable, Sequence
from enum import Enum, auto

import torch
from torch import Tensor

from longspan.attention.kernel import sum_dtype
from longspan.engine.offload.store import Store
from longspan.engine.tiled.autograd import check_leaves

Key = tuple[Hashable, ...]

# The kinds of tensors that a layer writes for its own later tiles and its own backward pass. A rerun makes them again.
CARRIED = "state", "selection"


class Pass(Enum):
    FORWARD = auto()  # the forward pass: written tensors go to the store
    RERUN = auto()  # the forward pass once more, for inputs that were not held: what the store lacks goes there
    AGAIN = auto()  # a run that only rebuilds K/V: written tensors are dropped
    BACKWARD = auto()  # the recomputation in the backward pass, which builds an autograd graph


class SideTensors:
    def __init__(self, store: Store, kind: Pass) -> None:
        self._store, self.kind = store, kind
        self._read: dict[Key, Tensor] = {}
        self._written: dict[Key, Tensor] = {}
        self.roots: list[tuple[Tensor, Tensor]] = []  # extra (result, gradient) pairs to backpropagate
        # Like `roots`, but each gradient is not yet known, so a function returns it later.
        self.late_roots: list[tuple[Tensor, Callable[[], Tensor]]] = []

    def read(self, key: Key, needs_gradient: bool = True) -> Tensor:
        if key not in self._read:
            tensor = self._store.peek(key).detach()
            needs_gradient = needs_gradient and tensor.is_floating_point() and torch.is_grad_enabled()
            self._read[key] = tensor.requires_grad_(needs_gradient)
        return self._read[key]

    def write(self, key: Key, tensor: Tensor) -> None:
        if self.kind is Pass.FORWARD or (self.kind is Pass.RERUN and key not in self._store):
            self._store.put(key, tensor.contiguous())
        if self.kind is not Pass.AGAIN:
            self._written[key] = tensor

    @property
    def written(self) -> list[Key]:
        return list(self._written)

    def key_of(self, tensor: Tensor) -> Key | None:
        """The key under which `tensor` was read or written, or None."""
        return next((key for key, x in (*self._read.items(), *self._written.items()) if x is tensor), None)

    def check_leaves(self, results: Sequence[Tensor], inputs: Sequence[Tensor] = ()) -> None:
        """Refuse if `results` or a written tensor depend on a trainable tensor that is neither in `inputs` nor read."""
        check_leaves([*results, *self._written.values()], [*inputs, *self._read.values()])

    def backward(self, roots: Sequence[tuple[Tensor, Tensor]], inputs: Sequence[Tensor]) -> None:
        """Backpropagate the (result, gradient) pairs in `roots`, and the tensors that this run wrote.

        Every reader of a written tensor has been backpropagated by now, so its gradient in the store is complete.
        """
        store, roots = self._store, [*roots, *self.roots, *((x, gradient()) for x, gradient in self.late_roots)]
        for key, tensor in self._written.items():
            store.drop(key)
            if ("gradient", *key) in store:
                roots.append((tensor, store.take(("gradient", *key)).to(tensor.dtype)))
        roots = [(tensor, gradient) for tensor, gradient in roots if tensor.requires_grad]
        leaves = [x for x in (*inputs, *self._read.values()) if x.requires_grad]
        check_leaves((x for x, _ in roots), leaves)
        if roots and leaves:  # there may be none, if only an inactive adapter has trainable parameters
            torch.autograd.backward([x for x, _ in roots], [x for _, x in roots], inputs=leaves)
        for key, leaf in self._read.items():
            if (total := leaf.grad) is not None:
                if ("gradient", *key) in store:
                    total = total.to(sum_dtype(total.dtype)) + store.take(("gradient", *key))
                store.put(("gradient", *key), total)


class SharedKV(UserDict[str, tuple[Tensor, ...]]):
    """Replaces the dict through which a model's layers share keys and values, and keeps one tile's in the store."""

    def __init__(self, side: SideTensors, tile: int) -> None:
        super().__init__()
        self._side, self._tile = side, tile

    def __setitem__(self, name: str, tensors: tuple[Tensor, ...]) -> None:
        for part, tensor in zip("kv", tensors, strict=True):
            self._side.write(("shared", name, self._tile, part), tensor)

    def __missing__(self, name: str) -> tuple[Tensor, ...]:
        return tuple(self._side.read(("shared", name, self._tile, part)) for part in "kv")
