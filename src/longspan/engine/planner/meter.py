"""Count the memory, FLOPs, memory traffic and kernel launches of traced code."""

import math
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_IN_PLACE = (aten.add_.Tensor, aten.mul_.Tensor, aten.lerp_.Tensor, aten.copy_.default, aten.addmm_.default)
_PRODUCTS = {aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm, aten.baddbmm_}  # in any overload, as `mm.out`
_NO_KERNEL = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_NO_KERNEL |= {aten._unsafe_view}
# These ops read only as many bytes as they write.
_GATHERS = {aten.index, aten.index_select, aten.embedding, aten.gather}
_THIN = 100  # FLOPs per byte. A matmul with fewer, such as LoRA's, is limited by memory bandwidth


@dataclass(frozen=True)
class Work:
    flops: float = 0  # FLOPs of matmuls
    moved: float = 0  # bytes read and written by the kernels that memory bandwidth limits
    launches: float = 0

    @classmethod
    def of_product(cls, flops: float, moved: float) -> "Work":
        """One matmul. Its bytes count only if they limit its speed."""
        return cls(flops, moved if flops < _THIN * moved else 0, 1)

    def __add__(self, other: "Work") -> "Work":
        return Work(self.flops + other.flops, self.moved + other.moved, self.launches + other.launches)

    def __mul__(self, times: float) -> "Work":
        return Work(self.flops * times, self.moved * times, self.launches * times)


class Meter(TorchDispatchMode):
    """Watches every op. `live` and `peak` count bytes allocated under the meter, so not the weights."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self.work: dict[int | None, Work] = defaultdict(Work)  # by layer; None for the embedding and the head
        self._layer: int | None = None
        self._counted: dict[int, int] = {}  # bytes, by storage
        self._gradients = self._peak_with_gradients = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Skip in-place ops on fake tensors. They change nothing, and running them is most of a long trace's time.
        is_idle = func in _IN_PLACE and isinstance(args[0], FakeTensor)
        result = args[0] if is_idle else func(*args, **kwargs or {})
        if func.is_view or not (results := _tensors(result)):
            return result
        inputs = _tensors((args, kwargs))
        if func.overloadpacket not in _NO_KERNEL:
            self.add(work_of(func.overloadpacket, args, inputs, results))
        given = {id(x.untyped_storage()) for x in inputs}
        for storage in (x.untyped_storage() for x in results):
            if id(storage) not in given and id(storage) not in self._counted:
                self._counted[id(storage)] = 0
                self.recount(storage)
                weakref.finalize(storage, self._freed, id(storage))
        return result

    def add(self, work: Work) -> None:
        self.work[self._layer] += work

    @contextmanager
    def inside(self, layer: int) -> Iterator[None]:
        self._layer = layer
        yield
        self._layer = None

    def recount(self, storage: torch.UntypedStorage) -> None:
        """Update the size of `storage`.

        Call this after resizing a storage too, because the meter sees no op for that.
        """
        if id(storage) in self._counted:
            self.live += storage.nbytes() - self._counted[id(storage)]
            self._counted[id(storage)], self.peak = storage.nbytes(), max(self.peak, self.live)
            self._peak_with_gradients = max(self._peak_with_gradients, self.live + self._gradients)

    def gradient_added(self, parameter: Tensor) -> None:
        """Note a gradient that was added to `parameter.grad` and freed. A step's first call would have kept it."""
        assert parameter.grad is not None
        self._gradients += parameter.grad.nbytes

    @property
    def first_call_saving(self) -> int:
        """How much lower `peak` is in a step's first call, which can use the memory of gradients not yet allocated."""
        return self.peak + self._gradients - self._peak_with_gradients

    def _freed(self, key: int) -> None:
        self.live -= self._counted.pop(key)


def work_of(op: Any, args: Any, inputs: list[Tensor], results: list[Tensor]) -> Work:
    read = results if op in _GATHERS else inputs
    moved = sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in {id(x): x for x in (*read, *results)}.values())
    if op not in _PRODUCTS:
        return Work(0, moved, 1)
    return Work.of_product(2 * math.prod(args[-2].shape) * args[-1].shape[-1], moved)


def _tensors(tree: Any) -> list[Tensor]:
    tensors = (getattr(x, "_local_tensor", x) for x in tree_leaves(tree) if isinstance(x, Tensor))  # of a DTensor
    return [x for x in tensors if not (x.is_sparse or x.device.type == "meta")]
