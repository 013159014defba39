"""A rank's position in the mesh of data, sequence and tensor parallelism."""

import functools
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from longspan.parallel.ranks import Ranks


class Layout(NamedTuple):
    """This rank's process groups. All ranks in its `sequence` and `tensor` groups work on the same rows."""

    sequence: Ranks = Ranks()
    data_rank: int = 0
    data_size: int = 1
    tensor: Ranks = Ranks()
    replicas: Ranks = Ranks()  # data x sequence: the ranks that compute with the same part of the weights

    def weight_mesh(self, device_type: str) -> DeviceMesh:
        """Return the (tensor, replicas) device mesh. A parameter is split over tensor ranks first, then replicas."""
        return _weight_mesh(self.tensor.group, self.replicas.group, device_type)


@functools.lru_cache(2)
def _weight_mesh(tensor: "dist.ProcessGroup", replicas: "dist.ProcessGroup", device_type: str) -> DeviceMesh:
    table = torch.arange(tensor.size() * replicas.size(), device="cpu").view(-1, tensor.size()).T
    return DeviceMesh.from_group([tensor, replicas], device_type, table, mesh_dim_names=("tensor", "replicas"))
