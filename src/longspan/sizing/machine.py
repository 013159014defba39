"""The memory that one rank may use. It is set by flags, detected, or assumed for a GPU that this machine lacks."""

import math
import re
from typing import NamedTuple

import psutil
import torch

from longspan.engine.offload.disk import free_space, offload_folder
from longspan.options.schema import LengthOptions, WorkloadOptions
from longspan.options.value_types import to_bytes
from longspan.utils.cards import CARDS, Card, find_card
from longspan.utils.devices import GIB, USABLE, free_memory, local_ranks
from longspan.utils.notices import notify

# The flag that tells a plan how large each resource is.
FLAGS = {"device": "--device_memory", "host": "--host_memory", "disk": "--offload_dir"}
_CONTEXT = 0.75 * GIB  # the GPU memory that the CUDA context and cuBLAS's buffers take
# NCCL's buffers for each other GPU in the machine, and for each extra process group. Users report 4.3 GB on 8 H100s.
_NCCL = 0.6 * GIB
GPUS_EACH = 8  # the number of GPUs that one machine is assumed to have
_ASSUMED_GPU = 80 * GIB
_HOST_PROCESS = 4 * GIB  # the CPU memory that a GPU rank needs, not counting what it offloads
# On a CPU, the memory that training adds to the process besides tensors: library code and the maths libraries' buffers.
_RUNTIME = 50 * 2**20


class Machine(NamedTuple):
    is_here: bool  # false when planning for a GPU that this machine does not have
    capacity: float  # the device's memory in bytes, before any deductions
    usable: float  # the part of `capacity` that the run's peak may use
    process: float  # on a CPU, the memory that the process uses besides tensors
    host: float  # the CPU memory that one GPU rank may use; 0 when the device itself is a CPU
    disk: float
    notes: dict[str, str]  # where the device's, the host's and the disk's figures come from
    unchecked: tuple[str, ...] = ()  # which of "device", "host" and "disk" have an unknown size
    ranks: int = 1  # how many ranks share the host and the disk
    context: float = 0  # bytes deducted from `capacity` for the CUDA context
    nccl: float = 0  # bytes deducted from `capacity` for NCCL's buffers
    card: Card | None = None  # the GPU's data sheet, if it is known

    def with_nccl(self, size: float) -> "Machine":
        return self._replace(nccl=size, usable=self.usable + USABLE * (self.nccl - size)) if self.host else self

    def known(self) -> "Machine":
        """Return this machine with no room on a host or disk of unknown size.

        Such a host keeps 1 byte, because `host == 0` means that the device is a CPU.
        """
        return self._replace(
            host=1 if "host" in self.unchecked else self.host, disk=0 if "disk" in self.unchecked else self.disk
        )

    def whole(self, resource: str, size: float) -> float:
        """Return the size that a device, host or disk must have for each rank to get `size` usable bytes of it."""
        if resource == "device":
            return size / USABLE + (_CONTEXT + self.nccl if self.host else 0)
        return (size + (_HOST_PROCESS if resource == "host" else 0)) * self.ranks / USABLE

    def deductions(self, resource: str) -> str:
        """Describe what is deducted from a resource's size to get its usable part, such as "less 8% of headroom"."""
        taken = [f"{1 - USABLE:.0%} of headroom"]
        fixed = [f"{x / GIB:.3g} GiB for {name}" for name, x in (("CUDA", self.context), ("NCCL", self.nccl)) if x]
        if resource == "device" and fixed:
            taken.insert(0, ", ".join(fixed))
        if resource == "host":
            taken.append(f"{_HOST_PROCESS / GIB:g} GiB for {'the' if self.ranks == 1 else 'each'} process")
        shared = f", shared by {self.ranks} ranks" if resource != "device" and self.ranks > 1 else ""
        return f"less {' and '.join(taken)}{shared}"


