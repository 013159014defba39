"""Copies between a GPU and CPU memory that overlap with computation."""

from collections.abc import Callable
from itertools import takewhile

import torch
from torch import Tensor

from longspan.utils.devices import free_memory, is_gpu_full
from longspan.utils.notices import notify

# Calling a copy's `Wait` makes all later computation wait for that copy. Until then, do not use or free the copy's
# source or target.
Wait = Callable[[], object]

_PROBE = 2**26


class Copier:
    """The copier for a CPU device, where every copy is synchronous. `StreamCopier` is the GPU version."""

    has_host = False  # whether CPU memory is separate from the device's memory

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def host_buffer(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu")

    def copy(self, target: Tensor, source: Tensor) -> Wait:
        """Start copying `source` to `target`. Copies run in order, each after the computation queued before it."""
        target.copy_(source)
        return lambda: None

    def for_thread(self) -> Callable[[Tensor, Tensor], object]:
        """Return a blocking copy function for another thread. Its copies run after the computation queued so far."""
        return Tensor.copy_


class StreamCopier(Copier):
    """Copies on a separate CUDA stream. Events synchronise it with the compute stream, so the CPU never waits."""

    has_host = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)
        self._can_pin = True

    def host_buffer(self, size: int) -> Tensor:
        """Allocate `size` bytes of CPU memory, pinned if possible.

        PyTorch reuses freed pinned buffers, so only a run's first steps pay for pinning.
        """
        buffer = _pinned(size) if self._can_pin else None
        self._can_pin = buffer is not None
        return super().host_buffer(size) if buffer is None else buffer

    def copy(self, target: Tensor, source: Tensor) -> Wait:
        # A copy to the GPU must also wait for queued kernels, because they may still be using the target's memory.
        done = self._enqueue(self._computed(), target, source)
        return lambda: torch.cuda.current_stream(self.device).wait_event(done)

    def for_thread(self) -> Callable[[Tensor, Tensor], object]:
        ready = self._computed()
        return lambda target, source: self._enqueue(ready, target, source).synchronize()

    def _computed(self) -> torch.cuda.Event:
        return torch.cuda.current_stream(self.device).record_event()

    def _enqueue(self, ready: torch.cuda.Event, target: Tensor, source: Tensor) -> torch.cuda.Event:
        self._stream.wait_event(ready)
        # Select the device first. A new thread defaults to GPU 0, and leaving the stream would create a CUDA context
        # there.
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        return self._stream.record_event()


def can_pin(size: int) -> bool:
    """Test whether `size` bytes can be pinned, before a library tries that in the middle of a step and fails."""
    # Try at most half the free RAM. Running out of RAM would kill the process instead of raising an error.
    size = int(min(size, free_memory(torch.device("cpu")) / 2))
    buffers = list(takewhile(torch.is_tensor, (_pinned(_PROBE) for _ in range(0, size, _PROBE))))
    is_enough = len(buffers) * _PROBE >= size
    buffers.clear()
    torch._C._host_emptyCache()
    return is_enough


def _pinned(size: int) -> Tensor | None:
    """Return a pinned buffer of `size` bytes, or None with a note if the system's limit on pinned memory is reached.

    Under WSL2 the limit can be below 1 GiB. The driver reports it with the same error as a full GPU.
    """
    try:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    except RuntimeError as error:
        if not is_gpu_full(error) and "invalid argument" not in str(error):
            raise
    notify(
        "This system allows no more pinned memory (WSL2 allows little). Offloading continues in ordinary CPU memory. "
        "That is slower, because the GPU waits for each copy."
    )
    return None


def copier_for(device: torch.device) -> Copier:
    return StreamCopier(device) if device.type == "cuda" else Copier(device)
