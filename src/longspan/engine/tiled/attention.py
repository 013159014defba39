"""One layer's attention across its tiles and ranks."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longspan.attention.ancestors import NO_ANCESTORS, Ancestors
from longspan.attention.blockwise import (
    NO_IMAGES,
    Images,
    Page,
    Span,
    ancestors_in_chunks,
    ancestors_seen,
    attend,
    attend_backward,
    in_chunks,
    sink_gradient,
    with_sinks,
)
from longspan.attention.check import Heads
from longspan.attention.kernel import Kernel
from longspan.attention.plain import PlainKernel
from longspan.attention.select import choose_kernel
from longspan.attention.sparse import SparseKernel
from longspan.engine.hf.attention_interface import AttentionRequest
from longspan.engine.tiled.kv_buffer import KVBuffer, WindowKVBuffer
from longspan.engine.tiled.stream import Tile
from longspan.parallel.exchange import Exchange, HeadGroup
from longspan.utils.notices import notify


class AttentionCall(NamedTuple):
    """One call of attention by a layer, apart from its queries, keys and values."""

    tile: Tile
    spans: list[Span]
    scale: float
    window: int | None
    softcap: float | None
    dropout: float
    seed: int  # seeds the dropout masks
    ancestors: Ancestors = NO_ANCESTORS
    selection: Tensor | None = None  # for sparse attention: the keys that each query of this rank's slice sees
    images: Images = NO_IMAGES

    @classmethod
    def draw(cls, tile: Tile, request: AttentionRequest) -> "AttentionCall":
        """Build the call. Its dropout seed is drawn from the CPU's generator, so a recomputation gets the same seed."""
        seed = int(torch.randint(2**62, (), device="cpu")) if request.dropout else 0
        spans, ancestors, size = tile.spans, tile.ancestors, request.chunk
        if size:
            spans, ancestors = in_chunks(spans, size, ancestors), ancestors_in_chunks(spans, size, ancestors)
        settings = request.scale, request.window, request.softcap, request.dropout
        return cls(tile, spans, *settings, seed, ancestors, request.selection, Images(tile.images, request.both_ways))


def kernel_for(call: AttentionCall | AttentionRequest, attn_impl: str | Kernel, heads: Heads) -> Kernel:
    if call.dropout or call.softcap:
        what = "attention_dropout, which you can set to 0," if call.dropout else "A soft-cap on attention scores"
        notify(f"{what} runs on the reference kernel, which is slow.")
        generator = (
            torch.Generator(heads.device).manual_seed(call.seed)
            if isinstance(call, AttentionCall) and call.dropout
            else None
        )
        return PlainKernel(call.dropout, generator, call.softcap)
    return attn_impl if isinstance(attn_impl, Kernel) else choose_kernel(attn_impl, heads).kernel


