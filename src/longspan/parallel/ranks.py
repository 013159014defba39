"""The collectives that this project uses, on one process group. Two of them also exist with gradients."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from longspan.attention.kernel import sum_dtype
from longspan.utils.errors import Refused

Shape = Sequence[int]
Value = TypeVar("Value")

_BUCKET = 2**23  # small gradients are summed in one all-reduce, up to this many elements
_PROBE = 2**18  # elements per rank in the warm-up collective: enough for NCCL to use all its channels


class Transfer:
    """An all-to-all that has started. Only `wait` gives access to what it receives.

    NCCL runs it on a stream of its own, after the work that the current stream had queued at the start. `wait` makes
    the current stream wait for that stream, and does not block the CPU. Both buffers must outlive the wait: memory that
    is freed earlier could be handed out again while NCCL still uses it.
    """

    def __init__(
        self, incoming: list[list[Tensor]], sent: Tensor | None = None, finish: Callable[[], None] | None = None
    ) -> None:
        self._incoming, self._sent, self._finish = incoming, sent, finish

    def wait(self) -> list[list[Tensor]]:
        """Return the tensors from each rank. Call this once: it lets go of the buffers."""
        if self._finish:
            self._finish()
        incoming = self._incoming
        del self._incoming, self._sent, self._finish
        return incoming


class Ranks:
    """Wraps a process group, or this process alone if `group` is None.

    All ranks of the group must make the same calls in the same order. Each collective runs inside the context manager
    that `around()` returns.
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
        """Return `self`, so that a deep copy of a model uses the same process group."""
        return self

    def all_to_all(
        self, outgoing: Sequence[Sequence[Tensor]], shapes: Sequence[Sequence[Shape]], like: Tensor
    ) -> list[list[Tensor]]:
        """In one collective, send `outgoing[r]` to rank r and receive tensors of `shapes[r]` from it.

        All tensors have the dtype and device of `like`. Any list or tensor may be empty.
        What a rank sends to itself is returned without a copy.
        """
        return self.start_all_to_all(outgoing, shapes, like, overlaps=False).wait()

    def start_all_to_all(
        self, outgoing: Sequence[Sequence[Tensor]], shapes: Sequence[Sequence[Shape]], like: Tensor, overlaps: bool
    ) -> Transfer:
        """Start `all_to_all`. If it `overlaps`, the caller's computation goes on during it. Otherwise that waits."""
        own = list(outgoing[self.rank])
        outgoing, shapes = (_without(self.rank, each) for each in (outgoing, shapes))
        sent, slots, sent_counts = _buffer([[x.shape for x in tensors] for tensors in outgoing], like)
        received, incoming, received_counts = _buffer(shapes, like)
        with torch.no_grad():
            for rank_slots, tensors in zip(slots, outgoing, strict=True):
                for slot, tensor in zip(rank_slots, tensors, strict=True):
                    slot.copy_(tensor)
        work = self._swap(received, sent, received_counts, sent_counts, overlaps)
        incoming[self.rank] = own
        return Transfer(incoming, sent, partial(self._wait, work) if work else None)

    def _swap(
        self, received: Tensor, sent: Tensor, received_counts: list[int], sent_counts: list[int], overlaps: bool = False
    ) -> "dist.Work | None":
        with self.around():
            return dist.all_to_all_single(received, sent, received_counts, sent_counts, self.group, async_op=overlaps)

    def _wait(self, work: "dist.Work") -> None:
        with self.around():
            work.wait()

    def connect(self, device: torch.device, pairwise: bool = False) -> None:
        """Make NCCL allocate its buffers now, by running an all-reduce and, if `pairwise`, an all-to-all."""
        if self.size > 1 and device.type == "cuda":
            probe = self.sum(torch.zeros(self.size * _PROBE, device=device))
            if pairwise:
                self._swap(torch.empty_like(probe), probe, [_PROBE] * self.size, [_PROBE] * self.size)

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over the ranks in place, and return it. `tensor` must be contiguous."""
        if self.size > 1:
            with self.around():
                dist.all_reduce(tensor, group=self.group)
        return tensor

    def compare(self, values: Sequence[float], device: torch.device) -> list[tuple[float, ...]]:
        """Gather `values` from all ranks: `result[i][r]` is rank r's `values[i]`. This synchronises with the device."""
        if self.size == 1:
            return [(value,) for value in values]
        table = torch.zeros(len(values), self.size, dtype=torch.float64, device="cpu")
        table[:, self.rank] = table.new_tensor(values)
        with self.around():
            dist.all_reduce(table := table.to(device), group=self.group)
            return [tuple(row) for row in table.tolist()]

    def gather(self, value: Value) -> list[Value]:
        """Return every rank's `value`, a small Python object. This also acts as a barrier."""
        values = [value] * self.size
        if self.size > 1:
            with self.around():
                dist.all_gather_object(values, value, self.group)
        return values

    def sum_gradients(
        self, gradients: Sequence[Tensor | None], of: Sequence[Tensor], device: torch.device | None = None
    ) -> list[Tensor | None]:
        """Sum the fp32 `gradients` of the parameters `of` over the ranks. The inputs may be overwritten.

        A sum is None only if that gradient is None on every rank. Ranks can differ in which gradients they have: for
        example, the output head has none on a rank whose slice has no labels.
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

        Afterwards those ranks have the same random state again, however many numbers each drew.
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
    """Allocate one buffer for tensors of `shapes`. Return it, its views for each rank, and each rank's element count.

    The buffer is contiguous, because gloo silently gives wrong results otherwise.
    """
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


def all_to_all(
    ranks: Ranks, outgoing: Sequence[Sequence[Tensor]], shapes: Sequence[Sequence[Shape]]
) -> list[list[Tensor]]:
    """Send `outgoing[r]` to rank r, and receive tensors of `shapes[r]` from it. All these lists are equally long."""
    return _by_rank(_AllToAll.apply(ranks, shapes, *(x for tensors in outgoing for x in tensors)), ranks)


def all_gather(ranks: Ranks, own: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
    """Return every rank's `own` tensor, given all their `shapes`. The backward pass sums gradients over the ranks."""
    # Copy with `expand`, whose backward pass sums in fp32. If `own` were simply used several times, autograd would sum
    # its gradients in its own dtype, such as bf16.
    copies = own.expand(ranks.size, *own.shape).unbind()
    return [x for (x,) in all_to_all(ranks, [[x] for x in copies], [[shape] for shape in shapes])]


def _by_rank(tensors: Sequence[Tensor], ranks: Ranks) -> list[list[Tensor]]:
    each = len(tensors) // ranks.size
    return [list(tensors[start : start + each]) for start in range(0, len(tensors), each)]


class _AllToAll(torch.autograd.Function):
    """Takes the tensors as flat arguments, rank by rank, because autograd does not track tensors inside lists."""

    @staticmethod
    def forward(ctx: Any, ranks: Ranks, shapes: Sequence[Sequence[Shape]], *tensors: Tensor) -> tuple[Tensor, ...]:
        outgoing = _by_rank(tensors, ranks)
        ctx.ranks, ctx.shapes = ranks, [[x.shape for x in each] for each in outgoing]
        return tuple(x for each in ranks.all_to_all(outgoing, shapes, tensors[0]) for x in each)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_AllToAll.apply(ctx.ranks, ctx.shapes, *grads)
