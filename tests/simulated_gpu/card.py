"""The simulated card: what it is, which a test may change, and what has happened on it."""

import ctypes
import os
from collections import Counter
from dataclasses import dataclass, field

from tests.simulated_gpu import LIBRARY_VARIABLE

library = ctypes.CDLL(os.environ[LIBRARY_VARIABLE], ctypes.RTLD_GLOBAL)  # before torch asks for CUDA's hooks
library.live_bytes.restype = library.peak_bytes.restype = library.count_waits.restype = ctypes.c_int64

import torch  # noqa: E402

# Compute capability, GiB, and the speed of cuDNN's attention over FlashAttention's.
MODELS = {"h100": ((9, 0), 80, 1.55), "rtx4090": ((8, 9), 24, 0.9), "t4": ((7, 5), 15, 0)}
UNLIMITED = 2**62

on_host, on_device = torch.ops.simulated_gpu.on_host, torch.ops.simulated_gpu.on_device
generator = torch.Generator()


@dataclass
class Card:
    name: str = ""
    capability: tuple = ()
    memory: int = 0
    cudnn_speed: float = 0
    fused_dtypes: tuple = (torch.float16, torch.bfloat16)  # with fp32 added, a test can compare to tight tolerances
    has_virtual_memory: bool = True  # which expandable segments need
    allocator_settings: str = ""
    milliseconds: float = 0  # what events read. Only attention and collectives take time
    calls: Counter = field(default_factory=Counter)  # of attention's and Triton's kernels, by name
    plans: set = field(default_factory=set)  # that cuDNN has built

    def reset(self, name=None):
        self.__init__(name or os.environ.get("SIMULATED_CARD", "h100"))
        self.capability, gib, self.cudnn_speed = MODELS[self.name]
        self.memory = int(float(os.environ.get("SIMULATED_GIB", gib)) * 2**30)
        self.limit(self.memory)
        self.limit_pinned(int(os.environ.get("SIMULATED_PINNED_BYTES", UNLIMITED)))

    def limit(self, size):
        """Allocations fail beyond `size` bytes, whatever the card says is free."""
        library.set_capacity(ctypes.c_int64(int(size)))

    def limit_pinned(self, size):
        """So many more bytes can be pinned."""
        library.set_pinned_capacity(ctypes.c_int64(size))

    @property
    def waits(self):
        """How often the host has waited for the device."""
        return library.count_waits(0)

    def wait(self):
        library.count_waits(1)


card = Card()
card.reset()
