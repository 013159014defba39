"""Copies between a device and the host that run beside the computation. The only file that names CUDA streams."""

from collections.abc import Callable
from itertools import takewhile

import torch
from torch import Tensor

from longspan.utils.devices import free_memory, is_gpu_full
from longspan.utils.notices import notify

# Orders all later computation after a copy. Until then neither of its tensors may be touched or let go.
Wait = Callable[[], object]

_PROBE = 2**26


class Copier:
    """For a device whose memory is the host's: a copy is done when it returns."""

    has_host = False  # whether the host's memory is other than the device's

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def host_buffer(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu")

    def copy(self, target: Tensor, source: Tensor) -> Wait:
        """Copies run in order, each after the computation that was queued before it."""
        target.copy_(source)
        return lambda: None

    def for_thread(self) -> Callable[[Tensor, Tensor], object]:
        """A copy function for another thread. It follows the computation queued so far, and returns when done."""
        return Tensor.copy_


class StreamCopier(Copier):
    """A GPU's copy stream. `copy` and its `Wait` order the two streams by events, and never hold up the host."""

    has_host = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)
        self._can_pin = True

    def host_buffer(self, size: int) -> Tensor:
        """PyTorch keeps freed pinned buffers and hands them out again, so only a run's first steps pin memory."""
        buffer = _pinned(size) if self._can_pin else None
        self._can_pin = buffer is not None
        return super().host_buffer(size) if buffer is None else buffer

    def copy(self, target: Tensor, source: Tensor) -> Wait:
        # Also before a read: its target may be memory that queued kernels have yet to finish with.
        done = self._enqueue(self._computed(), target, source)
        return lambda: torch.cuda.current_stream(self.device).wait_event(done)

    def for_thread(self) -> Callable[[Tensor, Tensor], object]:
        ready = self._computed()
        return lambda target, source: self._enqueue(ready, target, source).synchronize()

    def _computed(self) -> torch.cuda.Event:
        return torch.cuda.current_stream(self.device).record_event()

    def _enqueue(self, ready: torch.cuda.Event, target: Tensor, source: Tensor) -> torch.cuda.Event:
        self._stream.wait_event(ready)
        # A new thread is on device 0, and leaving the stream would open a context there.
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        return self._stream.record_event()


def can_pin(size: int) -> bool:
    """For a library that pins `size` bytes by itself, and would fail in the middle of a step."""
    size = int(
        min(size, free_memory(torch.device("cpu")) / 2)
    )  # beyond its memory the system kills, and does not refuse
    buffers = list(takewhile(torch.is_tensor, (_pinned(_PROBE) for _ in range(0, size, _PROBE))))
    is_enough = len(buffers) * _PROBE >= size
    buffers.clear()
    torch._C._host_emptyCache()
    return is_enough


def _pinned(size: int) -> Tensor | None:
    """The driver reports its limit, which under WSL2 can be below 1 GiB, as if the GPU were full."""
    try:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    except RuntimeError as error:
        if not is_gpu_full(error) and "invalid argument" not in str(error):
            raise
    notify(
        "This system allows no more pinned memory (WSL2 allows little). Offloading goes on in ordinary host memory, "
        "whose copies hold up the computation."
    )
    return None


def copier_for(device: torch.device) -> Copier:
    return StreamCopier(device) if device.type == "cuda" else Copier(device)
