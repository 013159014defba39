"""Stand-ins for kernels that cannot run on fake tensors. Each allocates like its kernel, and computes nothing."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from longspan.attention.blockwise import Page
from longspan.attention.kernel import Causal, Kernel, sum_dtype
from longspan.attention.sparse import Block, Queries, SparseKernel, is_gathered
from longspan.attention.sparse_fused import LISTS_BYTES
from longspan.engine.fused.inplace_ops import plain_swiglu
from longspan.engine.fused.liger import gated_norm
from longspan.engine.fused.routes import FusedRoutes, Routes
from longspan.engine.hf.indexer import key_budget
from longspan.engine.hf.structure import sizes_of
from longspan.engine.planner.meter import Meter, Work

SPARSE_BYTES = 16  # the most bytes that sparse attention or its indexer needs per element of its workspace


class FusedAttention(Kernel):
    """Allocates what a fused attention kernel would, including the internal workspace that a trace cannot see."""

    name = "traced"

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu, self.flops = on_gpu, 0.0

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: Causal, scale: float) -> tuple[Tensor, Tensor]:
        self.flops += (2 if causal else 4) * q.numel() * len(k)
        return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=sum_dtype(q.dtype))

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: Causal, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        self.flops += (5 if causal else 10) * q.numel() * len(k)
        # FlashAttention sums dQ in fp32, and allocates dK and dV with as many heads as the queries.
        _workspace = q.new_empty(2 * len(q) + 2 * len(k) if self._on_gpu else 0, *q.shape[1:])
        return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def indexer_heads(config: PreTrainedConfig) -> int:
    """How many scores the indexer forms for a query and a key. It may score several keys as one."""
    heads = getattr(config, "indexer_n_heads", None) or getattr(config, "index_n_heads", 1)
    return -(-heads // (getattr(config, "indexer_compress_ratio", None) or 1))


def sparse_scores(config: PreTrainedConfig, device_type: str, queries: int, keys: int) -> int | None:
    """The most scores that sparse attention or its indexer computes for one tile of `queries`.

    Returns None if the row is long enough that the fixed workspace size applies instead.
    """
    sizes = sizes_of(config)
    rest = keys % queries  # the last tile is short, and the one before it does not see its keys
    pairs = max(queries * (keys - rest), rest * keys)
    scores = pairs * max(sizes.heads, indexer_heads(config))
    gathers = is_gathered(keys, sizes.heads, key_budget(config), sizes.kv_heads)
    return None if gathers or scores > SparseKernel().workspace(device_type) else scores


class SparseAttention(SparseKernel):
    """A stand-in for sparse attention. Block sizes depend on data that a trace lacks, so it allocates the largest."""

    def __init__(self, device_type: str, scores: int | None, is_fused: bool) -> None:
        """`scores` is from `sparse_scores`."""
        self._elements, self._scores, self._is_fused = super().workspace(device_type), scores, is_fused

    def workspace(self, device_type: str) -> int:
        return self._elements

    def add_page_gradients(self, queries: Queries, page: Page, grad: Tensor, expected: Tensor, dq: Tensor) -> None:
        """The fused kernels lower only this pass's memory. In the forward pass the indexer needs as much as ever."""
        if self._is_fused:
            dq.new_empty(min(LISTS_BYTES, self._scores or LISTS_BYTES), dtype=torch.uint8)
        else:
            super().add_page_gradients(queries, page, grad, expected, dq)

    def blocks(self, q: Tensor, page: Page, selection: Tensor) -> Iterator[Block]:
        size = SPARSE_BYTES * max(self._elements, selection.shape[1] * page.k[0].numel())
        if self._scores:  # one block: its weights and their gradient in fp32, a rounded copy, and its mask
            size = self._scores * (8 + q.itemsize % 4) + self._scores // q.shape[1]
        q.new_empty(size + SPARSE_BYTES * selection.numel(), dtype=torch.uint8)
        yield from ()


class PlainExperts(Routes):
    """A stand-in that gives every slot to the first expert, which takes the same memory and FLOPs."""

    def _multiplied(self, x: Tensor, weight: Tensor) -> Tensor:
        return x @ weight[0]


class FusedExperts(FusedRoutes):
    """A stand-in that launches nothing, and tells `meter` what work the kernels would do."""

    def __init__(self, meter: Meter, chosen: Tensor, experts: int, graph_only: bool) -> None:
        super().__init__(chosen, experts, graph_only)
        self._meter = meter

    def launch(self, name: str, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        flops = 2 * len(self.order) * constants["INPUTS"] * constants["OUTPUTS"]
        self._meter.add(Work.of_product(flops, sum(x.nbytes for x in arguments[:3])))


def fused_norm(module: Any, x: Tensor) -> Tensor:
    """A stand-in for Liger's norm. Like the real one, it is used only if `x` has the weight's dtype."""
    return _Norm.apply(x, module.weight) if x.dtype == module.weight.dtype else type(module).forward(module, x)


def fused_gated_norm(module: Any, x: Tensor, gate: Tensor) -> Tensor:
    """A stand-in for linear attention's gated norm on Liger's kernels."""
    return gated_norm(module, lambda x, weight, _: _Norm.apply(x, weight), plain_swiglu, x, gate)


class _Norm(torch.autograd.Function):
    """Saves its input uncopied, as Liger does.

    The stock norm saves an fp32 copy, and its result if the weight trains.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        x = x.contiguous()
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        grad, weight = grad.contiguous(), ctx.saved_tensors[1]
        return torch.empty_like(grad), torch.empty_like(weight) if ctx.needs_input_grad[1] else None


def fused_cross_entropy(logits: Tensor, targets: Tensor, _: Tensor | None) -> tuple[Tensor, Tensor]:
    """A stand-in for Liger's loss, which writes the gradient over the logits and so allocates no copy of them."""
    return logits.new_empty(len(targets), dtype=torch.float32), torch.empty_like(targets)
