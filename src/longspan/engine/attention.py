"""One layer's attention across its tiles: the keys and values so far, and their gradients."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longspan.attention.blockwise import attend, attend_backward
from longspan.attention.kernel import Kernel, sum_dtype
from longspan.attention.plain import PlainKernel
from longspan.attention.select import Heads, choose_kernel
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
    """Tiles are appended first to last, and backpropagated last to first.

    Tensors come and go as this rank's slice with all heads. Between the exchanges they have this rank's heads, and so
    do the K/V that are kept. The LSE never travels, and stays in that form.
    """

    def __init__(self, length: int, attn_impl: str, exchange: Exchange) -> None:
        self._length, self._attn_impl, self._exchange = length, attn_impl, exchange
        self._kv: list[Tensor] = []  # keys and values, each [length, K/V heads, dim] in one piece for few kernel calls
        self._kv_grads: list[Tensor] = []

    def append(self, tile: Tile, k: Tensor, v: Tensor) -> None:
        self._keep(tile, self._exchange.spread([], [k, v]))

    def forward(self, call: Call, q: Tensor, *new: Tensor) -> tuple[Tensor, Tensor]:
        """The output and LSE. `new` is the tile's K and V, unless they have been appended."""
        q, *arrived = self._exchange.spread([q.detach()], new)
        if arrived:
            self._keep(call.tile, arrived)
        k, v = self._kv
        out, lse = attend(self._kernel(call, q), q, k, v, call.tile.spans, call.scale)
        return self._exchange.collect([out])[0], lse

    def attach(self, call: Call, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> Tensor:
        """`out`, as a function of the tile's recomputed `q`, `k` and `v`."""
        return _Attached.apply(self, call, q, k, v, out, lse)

    def backward(self, call: Call, grad: Tensor, q: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]:
        """dQ, dK and dV of the tile. Later tiles have already added their part, so its dK and dV are complete."""
        tile = call.tile
        self._kv_grads = self._kv_grads or [torch.zeros_like(x, dtype=sum_dtype(x.dtype)) for x in self._kv]
        (k, v), (dk, dv) = self._kv, self._kv_grads
        grad, q, out = self._exchange.spread([grad, q, out])
        dq = attend_backward(self._kernel(call, q), grad, q, k, v, out, lse, tile.spans, call.scale, dk, dv)
        return self._exchange.collect([dq], [x[tile.start : tile.stop].to(q.dtype, copy=True) for x in (dk, dv)])

    def _keep(self, tile: Tile, parts: list[Tensor]) -> None:
        self._kv = self._kv or [x.new_empty(self._length, *x.shape[1:]) for x in parts]
        for whole, part in zip(self._kv, parts, strict=True):
            whole[tile.start : tile.stop] = part

    def _kernel(self, call: Call, q: Tensor) -> Kernel:
        if call.dropout:
            warnings.warn(
                "attention_dropout runs on the plain kernel, which is slow. Set it to 0 for speed.", stacklevel=1
            )
            return PlainKernel(call.dropout, torch.Generator(q.device).manual_seed(call.seed))
        heads = Heads(q.device, q.dtype, q.shape[1], *self._kv[0].shape[1:])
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
