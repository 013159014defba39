"""Which part of each parameter a rank holds, and how the parts are combined for gradients and checkpoints."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from longspan.parallel.layout import Layout

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class Partition(NamedTuple):
    """How one parameter is divided among ranks.

    Tensor parallelism splits it along `dimension`, unless that is None. If `is_sharded`, the replicas then shard each
    part along dimension 0.
    """

    shape: torch.Size  # of the whole parameter
    dimension: int | None = None
    is_sharded: bool = False
    # Whether the parameter is unsplit but inside a split attention or MLP. Each tensor rank then computes only a part
    # of its gradient.
    is_partial: bool = False
    dtype: torch.dtype = torch.float32  # the dtype for computing, and for saving a whole model


def local(tensor: Tensor) -> Tensor:
    """Return this rank's shard of an FSDP2 tensor, or a plain tensor whole. The result shares memory with `tensor`."""
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()  # type: ignore[attr-defined]


@dataclass(frozen=True)
class ShardSpec:
    """How all of a model's parameters are divided. If `partitions` is empty, every rank holds every parameter whole."""

    layout: Layout = field(default_factory=Layout)
    partitions: Mapping[str, Partition] = field(default_factory=dict)

    def box(self, name: str) -> tuple[slice, ...]:
        """Return the slices that select this rank's part from the whole parameter `name`."""
        partition = self.partitions[name]
        ranges = [range(size) for size in partition.shape]
        for dimension, ranks in (
            (partition.dimension, self.layout.tensor),
            (0 if partition.is_sharded else None, self.layout.replicas),
        ):
            if dimension is not None:
                size = math.ceil(len(ranges[dimension]) / ranks.size)
                ranges[dimension] = ranges[dimension][ranks.rank * size : (ranks.rank + 1) * size]
        return tuple(slice(each.start, each.stop) for each in ranges)

    def described(self, name: str, part: Tensor) -> "DTensor":
        """Wrap `part` in a DTensor with the shape of the whole parameter. `part` is shaped like this rank's shard."""
        from torch.distributed.tensor import DTensor, Replicate, Shard

        partition = self.partitions[name]
        placements = [
            Replicate() if x is None else Shard(x) for x in (partition.dimension, 0 if partition.is_sharded else None)
        ]
        mesh, stride = self.layout.weight_mesh(part.device.type), torch.empty(partition.shape, device="meta").stride()
        return DTensor.from_local(part, mesh, placements, shape=partition.shape, stride=stride)

    def whole(self, name: str, part: Tensor, device: torch.device) -> Tensor:
        """Gather every rank's `part` of the parameter `name` into the whole tensor. All ranks must call this."""
        if not self.partitions:
            return part
        with self.layout.replicas.around():
            whole = self.described(name, part.to(device)).full_tensor()
            return whole.wait() if hasattr(whole, "wait") else whole

    def sum_gradients(self, parts: Mapping[str, Tensor], device: torch.device) -> None:
        """Combine each part's `grad` across the ranks that hold that part. Call after a step's last backward pass."""
        replicas, tensor = self.layout.replicas, self.layout.tensor
        partitions = {name: self.partitions.get(name, Partition(part.shape)) for name, part in parts.items()}
        whole_on_replicas = [name for name in parts if not partitions[name].is_sharded]
        # Outside attention and the MLP, all tensor ranks compute the same gradient up to rounding. Average it anyway,
        # or their copies of the weight would drift apart.
        whole_on_tensor_ranks = [name for name in parts if partitions[name].dimension is None]
        for ranks, names in ((replicas, whole_on_replicas), (tensor, whole_on_tensor_ranks)):
            own = [parts[name] for name in names] if ranks.size > 1 else []
            sums = ranks.sum_gradients([x.grad if x.grad is None else x.grad.to(device) for x in own], own, device)
            for name, part, total in zip(names, own, sums, strict=False):
                if total is not None and ranks is tensor and not partitions[name].is_partial:
                    total /= ranks.size
                part.grad = total if total is None else total.to(part.device)

    def norm(self, parts: Mapping[str, Tensor], device: torch.device) -> Tensor:
        """Return the global gradient norm. Each element counts once, however many ranks hold a copy."""
        counted = [x.grad for name, x in parts.items() if x.grad is not None and self._counts(name)]
        norm = torch.nn.utils.get_total_norm([x for x in counted if x.numel()])
        if not self.partitions:
            return norm
        square = norm.to(device, torch.float64).square()
        return self.layout.tensor.sum(self.layout.replicas.sum(square)).sqrt().float()

    def _counts(self, name: str) -> bool:
        if not (partition := self.partitions.get(name)):
            return True
        layout = self.layout
        return (partition.is_sharded or not layout.replicas.rank) and (
            partition.dimension is not None or not layout.tensor.rank
        )
