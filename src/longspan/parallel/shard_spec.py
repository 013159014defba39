"""Which part of each parameter a rank holds, and what follows for its gradient and its checkpoint."""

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
    """Tensor ranks split a parameter along `dimension`. Replicas then shard each part's rows."""

    shape: torch.Size  # of the whole
    dimension: int | None = None
    is_sharded: bool = False
    is_partial: bool = False  # not split, but inside a block: each tensor rank finds a part of its gradient
    dtype: torch.dtype = torch.float32  # that it computes in, and that a whole model is saved in


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of what FSDP2 holds, or a plain tensor itself. It shares its memory."""
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()  # type: ignore[attr-defined]


@dataclass(frozen=True)
class ShardSpec:
    """Without `partitions`, every rank holds everything."""

    layout: Layout = field(default_factory=Layout)
    partitions: Mapping[str, Partition] = field(default_factory=dict)

    def box(self, name: str) -> tuple[slice, ...]:
        """Where this rank's part lies in the whole."""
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
        """`part`, which has the shape of this rank's part of the parameter, as a DTensor of the whole."""
        from torch.distributed.tensor import DTensor, Replicate, Shard

        partition = self.partitions[name]
        placements = [
            Replicate() if x is None else Shard(x) for x in (partition.dimension, 0 if partition.is_sharded else None)
        ]
        mesh, stride = self.layout.weight_mesh(part.device.type), torch.empty(partition.shape, device="meta").stride()
        return DTensor.from_local(part, mesh, placements, shape=partition.shape, stride=stride)

    def whole(self, name: str, part: Tensor, device: torch.device) -> Tensor:
        """All ranks call it."""
        if not self.partitions:
            return part
        with self.layout.replicas.around():
            whole = self.described(name, part.to(device)).full_tensor()
            return whole.wait() if hasattr(whole, "wait") else whole

    def sum_gradients(self, parts: Mapping[str, Tensor], device: torch.device) -> None:
        """Complete the `grad` of this rank's parts, after a step's last backward pass."""
        replicas, tensor = self.layout.replicas, self.layout.tensor
        partitions = {name: self.partitions.get(name, Partition(part.shape)) for name, part in parts.items()}
        whole_on_replicas = [name for name in parts if not partitions[name].is_sharded]
        # Outside the blocks all tensor ranks find the same gradient, but for rounding, which would drive them apart.
        whole_on_tensor_ranks = [name for name in parts if partitions[name].dimension is None]
        for ranks, names in ((replicas, whole_on_replicas), (tensor, whole_on_tensor_ranks)):
            own = [parts[name] for name in names] if ranks.size > 1 else []
            sums = ranks.sum_gradients([x.grad if x.grad is None else x.grad.to(device) for x in own], own, device)
            for name, part, total in zip(names, own, sums, strict=False):
                if total is not None and ranks is tensor and not partitions[name].is_partial:
                    total /= ranks.size
                part.grad = total if total is None else total.to(part.device)

    def norm(self, parts: Mapping[str, Tensor], device: torch.device) -> Tensor:
        """Of all `grad`s together, with each number counted once however many ranks hold it."""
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
