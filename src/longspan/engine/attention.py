"""One layer's attention across its tiles and ranks."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longspan.attention.blockwise import attend, attend_backward
from longspan.attention.kernel import Kernel
from longspan.attention.plain import PlainKernel
from longspan.attention.select import Heads, choose_kernel
from longspan.engine.pages import Pages
from longspan.engine.stream import Tile
from longspan.parallel.exchange import Exchange


class Call(NamedTuple):
    """One call of attention by a layer, apart from its tensors."""

    tile: Tile
    scale: float
    dropout: float
    seed: int  # of the dropout masks

    @classmethod
    def draw(cls, tile: Tile, scale: float, dropout: float) -> "Call":
        """The seed comes from the host's generator, which a recomputation replays."""
        return cls(tile, scale, dropout, int(torch.randint(2**62, (), device="cpu")) if dropout else 0)


class LayerAttention:
    """Tensors come and go as this rank's slice with all heads.

    Between the exchanges they have this rank's heads, and so do the pages. The LSE never travels, and keeps that form.
    """

    def __init__(self, pages: Pages, attn_impl: str | Kernel, exchange: Exchange) -> None:
        self.pages, self._attn_impl, self._exchange = pages, attn_impl, exchange

    def append(self, tile: Tile, k: Tensor, v: Tensor) -> None:
        self.pages.append(tile, *self._exchange.spread([], [k, v]))

    def forward(self, call: Call, q: Tensor, *new: Tensor) -> tuple[Tensor, Tensor]:
        """The output and LSE. `new` is the tile's K and V, unless they have been appended."""
        q, *arrived = self._exchange.spread([q.detach()], new)
        if arrived:
            self.pages.append(call.tile, *arrived)
        out, lse = attend(self._kernel(call, q), q, self.pages.seen_by(call.tile), call.tile.spans, call.scale)
        return self._exchange.collect([out])[0], lse

    def attach(self, call: Call, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> Tensor:
        """`out`, as a function of the tile's recomputed `q`, `k` and `v`."""
        return _Attached.apply(self, call, q, k, v, out, lse)

    def backward(self, call: Call, grad: Tensor, q: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]:
        """dQ, dK and dV of the tile. Later tiles have already added their part, so its dK and dV are complete."""
        grad, q, out = self._exchange.spread([grad, q, out])
        pages = self.pages.seen_by(call.tile, gradients=True)
        dq = attend_backward(self._kernel(call, q), grad, q, pages, out, lse, call.tile.spans, call.scale)
        return self._exchange.collect([dq], self.pages.gradients(call.tile))

    def _kernel(self, call: Call, q: Tensor) -> Kernel:
        if call.dropout:
            warnings.warn(
                "attention_dropout runs on the plain kernel, which is slow. Set it to 0 for speed.", stacklevel=1
            )
            return PlainKernel(call.dropout, torch.Generator(q.device).manual_seed(call.seed))
        if isinstance(self._attn_impl, Kernel):
            return self._attn_impl
        heads = Heads(q.device, q.dtype, q.shape[1], *self.pages.head_shape)
        return choose_kernel(self._attn_impl, heads).kernel


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, attention: LayerAttention, call: Call, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> Tensor:
        ctx.attention, ctx.call = attention, call
        ctx.save_for_backward(q, out, lse)
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.attention.backward(ctx.call, grad, *ctx.saved_tensors), None, None
