"""Attention of new tokens to the KV cache, during generation.

On N ranks, each rank caches the K/V of every Nth token, so the cache divides evenly whatever the number of heads. Each
rank attends with all queries to its own keys, and the ranks' results are merged. A sliding-window layer has a small
cache, so every rank keeps all of it.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from longspan.attention.blockwise import (
    Images,
    Page,
    Span,
    attend,
    attend_to_past,
    in_chunks,
    merge,
    merged,
    with_sinks,
)
from longspan.attention.check import Heads
from longspan.attention.kernel import Kernel
from longspan.attention.sparse import SparseKernel
from longspan.engine.generation.kv_cache import KVCache
from longspan.engine.hf.attention_interface import AttentionRequest
from longspan.engine.offload.store import Store
from longspan.engine.tiled.attention import kernel_for
from longspan.parallel.exchange import whole_tile
from longspan.parallel.grid import Grid
from longspan.parallel.ranks import Ranks

CACHE_PAGE = 8192  # tokens


class TokenRun(NamedTuple):
    """The tokens of one forward pass. Each rank in `sharing` takes an equal slice of them, in rank order."""

    start: int
    stop: int
    sharing: Ranks
    images: Sequence[range] = ()  # runs of tokens that attend both ways in some layers; each lies in one pass

    @property
    def own(self) -> range:
        size = (self.stop - self.start) // self.sharing.size
        return range(self.start + self.sharing.rank * size, self.start + (self.sharing.rank + 1) * size)

    def whole(self, own: Tensor) -> Tensor:
        return whole_tile(self.sharing, Grid(self.sharing.size), own)


class CachedAttention:
    def __init__(self, store: Store, ranks: Ranks, attn_impl: str | Kernel, sparse: SparseKernel) -> None:
        self._store, self._ranks, self._attn_impl, self._sparse = store, ranks, attn_impl, sparse
        # Each layer's cache, and its window in tokens (None for full attention).
        self._layers: dict[nn.Module, tuple[KVCache, int | None]] = {}

    @property
    def forgets(self) -> bool:
        return any(reach for _, reach in self._layers.values())

    def attend(self, run: TokenRun, request: AttentionRequest) -> Tensor:
        if request.selection is None:
            out, lse = self._attend_to_all(run, request)
        else:
            out, lse = self._attend_to_selected(run, request, request.selection)
        return (out if request.sinks is None else with_sinks(out, lse, request.sinks)[0]).to(request.q.dtype)

    def _attend_to_all(self, run: TokenRun, request: AttentionRequest) -> tuple[Tensor, Tensor]:
        (cache, reach), q, scale = self._layer(request), request.q.contiguous(), request.scale
        kernel = self._kernel(request, is_one := run.stop - run.start == 1)
        spans = [Span(0, run.own.start, run.own.stop)]
        spans = in_chunks(spans, request.chunk) if request.chunk else spans
        first = max(spans[0].origin, run.own.start + 1 - request.window if request.window else 0)
        is_dealt = self._ranks.size > 1 and not reach
        if is_one:
            self.keep(run, request)
            out, lse = attend_to_past(kernel, q, cache.pages(first), scale)
            out, lse = self._merged(run, out, lse) if is_dealt else (out, lse)
        else:
            k, v = run.whole(request.k), run.whole(request.v)
            pages = itertools.chain([Page(run.start, k, v)], () if is_dealt else cache.pages(first))
            out, lse = attend(
                kernel, q, pages, spans, scale, request.window, images=Images(run.images, request.both_ways)
            )
            if is_dealt and run.start:
                past = self._merged(run, *attend_to_past(kernel, run.whole(q), cache.pages(), scale))
                merge(out := out.to(lse.dtype), lse, *past)
            self._append(run, request, k, v)
        return out, lse

    def _attend_to_selected(self, run: TokenRun, request: AttentionRequest, selection: Tensor) -> tuple[Tensor, Tensor]:
        self.keep(run, request)
        return self._selected(run, request, selection)

    def attend_to_cached(self, request: AttentionRequest, first: int) -> tuple[Tensor, Tensor]:
        """Return the output and LSE of all queries on the cached keys from index `first` on. Nothing is cached.

        Every rank gives the same queries.
        """
        (cache, reach), run = self._layer(request), TokenRun(0, 0, Ranks())
        if request.selection is not None:
            return self._selected(run, request, request.selection)
        found = attend_to_past(self._kernel(request, True), request.q.contiguous(), cache.pages(first), request.scale)
        return self._merged(run, *found) if self._ranks.size > 1 and not reach else found

    def _kernel(self, request: AttentionRequest, is_decoding: bool) -> Kernel:
        """Decoding uses SDPA, whose kernel spreads the keys over the GPU's multiprocessors."""
        asked, q = "sdpa" if is_decoding and self._attn_impl != "eager" else self._attn_impl, request.q
        return kernel_for(request, asked, Heads(q.device, q.dtype, q.shape[1], *request.k.shape[1:]))

    def _selected(self, run: TokenRun, request: AttentionRequest, selection: Tensor) -> tuple[Tensor, Tensor]:
        ranks, pages = self._ranks, self._layer(request)[0].pages()
        if ranks.size == 1:
            return self._sparse.attend(request.q, pages, selection, request.scale)
        selection = run.whole(selection)
        own = (selection // ranks.size).where(selection % ranks.size == ranks.rank, -1)
        return self._merged(run, *self._sparse.attend(run.whole(request.q), pages, own, request.scale))

    def keep(self, run: TokenRun, request: AttentionRequest) -> None:
        """Add the keys and values to the cache without computing attention."""
        self._append(run, request, run.whole(request.k), run.whole(request.v))

    def truncate(self, length: int) -> None:
        for cache, reach in self._layers.values():
            cache.truncate(length if reach else len(range(self._ranks.rank, length, self._ranks.size)))

    def forget(self, before: int) -> None:
        """In sliding-window layers, free the keys and values that no token from index `before` on can see."""
        for cache, reach in self._layers.values():
            if reach:
                cache.forget(before - reach)

    def _layer(self, request: AttentionRequest) -> tuple[KVCache, int | None]:
        if request.module not in self._layers:
            reach = request.window or request.chunk
            size = min(CACHE_PAGE, max(reach, 256)) if reach else CACHE_PAGE
            cache = KVCache(self._store, len(self._layers), size, request.k, forgets=bool(reach))
            self._layers[request.module] = cache, reach
        return self._layers[request.module]

    def _append(self, run: TokenRun, request: AttentionRequest, k: Tensor, v: Tensor) -> None:
        (cache, reach), ranks = self._layer(request), self._ranks
        own = slice(None) if reach else slice((ranks.rank - run.start) % ranks.size, None, ranks.size)
        cache.append(k[own], v[own])

    def _merged(self, run: TokenRun, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """Merge the ranks' partial attention results.

        Each rank passes the result of all queries on its own keys, and gets the result of its own queries on all keys.
        """
        both, size = torch.cat([out.to(lse.dtype), lse.unsqueeze(-1)], -1), self._ranks.size
        parts = both.chunk(size) if run.sharing.size > 1 else [both] * size
        incoming = self._ranks.all_to_all([[x] for x in parts], [[x.shape] for x in parts], both)
        stacked = torch.stack([x for (x,) in incoming])
        return merged(stacked[..., :-1], stacked[..., -1])
