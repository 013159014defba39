"""The memory that one rank may count on: given, detected, or assumed for a GPU that is not here."""

import math
import re
from typing import NamedTuple

import psutil
import torch

from longspan.devices import GIB, USABLE, free_memory, local_ranks
from longspan.engine.offload.disk import free_space, offload_folder
from longspan.options.schema import LengthOptions
from longspan.options.value_types import to_bytes

FLAGS = {"device": "--device_memory", "host": "--host_memory", "disk": "--offload_dir"}  # that tell of each resource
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
    unchecked: tuple[str, ...] = ()  # of those three, the ones whose size is not known
    ranks: int = 1  # that share the host and the disk

    def known(self) -> "Machine":
        """Without the host and the disk if they are unchecked. A GPU's host has 1 byte at least."""
        return self._replace(
            host=1 if "host" in self.unchecked else self.host, disk=0 if "disk" in self.unchecked else self.disk
        )

    def whole(self, resource: str, size: float) -> float:
        """What a device, or a machine's host or disk, must have for a rank to use `size` bytes of it."""
        if resource == "device":
            return size / USABLE + (_CONTEXT if self.host else 0)
        return (size + (_HOST_PROCESS if resource == "host" else 0)) * self.ranks / USABLE

    def deductions(self, resource: str) -> str:
        """What lies between the size of a resource and its usable part."""
        taken = [f"{1 - USABLE:.0%} of headroom"]
        if resource == "device" and self.usable < USABLE * self.capacity:
            taken.insert(0, f"{_CONTEXT / GIB:g} GiB for CUDA")
        if resource == "host":
            taken.append(f"{_HOST_PROCESS / GIB:g} GiB for {'the' if self.ranks == 1 else 'each'} process")
        shared = f", shared by {self.ranks} ranks" if resource != "device" and self.ranks > 1 else ""
        return f"less {' and '.join(taken)}{shared}"


def survey(options: LengthOptions, device: torch.device, ranks: int) -> Machine:
    """`ranks` share the machine. It is called before weights load, so what is free now is free for the run."""
    is_here = device.type == "cpu" or torch.cuda.is_available()
    given_device, given_host = (x and to_bytes(x) for x in (options.device_memory, options.host_memory))
    free_host = free_memory(torch.device("cpu")) * local_ranks()
    folder = offload_folder(options.offload_dir)
    disk = free_space(folder) * USABLE / ranks if is_here or options.offload_dir else math.inf
    notes = {
        "device": "set by device_memory" if given_device else "free now" if is_here else "assumed: set --device_memory",
        "host": "set by host_memory" if given_host else "free now" if is_here else "not checked: set --host_memory",
        "disk": f"free in {folder}" if disk < math.inf else "not checked: set --offload_dir",
    }
    if device.type == "cpu":
        resident = psutil.Process().memory_info().rss
        # Under a launcher every rank already holds as much as this one. Before it, only this process does.
        capacity = given_device or (free_host + resident * local_ranks()) / ranks
        return Machine(True, capacity, capacity * USABLE, resident + _RUNTIME, 0, disk, notes, (), ranks)

    if given_device or not is_here:
        capacity = given_device or _ASSUMED_GPU
        usable = (capacity - _CONTEXT) * USABLE
    else:
        capacity = free_memory(device)
        usable = capacity * USABLE
    host = max((given_host or (free_host if is_here else math.inf)) * USABLE / ranks - _HOST_PROCESS, 1)
    given = {"device": given_device, "host": given_host, "disk": options.offload_dir}
    unchecked = tuple(name for name in given if not (is_here or given[name]))
    return Machine(is_here, capacity, usable, 0, host, disk, notes, unchecked, ranks)


def unit_notices(options: LengthOptions, device: torch.device) -> list[str]:
    """For sizes in powers of ten. Memory is sold in powers of two, under the same names."""
    sizes = {"device_memory": options.device_memory, "host_memory": device.type != "cpu" and options.host_memory}
    notices = []
    for name, size in sizes.items():
        if size and (decimal := re.fullmatch(r"\s*([\d.]+)\s*([MGT])B?\s*", size, re.IGNORECASE)):
            number, prefix = decimal[1], decimal[2].upper()
            binary = f"{number}{prefix}iB"
            notices.append(
                f"--{name} {size} is {to_bytes(size) / GIB:,.2f} GiB, which is "
                f"{(to_bytes(binary) - to_bytes(size)) / GIB:,.2f} GiB less than {binary}. "
                f"Memory that is sold as {number} {prefix}B is usually {binary}: if yours is, write that."
            )
    return notices