def nccl_allowance(options: WorkloadOptions, ranks: int) -> float:
    """Bytes that NCCL is expected to take of each GPU, outside PyTorch's allocator, in a job of so many `ranks`."""
    sequence, tensor = options.sequence_parallel_size, options.tp_size
    further = {("data and sequence", ranks // tensor), ("data and sequence", sequence), ("tensor", tensor)}
    return _NCCL * (min(ranks, GPUS_EACH) - 1 + sum(1 < size < ranks for _, size in further))


def survey(
    options: LengthOptions, device: torch.device, ranks: int, nccl: float = 0, card: Card | None = None
) -> Machine:
    """Measure or assume the memory of a machine that `ranks` ranks share.

    Call this before the weights load, so that whatever is free now is free for the run. `nccl` is the bytes that NCCL
    has already taken. `card` is the GPU to plan for when this machine does not have it.
    """
    is_here = device.type == "cpu" or device.index is not None
    given_device, given_host = (x and to_bytes(x) for x in (options.device_memory, options.host_memory))
    free_host = free_memory(torch.device("cpu")) * local_ranks()
    folder = offload_folder(options.offload_dir)
    disk = free_space(folder) * USABLE / ranks if is_here or options.offload_dir else math.inf
    notes = {
        "device": "set by device_memory" if given_device else "free now" if is_here else "assumed: set --gpu",
        "host": "set by host_memory" if given_host else "free now" if is_here else "not checked: set --host_memory",
        "disk": f"free in {folder}" if disk < math.inf else "not checked: set --offload_dir",
    }
    if device.type == "cpu":
        resident = psutil.Process().memory_info().rss
        # Under a launcher every rank already holds as much as this one. Before it, only this process does.
        capacity = given_device or (free_host + resident * local_ranks()) / ranks
        return Machine(True, capacity, capacity * USABLE, resident + _RUNTIME, 0, disk, notes, (), ranks)

    if card and not given_device:
        notes["device"] = card.name
    if is_here and not given_device:
        capacity, context, nccl = free_memory(device), 0.0, 0
    else:
        capacity, context = given_device or (card.gib * GIB if card else _ASSUMED_GPU), _CONTEXT
    usable = (capacity - context - nccl) * USABLE
    if is_here and (key := find_card(torch.cuda.get_device_name(device))):
        card = CARDS[key]
    host = max((given_host or (free_host if is_here else math.inf)) * USABLE / ranks - _HOST_PROCESS, 1)
    given = {"device": given_device or card, "host": given_host, "disk": options.offload_dir}
    unchecked = tuple(name for name in given if not (is_here or given[name]))
    return Machine(is_here, capacity, usable, 0, host, disk, notes, unchecked, ranks, context, nccl, card)


def notify_overstated_memory(machine: Machine, device: torch.device) -> None:
    """Give a note if --device_memory exceeds the GPU's free memory.

    The value is still used, because overstating it is how a user tries a run that would otherwise be refused.
    """
    if machine.is_here and machine.context and machine.usable > (free := free_memory(device)):
        notify(
            f"With this --device_memory the run plans for up to {machine.usable / GIB:.1f} GiB, and only "
            f"{free / GIB:.1f} GiB of the GPU is free. If it runs out of memory, leave out --device_memory."
        )


def notify_decimal_units(options: LengthOptions, device: torch.device) -> None:
    """Give a note for a size such as 24GB, because memory that is sold as 24 GB usually has 24 GiB, which is more."""
    sizes = {"device_memory": options.device_memory, "host_memory": device.type != "cpu" and options.host_memory}
    for name, size in sizes.items():
        if size and (decimal := re.fullmatch(r"\s*([\d.]+)\s*([MGT])B?\s*", size, re.IGNORECASE)):
            number, prefix = decimal[1], decimal[2].upper()
            binary = f"{number}{prefix}iB"
            notify(
                f"--{name} {size} is {to_bytes(size) / GIB:,.2f} GiB, which is "
                f"{(to_bytes(binary) - to_bytes(size)) / GIB:,.2f} GiB less than {binary}. "
                f"Memory that is sold as {number} {prefix}B is usually {binary}: if yours is, write {binary}."
            )
