"""One layer's attention across its tiles and ranks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from longspan.attention.ancestors import NO_ANCESTORS, Ancestors
from longspan.attention.blockwise import (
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
from longspan.parallel.exchange import Exchange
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

    @classmethod
    def draw(cls, tile: Tile, request: AttentionRequest) -> "AttentionCall":
        """Build the call. Its dropout seed is drawn from the CPU's generator, so a recomputation gets the same seed."""
        seed = int(torch.randint(2**62, (), device="cpu")) if request.dropout else 0
        spans, ancestors, size = tile.spans, tile.ancestors, request.chunk
        if size:
            spans, ancestors = in_chunks(spans, size, ancestors), ancestors_in_chunks(spans, size, ancestors)
        settings = request.scale, request.window, request.softcap, request.dropout
        return cls(tile, spans, *settings, seed, ancestors, request.selection)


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
    ) -> None:
        self.pages, self._attn_impl, self._exchange = pages, attn_impl, exchange
        self._sparse = sparse or SparseKernel()

    def append(self, tile: Tile, k: Tensor, v: Tensor) -> None:
        self.pages.append(tile, *self._exchange.scatter_heads([], [k.detach(), v.detach()]))

    def forward(self, call: AttentionCall, q: Tensor, sinks: Tensor | None, *new: Tensor) -> tuple[Tensor, Tensor]:
        """Return attention's output and LSE. Pass the tile's K and V as `new`, unless they are already appended."""
        q, *arrived = self._exchange.scatter_heads([q.detach()], [x.detach() for x in new])
        if arrived:
            self.pages.append(call.tile, *arrived)
        pages = self.pages.seen_by(call.tile, _earliest(call))
        if call.selection is None:
            out, lse = attend(self._kernel(call, q), q, pages, call.spans, call.scale, call.window, call.ancestors)
        else:
            out, lse = self._sparse.attend(q, pages, self._exchange.for_team(call.selection), call.scale)
        if sinks is not None:
            out, lse = with_sinks(out, lse, sinks.detach()[self._exchange.heads])
        return self._exchange.gather_heads([out])[0], lse

    def attach(self, call: AttentionCall, request: AttentionRequest, out: Tensor, lse: Tensor) -> Tensor:
        """Join the computed `out` to autograd, so that its gradient flows to the tile's Q, K, V and sinks."""
        return _Attached.apply(self, call, request.q, request.k, request.v, request.sinks, out, lse)

    def backward(
        self, call: AttentionCall, grad: Tensor, q: Tensor, sinks: Tensor | None, out: Tensor, lse: Tensor
    ) -> list[Tensor | None]:
        """Return the tile's dQ, dK and dV, and this rank's part of the attention sinks' gradient.

        Tiles are backpropagated last to first, so all later tiles have already added to this tile's dK and dV.
        """
        grad, q, out = self._exchange.scatter_heads([grad, q, out])
        pages = self.pages.seen_by(call.tile, _earliest(call), gradients=True)
        if call.selection is None:
            kernel = self._kernel(call, q)
            dq = attend_backward(kernel, grad, q, pages, out, lse, call.spans, call.scale, call.window, call.ancestors)
        else:
            selection = self._exchange.for_team(call.selection)
            dq = self._sparse.attend_backward(grad, q, pages, out, lse, selection, call.scale)
        if sinks is not None:
            own, sinks = sinks[self._exchange.heads], torch.zeros_like(sinks, dtype=lse.dtype)
            sinks[self._exchange.heads] = sink_gradient(grad, out, lse, own)
        return [*self._exchange.gather_heads([dq], self.pages.gradients(call.tile)), sinks]

    def key_gradients(self, tile: Tile) -> list[Tensor]:
        """Return dK and dV for a tile whose queries do not affect the loss, so that only later tiles contribute."""
        return self._exchange.gather_heads([], self.pages.gradients(tile))

    def _kernel(self, call: AttentionCall, q: Tensor) -> Kernel:
        return kernel_for(call, self._attn_impl, Heads(q.device, q.dtype, q.shape[1], *self.pages.head_shape))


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
