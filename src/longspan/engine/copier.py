"""Copies between a device and the host that run beside the computation. The only file that names CUDA streams."""

from collections.abc import Callable

import torch
from torch import Tensor

# Orders all later computation after a copy. Until then neither of its tensors may be touched or let go.
Wait = Callable[[], object]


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

    def host_buffer(self, size: int) -> Tensor:
        """PyTorch keeps freed pinned buffers and hands them out again, so only a run's first steps pin memory."""
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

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


def copier_for(device: torch.device) -> Copier:
    return StreamCopier(device) if device.type == "cuda" else Copier(device)
