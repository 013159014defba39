"""A device's memory: how much is left, how much this process has used, and how freed memory is returned."""

import ctypes
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

GIB = 2**30
# The share of free memory that a plan may count on. The rest is for fragmentation and for what the trace cannot see.
USABLE = 0.92
# For cgroup v2 and v1: the folder, the file with the limit, and the memory.stat keys of unreclaimable memory.
_CGROUPS = {
    "": (Path("/sys/fs/cgroup"), "memory.max", ("anon", "shmem")),
    "memory": (Path("/sys/fs/cgroup/memory"), "memory.limit_in_bytes", ("total_rss", "total_shmem")),
}
HEAP_TENSOR = 2**25  # bytes of the largest tensor that glibc puts in the heap
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_EXPANDABLE = "expandable_segments"
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING")
_GPU_FULL = re.compile(r"(CUDA|Cuda|HIP).*out of memory|CU(BLAS|DNN|SOLVER)_STATUS_\w*ALLOC(ATION)?_FAILED")


def free_memory(device: torch.device) -> int:
    """Bytes that this process can still allocate on `device`."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return min(psutil.virtual_memory().available, _left_in_container()) // local_ranks()


def usable_memory(device: torch.device) -> float:
    return USABLE * free_memory(device)


def process_limit(name: str) -> int:
    """The limit that `ulimit` sets on a resource such as "RLIMIT_AS", or `sys.maxsize` if there is none."""
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    limit, _ = resource.getrlimit(getattr(resource, name))
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def local_ranks() -> int:
    """The number of ranks that share this machine's memory and disks."""
    count = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, int(count)) if count.isdecimal() else 1


def _left_in_container() -> int:
    """Bytes left under this process's cgroup memory limits. The file cache counts as free.

    A container or a Slurm job is killed at its limit, however much RAM the machine has free.
    """
    left = sys.maxsize
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            if controller in _CGROUPS:
                root, limit, held = _CGROUPS[controller]
                for folder in (root / x.relative_to("/") for x in (Path(group), *Path(group).parents)):
                    with suppress(OSError, ValueError, KeyError):  # the file holds "max" if there is no limit
                        used = dict(each.split() for each in (folder / "memory.stat").read_text().splitlines())
                        left = min(left, int((folder / limit).read_text()) - sum(int(used[x]) for x in held))
    return max(left, 0)


def peak_memory(device: torch.device) -> int:
    """Peak bytes of allocated tensors on a GPU; the whole process's peak resident size on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    # Linux's getrusage also counts the parent that this process was started from.
    status = Path("/proc/self/status")
    if status.exists() and (peak := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return int(peak[1]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Move `tensor` to `device` without blocking. An ordinary copy from the CPU would wait for all queued GPU work."""
    return tensor.to(device, non_blocking=tensor.is_cpu)


def is_out_of_memory(error: BaseException) -> bool:
    return is_host_full(error) or is_gpu_full(error)


def is_host_full(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error))


def is_gpu_full(error: BaseException) -> bool:
    """Whether `error` means that the GPU is out of memory.

    Only PyTorch's allocator raises OutOfMemoryError. The driver and libraries such as cuBLAS raise a RuntimeError,
    which is recognised by its text.
    """
    is_reported = isinstance(error, RuntimeError) and bool(_GPU_FULL.search(str(error)))
    return is_reported or isinstance(error, torch.OutOfMemoryError)


@contextmanager
def unfragmented(device: torch.device, frugal: bool = True) -> Iterator[None]:
    """Set the device's allocator so that freed memory can be used again for a tensor of another size."""
    with _expandable_segments(device) if device.type == "cuda" else _mapped_tensors(frugal):
        yield


@contextmanager
def _mapped_tensors(frugal: bool) -> Iterator[None]:
    """Tune glibc's malloc for CPU tensors.

    With `frugal`, each tensor of 1 MiB or more gets its own mmap, so freeing it returns the memory to the system.
    Otherwise tensors of up to 32 MiB share the heap, which never shrinks but is reused without page faults. The setting
    affects the whole process, so on exit it is set to the values that glibc would reach by itself.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_TRIM_THRESHOLD, 2**26 if frugal else -1)
    mallopt(_M_MMAP_THRESHOLD, 2**20 if frugal else HEAP_TENSOR)
    try:
        yield
    finally:
        mallopt(_M_TRIM_THRESHOLD, 2**26)
        mallopt(_M_MMAP_THRESHOLD, HEAP_TENSOR)


@contextmanager
def _expandable_segments(device: torch.device) -> Iterator[None]:
    """Turn on the CUDA allocator's expandable segments, where they work and the user has not configured it.

    Without them, rows of varying length leave gigabytes reserved in fragments that are too small to reuse. They need
    the driver's virtual memory API. Virtual GPUs lack it, and under WSL2 it fails only after a while.
    """
    is_supported = sys.platform == "linux" and "microsoft" not in platform.release().lower() and not torch.version.hip
    if not is_supported or _is_allocator_configured():
        yield
        return
    torch.cuda.empty_cache()
    torch._C._accelerator_setAllocatorSettings(f"{_EXPANDABLE}:True")
    try:
        torch.zeros(2**22, device=device)
        torch.cuda.synchronize(device)
    except RuntimeError:
        torch._C._accelerator_setAllocatorSettings(f"{_EXPANDABLE}:False")
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(f"{_EXPANDABLE}:False")


def _is_allocator_configured() -> bool:
    # torch 2.11 has no function that reads the allocator settings which a program has made.
    in_program = getattr(torch._C, "_accelerator_getAllocatorSettings", str)() not in ("", f"{_EXPANDABLE}:False")
    in_environment = any(os.environ.get(name) for name in _ALLOCATOR_VARIABLES)
    return in_program or in_environment or torch.cuda.get_allocator_backend() != "native"
