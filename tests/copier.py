"""A stand-in for a GPU's copy stream, under which any mistake of ordering gives NaN."""

import ctypes
from collections import deque

import torch

from longspan.engine.offload.copy_stream import Copier


class DelayedCopier(Copier):
    """A copy runs only when someone waits for it or for a later one. Until then its target is poison.

    It also fails if a copy's source was changed or freed meanwhile, as a GPU's allocator would allow.
    """

    has_host = True
    made = 0  # copies, by all instances
    most_pending = 0

    def __init__(self, device):
        super().__init__(torch.device("cpu"))
        self.pending, self.done, self.host = deque(), 0, set()

    def host_buffer(self, size):
        buffer = torch.full((size,), 255, dtype=torch.uint8)  # all ones are NaN in every float format
        self.host.add(buffer.untyped_storage().data_ptr())
        return buffer

    def copy(self, target, source):
        if not self._is_host(target):
            target.fill_(255)
        before = None if self._is_host(source) else source.clone()
        storages = [torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage()) for x in (target, source)]
        # Aliases that do not keep the memory alive, as a queued kernel's pointers do not.
        self.pending.append((*map(_pointer, (target, source)), before, storages))
        number = self.done + len(self.pending)
        DelayedCopier.made += 1
        DelayedCopier.most_pending = max(DelayedCopier.most_pending, len(self.pending))
        return lambda: self._run_to(number)

    def _run_to(self, number):
        while self.done < number:
            target, source, before, storages = self.pending.popleft()
            assert not any(storage.expired() for storage in storages), "freed before its copy ended"
            assert before is None or torch.equal(before, source), "written to before its copy ended"
            target.copy_(source)
            self.done += 1

    def _is_host(self, tensor):
        return tensor.untyped_storage().data_ptr() in self.host


def _pointer(tensor):
    return torch.frombuffer((ctypes.c_uint8 * len(tensor)).from_address(tensor.data_ptr()), dtype=torch.uint8)
