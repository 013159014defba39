"""What blockwise attention needs from a kernel."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Runs(NamedTuple):
    """Describes several adjacent documents for one variable-length kernel call.

    `queries` and `keys` are cumulative lengths, like FlashAttention's `cu_seqlens`: (0, 9, 50) means two documents, of
    9 and 41 tokens. A document's last query lines up with its last key. Each query sees the keys up to its own, and at
    most `window` of them.
    """

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    window: int | None


Causal = Any  # a bool, or `Runs` if the kernel has `takes_runs`


class Kernel(ABC):
    """Attention of some queries to one block of keys. K/V may have fewer heads than the queries.

    A causal block is always square, because kernels disagree on where the diagonal of any other shape lies.
    No block is empty, and the last stride of every tensor is 1.
    """

    name: str
    # The most queries or keys in one call. This bounds memory: CUDA's backward pass allocates a block's dK and dV
    # for every query head, and not just for every K/V head.
    block_size = 16384
    # Whether `causal` may be `Runs`, so that one call covers many documents or a whole sliding window.
    takes_runs = False

    def accepts(self, q: Tensor, k: Tensor, v: Tensor) -> bool:
        """Whether the kernel claims to run this device, dtype and head shape."""
        return True

    def query_blocks(self, count: int, most: int) -> list[int]:
        """Split a document's `count` queries into blocks of at most `most`, and return the blocks' sizes."""
        return _cut_into(count, most)

    def key_blocks(self, count: int, queries: int) -> list[int]:
        """Split `count` earlier keys into blocks for a call with `queries` queries, and return the blocks' sizes."""
        return _cut_into(count, self.block_size)

    def wants_alone(self, queries: int) -> bool:
        """Whether a packed document with this many queries should get separate calls, instead of joining `Runs`."""
        return False

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: Causal, scale: float) -> tuple[Tensor, Tensor]:
        """The output and LSE over this block alone."""

    @abstractmethod
    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: Causal, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return this block's contribution to dQ, and its dK and dV. `out` and `lse` must cover *all* blocks."""


def _cut_into(count: int, size: int) -> list[int]:
    return [min(size, count - start) for start in range(0, count, size)]


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are added up: fp32 at least."""
    return torch.promote_types(dtype, torch.float32)


def to_batched(*tensors: Tensor) -> list[Tensor]:
    """View [tokens, heads, ...] tensors as [1, heads, tokens, ...], the layout of PyTorch's attention ops."""
    return [tensor.unsqueeze(0).transpose(1, 2) for tensor in tensors]


def from_batched(tensor: Tensor) -> Tensor:
    """The inverse of `to_batched`."""
    return tensor.transpose(1, 2).squeeze(0)


def product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`, using a plain multiplication when the inner size is 1.

    On a GPU, torch 2.13 runs such a matmul with Triton, which needs a C compiler.
    """
    return left * right if left.shape[-1] == 1 else left @ right
