"""The memory that one rank may count on: given, detected, or assumed for a GPU that is not here."""

import math
from typing import NamedTuple

import psutil
import torch

from longspan.devices import GIB, USABLE, free_memory, local_ranks
from longspan.engine.offload.disk import free_space, offload_folder
from longspan.options.schema import LengthOptions
from longspan.options.value_types import to_bytes

_CONTEXT = 0.75 * GIB  # of CUDA, with cuBLAS's and NCCL's buffers
_ASSUMED_GPU = 80 * GIB
_HOST_PROCESS = 4 * GIB  # what a rank on a GPU needs of the host besides what it offloads
# On a CPU, what training adds to the process besides tensors: more of the libraries' code, and the maths' own buffers.
_RUNTIME = 50 * 2**20


class Machine(NamedTuple):
    is_here: bool
    capacity: float  # of the device, as the user thinks of it
    usable: float  # of that, what the device's peak may reach
    process: float  # on a CPU, what the process holds besides tensors
    host: float  # 0 on a CPU
    disk: float
    notes: dict[str, str]  # where the device's, the host's and the disk's figures come from


def survey(options: LengthOptions, device: torch.device, ranks: int) -> Machine:
    """`ranks` share the machine. It is called before weights load, so what is free now is free for the run."""
    is_here = device.type == "cpu" or torch.cuda.is_available()
    given_device, given_host = (x and to_bytes(x) for x in (options.device_memory, options.host_memory))
    free_host = free_memory(torch.device("cpu")) * local_ranks()
    folder = offload_folder(options.offload_dir)
    disk = free_space(folder) * USABLE / ranks if is_here or options.offload_dir else math.inf
    notes = {
        "device": "set by device_memory" if given_device else "free now" if is_here else "assumed: set --device_memory",
        "host": "set by host_memory" if given_host else "free now" if is_here else "set --host_memory to check it",
        "disk": f"free in {folder}" if disk < math.inf else "set --offload_dir to check it",
    }
    if device.type == "cpu":
        resident = psutil.Process().memory_info().rss
        # Under a launcher every rank already holds as much as this one. Before it, only this process does.
        capacity = given_device or (free_host + resident * local_ranks()) / ranks
        return Machine(True, capacity, capacity * USABLE, resident + _RUNTIME, 0, disk, notes)

    if given_device or not is_here:
        capacity = given_device or _ASSUMED_GPU
        usable = (capacity - _CONTEXT) * USABLE
    else:
        capacity = free_memory(device)
        usable = capacity * USABLE
    host = given_host or (free_host if is_here else math.inf)
    return Machine(is_here, capacity, usable, 0, max(host * USABLE / ranks - _HOST_PROCESS, 1), disk, notes)