class LayerAttention:
    """Attention for one layer. Inputs and outputs hold this rank's slice of the tile, with all heads.

    Inside, an exchange trades tokens for heads, so attention and the K/V pages have only this rank's heads. The
    log-sum-exp (LSE) is never exchanged, so it is returned with only this rank's heads too.
    """

    def __init__(
        self,
        pages: KVBuffer | WindowKVBuffer,
        attn_impl: str | Kernel,
        exchange: Exchange,
        sparse: SparseKernel | None = None,
        overlap_groups: int = 1,
    ) -> None:
        self.pages, self._attn_impl, self._exchange = pages, attn_impl, exchange
        self._sparse, self._overlap_groups = sparse or SparseKernel(), overlap_groups
        self._kv_heads = exchange.own_kv_heads

    def append(self, tile: Tile, k: Tensor, v: Tensor) -> None:
        k, v = self._exchange.scatter_keys([k.detach(), v.detach()])
        self.pages.append(tile, k, v, slice(0, self._kv_heads), self._kv_heads)

    def forward(self, call: AttentionCall, q: Tensor, sinks: Tensor | None, *new: Tensor) -> tuple[Tensor, Tensor]:
        """Return attention's output and LSE. Pass the tile's K and V as `new`, unless they are already appended."""
        lses = []

        def compute(group: HeadGroup, queries: list[Tensor], keys: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            if keys and group.arriving.stop:
                self.pages.append(call.tile, keys[0], keys[1], group.arriving, self._kv_heads)
            out, lse = self._attend(call, group, *queries)
            if sinks is not None:
                out, lse = with_sinks(out, lse, sinks.detach()[self._exchange.heads][group.queries])
            lses.append(lse)
            return [out], []

        (out,) = self._exchange.around(compute, [q.detach()], [x.detach() for x in new], self._groups(call))
        return out, lses[0] if len(lses) == 1 else torch.cat(lses, 1)

    def attach(self, call: AttentionCall, request: AttentionRequest, out: Tensor, lse: Tensor) -> Tensor:
        """Join the computed `out` to autograd, so that its gradient flows to the tile's Q, K, V and sinks."""
        return _Attached.apply(self, call, request.q, request.k, request.v, request.sinks, out, lse)

    def backward(
        self, call: AttentionCall, grad: Tensor, q: Tensor, sinks: Tensor | None, out: Tensor, lse: Tensor
    ) -> list[Tensor | None]:
        """Return the tile's dQ, dK and dV, and this rank's part of the attention sinks' gradient.

        Tiles are backpropagated last to first, so all later tiles have already added to this tile's dK and dV.
        """
        own, dsinks = self._exchange.heads, None if sinks is None else torch.zeros_like(sinks, dtype=lse.dtype)

        def compute(group: HeadGroup, queries: list[Tensor], _: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            (grad, q, out), heads = queries, group.queries
            dq = self._attend_backward(call, group, grad, q, out, lse[:, heads])
            if sinks is not None and dsinks is not None:
                dsinks[own][heads] = sink_gradient(grad, out, lse[:, heads], sinks[own][heads])
            return [dq], self.pages.gradients(call.tile, group.leaving)

        return [*self._exchange.around(compute, [grad, q, out], [], self._groups(call)), dsinks]

    def key_gradients(self, tile: Tile) -> list[Tensor]:
        """Return dK and dV for a tile whose queries do not affect the loss, so that only later tiles contribute."""
        return self._exchange.gather_keys(self.pages.gradients(tile, slice(0, self._kv_heads)))

    def _groups(self, call: AttentionCall) -> int:
        """How many groups of heads `call` is computed in.

        Dropout masks must not depend on that number, which a timing may have chosen. Under sparse attention, each group
        would gather the selected keys again.
        """
        return 1 if call.dropout or call.selection is not None else self._overlap_groups

    def _attend(self, call: AttentionCall, group: HeadGroup, q: Tensor) -> tuple[Tensor, Tensor]:
        pages = self._pages(call, group, gradients=False)
        if call.selection is not None:
            return self._sparse.attend(q, pages, self._exchange.for_team(call.selection), call.scale)
        return attend(
            self._kernel(call, group, q), q, pages, call.spans, call.scale, call.window, call.ancestors, call.images
        )

    def _attend_backward(
        self, call: AttentionCall, group: HeadGroup, grad: Tensor, q: Tensor, out: Tensor, lse: Tensor
    ) -> Tensor:
        pages = self._pages(call, group, gradients=True)
        if call.selection is not None:
            selection = self._exchange.for_team(call.selection)
            return self._sparse.attend_backward(grad, q, pages, out, lse, selection, call.scale)
        kernel = self._kernel(call, group, q)
        return attend_backward(
            kernel, grad, q, pages, out, lse, call.spans, call.scale, call.window, call.ancestors, call.images
        )

    def _pages(self, call: AttentionCall, group: HeadGroup, gradients: bool) -> Iterator[Page]:
        """The pages that `call` sees, narrowed to the group's K/V heads."""
        pages = self.pages.seen_by(call.tile, _earliest(call), gradients)
        if group.kv == slice(0, self._kv_heads):
            return pages
        return (Page(start, *(x[:, group.kv] for x in tensors if x is not None)) for start, *tensors in pages)

    def _kernel(self, call: AttentionCall, group: HeadGroup, q: Tensor) -> Kernel:
        heads = Heads(q.device, q.dtype, q.shape[1], group.kv.stop - group.kv.start, q.shape[2])
        return kernel_for(call, self._attn_impl, heads)


def _earliest(call: AttentionCall) -> int:
    """The index in the stream of the first key that any query of `call` attends to."""
    own = [max(span.origin, span.start + 1 - (call.window or span.start + 1)) for span in call.spans]
    return min(own + [keys.start for span in call.spans for keys in ancestors_seen(span, call.ancestors, call.window)])


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attention: LayerAttention, call: AttentionCall, *tensors: Tensor) -> Tensor:
        q, _, _, sinks, out, lse = tensors
        ctx.attention, ctx.call = attention, call
        ctx.save_for_backward(q, sinks, out, lse)
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.attention.backward(ctx.call, grad, *ctx.saved_tensors), None, None
