"""What blockwise attention needs from a kernel."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Runs(NamedTuple):
    """Documents that follow each other, by where each begins and the last ends among the queries and among the keys.

    A document's last query is at its last key. Each query sees the keys up to its own, and `window` of them at most.
    """

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    window: int | None


Causal = Any  # a bool, or `Runs` for a kernel that takes them


class Kernel(ABC):
    """Attention of some queries to one block of keys. K/V may have fewer heads than the queries.

    A causal block is always square, because kernels disagree on where the diagonal of any other shape lies.
    No block is empty, and the last stride of every tensor is 1.
    """

    name: str
    # The most queries or keys in one call. CUDA's backward allocates dK and dV for a block at query-head width.
    block_size = 16384
    takes_runs = False  # whether `causal` may be `Runs`, which saves a call for each document and each window's length

    def accepts(self, q: Tensor, k: Tensor, v: Tensor) -> bool:
        """Whether the kernel claims to run this device, dtype and head shape."""
        return True

    def query_blocks(self, count: int, most: int) -> list[int]:
        """The sizes, up to `most`, into which a document's `count` queries are cut."""
        return _cut_into(count, most)

    def key_blocks(self, count: int, queries: int) -> list[int]:
        """The sizes into which `count` earlier keys are cut, for a block of `queries`."""
        return _cut_into(count, self.block_size)

    def wants_alone(self, queries: int) -> bool:
        """Whether a packed document with so many queries gets calls of its own, and not a part of `Runs`."""
        return False

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: Causal, scale: float) -> tuple[Tensor, Tensor]:
        """The output and LSE over this block alone."""

    @abstractmethod
    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: Causal, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """This block's share of dQ, and its dK and dV, given the output and LSE over *all* blocks."""


def _cut_into(count: int, size: int) -> list[int]:
    return [min(size, count - start) for start in range(0, count, size)]


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are added up: fp32 at least."""
    return torch.promote_types(dtype, torch.float32)


def to_batched(*tensors: Tensor) -> list[Tensor]:
    """[tokens, heads, ...] as the [1, heads, tokens, ...] views that PyTorch's attention ops take."""
    return [tensor.unsqueeze(0).transpose(1, 2) for tensor in tensors]


def from_batched(tensor: Tensor) -> Tensor:
    """The inverse of `to_batched`."""
    return tensor.transpose(1, 2).squeeze(0)


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`. On a GPU, torch 2.13 would give an inner size of 1 to Triton, which needs a C compiler."""
    return left * right if left.shape[-1] == 1 else left @ right
