"""A rank's place on the mesh of data, sequence and tensor ranks."""

import functools
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from longspan.parallel.ranks import Ranks


class Layout(NamedTuple):
    """The rank's sequence and tensor groups share each of its rows."""

    sequence: Ranks = Ranks()
    data_rank: int = 0
    data_size: int = 1
    tensor: Ranks = Ranks()
    replicas: Ranks = Ranks()  # data x sequence: the ranks that compute with the same part of the weights

    def weight_mesh(self, device_type: str) -> DeviceMesh:
        """Tensor x replicas: the order in which a parameter is cut."""
        return _weight_mesh(self.tensor.group, self.replicas.group, device_type)


@functools.lru_cache(2)
def _weight_mesh(tensor: "dist.ProcessGroup", replicas: "dist.ProcessGroup", device_type: str) -> DeviceMesh:
    table = torch.arange(tensor.size() * replicas.size(), device="cpu").view(-1, tensor.size()).T
    return DeviceMesh.from_group([tensor, replicas], device_type, table, mesh_dim_names=("tensor", "replicas"))
