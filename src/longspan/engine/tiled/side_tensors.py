"""What one run of a stage on one tile takes and gives besides the hidden states.

A recurrent state goes to the next tile, a selection of keys to the backward pass, shared keys and values to later
layers, and per-layer inputs from the embedding to a layer. All wait in the store, and their gradients return through it
to whoever wrote them.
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


class Pass(Enum):
    FORWARD = auto()  # what is written is stored
    AGAIN = auto()  # nothing is kept
    BACKWARD = auto()  # with a graph


class SideTensors:
    def __init__(self, store: Store, kind: Pass) -> None:
        self._store, self.kind = store, kind
        self._read: dict[Key, Tensor] = {}
        self._written: dict[Key, Tensor] = {}
        self.roots: list[tuple[Tensor, Tensor]] = []  # results that have a gradient, with it
        self.late_roots: list[tuple[Tensor, Callable[[], Tensor]]] = []  # the same, if it is not yet known

    def read(self, key: Key, needs_gradient: bool = True) -> Tensor:
        if key not in self._read:
            tensor = self._store.peek(key).detach()
            needs_gradient = needs_gradient and tensor.is_floating_point() and torch.is_grad_enabled()
            self._read[key] = tensor.requires_grad_(needs_gradient)
        return self._read[key]

    def write(self, key: Key, tensor: Tensor) -> None:
        if self.kind is Pass.FORWARD:
            self._store.put(key, tensor.contiguous())
        if self.kind is not Pass.AGAIN:
            self._written[key] = tensor

    def key_of(self, tensor: Tensor) -> Key | None:
        """Under which it has been read or written."""
        return next((key for key, x in (*self._read.items(), *self._written.items()) if x is tensor), None)

    def check_leaves(self, results: Sequence[Tensor], inputs: Sequence[Tensor] = ()) -> None:
        """Refuse `results`, and what was written, if they depend on a trained tensor that is no input."""
        check_leaves([*results, *self._written.values()], [*inputs, *self._read.values()])

    def backward(self, roots: Sequence[tuple[Tensor, Tensor]], inputs: Sequence[Tensor]) -> None:
        """Backpropagate `roots` and all that was written, whose readers are done by now."""
        store, roots = self._store, [*roots, *self.roots, *((x, gradient()) for x, gradient in self.late_roots)]
        for key, tensor in self._written.items():
            store.drop(key)
            if ("gradient", *key) in store:
                roots.append((tensor, store.take(("gradient", *key)).to(tensor.dtype)))
        roots = [(tensor, gradient) for tensor, gradient in roots if tensor.requires_grad]
        leaves = [x for x in (*inputs, *self._read.values()) if x.requires_grad]
        check_leaves((x for x, _ in roots), leaves)
        if roots and leaves:  # not if the only trainable parameters are an inactive adapter's
            torch.autograd.backward([x for x, _ in roots], [x for _, x in roots], inputs=leaves)
        for key, leaf in self._read.items():
            if (total := leaf.grad) is not None:
                if ("gradient", *key) in store:
                    total = total.to(sum_dtype(total.dtype)) + store.take(("gradient", *key))
                store.put(("gradient", *key), total)


class SharedKV(UserDict[str, tuple[Tensor, ...]]):
    """Stands for the mapping through which a model's layers share one tile's keys and values."""

    def __init__(self, side: SideTensors, tile: int) -> None:
        super().__init__()
        self._side, self._tile = side, tile

    def __setitem__(self, name: str, tensors: tuple[Tensor, ...]) -> None:
        for part, tensor in zip("kv", tensors, strict=True):
            self._side.write(("shared", name, self._tile, part), tensor)

    def __missing__(self, name: str) -> tuple[Tensor, ...]:
        return tuple(self._side.read(("shared", name, self._tile, part)) for part in "kv")
