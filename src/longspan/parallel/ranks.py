"""The collectives that this project uses, on one process group."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from longspan.attention.kernel import sum_dtype
from longspan.utils.errors import Refused

Shape = Sequence[int]
Value = TypeVar("Value")

_BUCKET = 2**23  # small gradients travel together, up to this many elements
_PROBE = 2**18  # elements for each rank, enough for NCCL to use all its channels


class Ranks:
    """A process group, or with None this process alone. Every rank of it must make the same calls in the same order.

    `around` gives a context to enter for each collective.
    """

    def __init__(
        self,
        group: "dist.ProcessGroup | None" = None,
        around: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise Refused(
                f"group must be a torch.distributed process group that this rank belongs to, not {group!r}. "
                "Pass dist.group.WORLD, the result of dist.new_group, or mesh.get_group(name)."
            )
        self.group, self.around = group, around
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())

    def __deepcopy__(self, _: Any) -> "Ranks":
        """A copy of a model works with the same ranks."""
        return self

    def all_to_all(
        self, outgoing: Sequence[Sequence[Tensor]], shapes: Sequence[Sequence[Shape]], like: Tensor
    ) -> list[list[Tensor]]:
        """In one collective, send `outgoing[r]` to rank r and receive tensors of `shapes[r]` from it.

        All have the dtype and device of `like`. Any list or tensor may be empty. A rank's own part is not copied.
        """
        own = list(outgoing[self.rank])
        outgoing, shapes = (_without(self.rank, each) for each in (outgoing, shapes))
        sent, slots, sent_counts = _buffer([[x.shape for x in tensors] for tensors in outgoing], like)
        received, incoming, received_counts = _buffer(shapes, like)
        with torch.no_grad():
            for rank_slots, tensors in zip(slots, outgoing, strict=True):
                for slot, tensor in zip(rank_slots, tensors, strict=True):
                    slot.copy_(tensor)
        self._swap(received, sent, received_counts, sent_counts)
        incoming[self.rank] = own
        return incoming

    def _swap(self, received: Tensor, sent: Tensor, received_counts: list[int], sent_counts: list[int]) -> None:
        with self.around():
            dist.all_to_all_single(received, sent, received_counts, sent_counts, self.group)

    def connect(self, device: torch.device, pairwise: bool = False) -> None:
        """Have NCCL allocate now what it would at the first sum, and if `pairwise` at the first all-to-all."""
        if self.size > 1 and device.type == "cuda":
            probe = self.sum(torch.zeros(self.size * _PROBE, device=device))
            if pairwise:
                self._swap(torch.empty_like(probe), probe, [_PROBE] * self.size, [_PROBE] * self.size)

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks, in place. `tensor` must be contiguous."""
        if self.size > 1:
            with self.around():
                dist.all_reduce(tensor, group=self.group)
        return tensor

    def compare(self, values: Sequence[float], device: torch.device) -> list[tuple[float, ...]]:
        """For each of `values`, what every rank has in its place. This waits for the device."""
        if self.size == 1:
            return [(value,) for value in values]
        table = torch.zeros(len(values), self.size, dtype=torch.float64, device="cpu")
        table[:, self.rank] = table.new_tensor(values)
        with self.around():
            dist.all_reduce(table := table.to(device), group=self.group)
            return [tuple(row) for row in table.tolist()]

    def gather(self, value: Value) -> list[Value]:
        """Every rank's small Python `value`. No rank goes on before all have come."""
        values = [value] * self.size
        if self.size > 1:
            with self.around():
                dist.all_gather_object(values, value, self.group)
        return values

    def sum_gradients(
        self, gradients: Sequence[Tensor | None], of: Sequence[Tensor], device: torch.device | None = None
    ) -> list[Tensor | None]:
        """The sums of fp32 `gradients`, which may be overwritten. One is None only if it is None on every rank.

        Which gradients a rank has depends on its data: the head has none in a slice without labels.
        """
        if self.size == 1 or not of:
            return list(gradients)
        device = device or of[0].device
        present = self.compare([gradient is not None for gradient in gradients], device)
        sums: list[Tensor | None] = [None] * len(of)
        for index, (gradient, x) in enumerate(zip(gradients, of, strict=True)):
            if any(present[index]):
                sums[index] = (
                    gradient if gradient is not None else x.new_zeros(x.shape, dtype=sum_dtype(x.dtype), device=device)
                )
        for bucket in _buckets([x for x in sums if x is not None]):
            if len(bucket) == 1 and bucket[0].is_contiguous():
                self.sum(bucket[0])
                continue
            totals = self.sum(torch.cat([x.flatten() for x in bucket])).split([x.numel() for x in bucket])
            for x, total in zip(bucket, totals, strict=True):
                x.copy_(total.view(x.shape))
        return sums

    @contextmanager
    def per_rank_rng(self, device: torch.device) -> Iterator[None]:
        """Give each rank random numbers of its own, so that equally seeded ranks do not share dropout masks.

        Afterwards such ranks are in step again, however many numbers each drew.
        """
        if self.size == 1:
            yield
            return
        seed = int(torch.randint(2**31, (), device="cpu")) + self.rank
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            torch.default_generator.manual_seed(seed)
            if device.type != "cpu":
                torch.get_device_module(device).default_generators[device.index].manual_seed(seed)
            yield


def _without(rank: int, parts: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
    return [() if index == rank else part for index, part in enumerate(parts)]


def _buffer(shapes: Sequence[Sequence[Shape]], like: Tensor) -> tuple[Tensor, list[list[Tensor]], list[int]]:
    """One contiguous buffer (gloo is silently wrong with any other), its views by rank, and each rank's elements."""
    sizes = [[math.prod(shape) for shape in rank_shapes] for rank_shapes in shapes]
    buffer = like.new_empty(sum(map(sum, sizes)))
    pieces = iter(buffer.split([size for rank_sizes in sizes for size in rank_sizes]))
    views = [[next(pieces).view(tuple(shape)) for shape in rank_shapes] for rank_shapes in shapes]
    return buffer, views, list(map(sum, sizes))


def _buckets(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    buckets: list[list[Tensor]] = []
    room = 0
    for tensor in tensors:
        if tensor.numel() > room or not buckets:
            buckets.append([])
            room = _BUCKET
        buckets[-1].append(tensor)
        room -= tensor.numel()
    return buckets
