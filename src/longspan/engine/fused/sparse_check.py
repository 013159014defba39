"""Decide whether sparse attention runs on the fused kernels of `attention/sparse_fused.py`.

These must match plain PyTorch on this device, with the model's head shapes, and must not be slower.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from longspan.attention.blockwise import Page
from longspan.attention.check import Heads, sample
from longspan.attention.kernel import Kernel, sum_dtype
from longspan.attention.sparse import Queries, SparseKernel
from longspan.attention.sparse_fused import WIDEST, FusedSparseKernel
from longspan.engine.fused.checking import FusedChoice, Race, checking_on, own_kernel_choice, race
from longspan.engine.hf.indexer import is_indexed, key_budget
from longspan.engine.hf.structure import sizes_of

_KV_HEADS = 4  # the most that are tried. More would only take more memory: all K/V heads are computed alike
_FEW = 83, 19, 7  # queries, keys selected by each, and keys for each one selected. None is a multiple of a block
_TIMED_SPARSITY = 16  # the kernels are timed where a query selects one key in so many: at 32,768 of a budget of 2,048


class ChosenSparseKernel(SparseKernel):
    """Runs the fused kernels for the head shapes at which they pass their check, and plain PyTorch for others.

    With several ranks, the heads that attention gets are not those of the model's configuration.
    """

    def __init__(self, config: PreTrainedConfig, attn_impl: str | Kernel) -> None:
        self._config, self._attn_impl = config, attn_impl

    def add_page(self, queries: Queries, page: Page, out: Tensor) -> None:
        self._kernel(queries.q, page).add_page(queries, page, out)

    def add_page_gradients(self, queries: Queries, page: Page, grad: Tensor, expected: Tensor, dq: Tensor) -> None:
        self._kernel(queries.q, page).add_page_gradients(queries, page, grad, expected, dq)

    def _kernel(self, q: Tensor, page: Page) -> SparseKernel:
        heads, budget = Heads(q.device, q.dtype, q.shape[1], *page.k.shape[1:]), key_budget(self._config)
        return FusedSparseKernel() if _choose(self._attn_impl, heads, budget).is_on else SparseKernel()


def choose_sparse(
    config: PreTrainedConfig, attn_impl: str, device: torch.device, dtype: torch.dtype
) -> FusedChoice | None:
    """Decide for a language model that computes in `dtype`. Return None if it has no sparse attention."""
    if not is_indexed(config):
        return None
    return _choose(attn_impl, Heads(device, dtype, *sizes_of(config)[:3]), key_budget(config))


def _choose(attn_impl: str | Kernel, heads: Heads, budget: int) -> FusedChoice:
    if attn_impl == "eager":
        return FusedChoice(False, "set by attn_impl")
    if heads.dim > WIDEST:
        return FusedChoice(False, f"auto: the fused kernels take heads of at most {WIDEST} channels")
    kv_heads = min(heads.kv_heads, _KV_HEADS)
    tried = heads._replace(query_heads=heads.query_heads // heads.kv_heads * kv_heads, kv_heads=kv_heads)
    return own_kernel_choice("sparse-attention", *heads[:2], functools.partial(race_sparse, tried, budget))


@functools.cache
def race_sparse(heads: Heads, budget: int, sparsity: int = _TIMED_SPARSITY) -> Race:
    """Check the kernels on a few queries. Then check and time them on `budget` queries, with as many keys for each."""
    with checking_on(heads.device):
        few, many = _run_on(heads, *_FEW), _run_on(heads, budget, budget, sparsity)
        return race(FusedSparseKernel(), SparseKernel(), few, many, heads.dtype)


def _run_on(heads: Heads, queries: int, budget: int, sparsity: int) -> Callable[[SparseKernel], list[Tensor]]:
    """Return a function that runs a kernel on a random selection from two pages, and returns all its results."""
    generator = torch.Generator(heads.device).manual_seed(1)
    draw = functools.partial(torch.randint, size=(queries, budget), generator=generator, device=heads.device)
    selection = (draw(sparsity) + sparsity * torch.arange(budget, device=heads.device)).int()
    selection[:, 1:].masked_fill_(draw(16)[:, 1:] == 0, -1)
    grad, q, k, v = sample(heads, queries, sparsity * budget)
    scale, edge = 1.3 * heads.dim**-0.5, len(k) // 3  # not the default scale, so that a kernel which ignores it fails

    def run(kernel: SparseKernel) -> list[Tensor]:
        dk, dv = (torch.zeros_like(x, dtype=sum_dtype(x.dtype)) for x in (k, v))
        pages = [Page(edge, *(x[edge:] for x in (k, v, dk, dv))), Page(0, *(x[:edge] for x in (k, v, dk, dv)))]
        out, lse = kernel.attend(q, pages, selection, scale)
        return [out, lse, kernel.attend_backward(grad, q, pages, out, lse, selection, scale), dk, dv]

    return run
