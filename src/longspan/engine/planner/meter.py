"""Counts what traced code allocates and multiplies."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_IN_PLACE = (aten.add_.Tensor, aten.mul_.Tensor, aten.lerp_.Tensor, aten.copy_.default, aten.addmm_.default)
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.addmm_.default)


class Meter(TorchDispatchMode):
    """Bytes of the living storages that ops have made. Older tensors, such as weights, are not counted."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.live = self.peak = 0
        self.layer_flops = self.head_flops = 0
        self._vocabulary = vocabulary
        self._counted: dict[int, int] = {}  # bytes, by storage

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # On fake tensors these change nothing, and finding that out is most of a long trace's time.
        is_idle = func in _IN_PLACE and isinstance(args[0], FakeTensor)
        result = args[0] if is_idle else func(*args, **kwargs or {})
        if func in _PRODUCTS:
            sizes = *args[-2].shape, args[-1].shape[1]
            flops = 2 * sizes[0] * sizes[1] * sizes[2]
            if self._vocabulary in sizes:
                self.head_flops += flops
            else:
                self.layer_flops += flops
        if not (is_idle or func.is_view) and (made := _storages(result)):
            given = {id(storage) for storage in _storages((args, kwargs))}
            for storage in made:
                if id(storage) not in given and id(storage) not in self._counted:
                    self._counted[id(storage)] = 0
                    self.recount(storage)
                    weakref.finalize(storage, self._freed, id(storage))
        return result

    def recount(self, storage: torch.UntypedStorage) -> None:
        """Also for whoever resizes one, which is no op."""
        if id(storage) in self._counted:
            self.live += storage.nbytes() - self._counted[id(storage)]
            self._counted[id(storage)], self.peak = storage.nbytes(), max(self.peak, self.live)

    def _freed(self, key: int) -> None:
        self.live -= self._counted.pop(key)


def _storages(tree: Any) -> list[torch.UntypedStorage]:
    tensors = (getattr(x, "_local_tensor", x) for x in tree_leaves(tree) if isinstance(x, Tensor))  # of a DTensor
    return [x.untyped_storage() for x in tensors if not (x.is_sparse or x.device.type == "meta")]
