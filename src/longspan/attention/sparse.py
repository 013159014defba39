"""Attention in which each query sees only the keys that were selected for it.

A selection is a [queries, budget] tensor of key indices, in which -1 marks an unused slot. Each query's keys are
gathered, so the cost grows with the budget and not with the row's length. When there are few keys to choose from, it is
faster to score them all and mask the unselected ones. Matrix products are rounded as in eager attention.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from longspan.attention.blockwise import Page, merge
from longspan.attention.kernel import product, sum_dtype

_GATHER_COST = 24  # on a CPU, gathering a key takes about as long as scoring it against this many query heads
_MASKED_QUERIES = 256  # when scoring all keys and masking, size the blocks to fit at least this many queries


class Queries(NamedTuple):
    """What every page is given. The tensors are contiguous."""

    q: Tensor
    selection: Tensor
    scale: float
    lse: Tensor  # in the forward pass over the pages so far, and in the backward pass over all


class Block(NamedTuple):
    """The queries and keys for one batched matrix product.

    When keys are gathered, each query is a separate batch with its own keys. When keys are masked, all queries form one
    batch.
    """

    rows: slice
    kv_heads: int
    keys: Tensor | slice  # indices into the page: [batches, keys] when gathered, or a slice when masked
    hidden: Tensor  # [batches, queries, keys]: True where a query does not see a key

    def of_queries(self, x: Tensor) -> Tensor:
        """Take this block's queries from [queries, heads, dim], as [batches, K/V heads, queries x group size, dim]."""
        grouped = x[self.rows].unflatten(1, (self.kv_heads, -1))
        return grouped.unflatten(0, self.hidden.shape[:2]).transpose(1, 2).flatten(2, 3)

    def to_queries(self, x: Tensor) -> Tensor:
        """Undo `of_queries`: reshape `x` to [this block's queries, heads, dim]."""
        return x.unflatten(2, (self.hidden.shape[1], -1)).transpose(1, 2).flatten(0, 1).flatten(1, 2)

    def of_keys(self, x: Tensor) -> Tensor:
        """Take this block's keys from a page's [tokens, K/V heads, dim], as [batches, K/V heads, keys, dim]."""
        if isinstance(self.keys, slice):
            return x[self.keys].transpose(0, 1).unsqueeze(0)
        places = self._places(self.keys)
        return x.flatten(0, 1).index_select(0, places.flatten()).unflatten(0, places.shape)

    def add_to_keys(self, total: Tensor, x: Tensor) -> None:
        if isinstance(self.keys, slice):
            self.of_keys(total).add_(x)
        else:
            places = self._places(self.keys).flatten()
            total.view(-1, total.shape[2]).index_add_(0, places, x.flatten(0, 2).to(total.dtype))

    def scores(self, q: Tensor, k: Tensor, scale: float) -> Tensor:
        """Return the scaled attention scores, with masked ones set to the lowest finite number.

        Minus infinity would give NaN for a query that sees no key in this block.
        """
        scores = product(q, k.mT).to(sum_dtype(q.dtype)).mul_(scale)
        by_query = scores.unflatten(2, (self.hidden.shape[1], -1))
        by_query.masked_fill_(self.hidden[:, None, :, None], torch.finfo(scores.dtype).min)
        return scores

    def _places(self, keys: Tensor) -> Tensor:
        """Return the [batches, K/V heads, keys] indices of `keys` in a page whose tokens and heads are flattened."""
        return keys.unsqueeze(1) * self.kv_heads + torch.arange(self.kv_heads, device=keys.device).unsqueeze(1)


class SparseKernel:
    """Sparse attention in plain PyTorch: the reference and the fallback for `sparse_fused.py`."""

    def workspace(self, device_type: str) -> int:
        """Return the most elements that any tensor of a block may have.

        On a CPU the limit is small enough to fit the cache. On a GPU it is large enough to hide the launch overhead.
        """
        return 2**20 if device_type == "cpu" else 2**26

    def attend(self, q: Tensor, pages: Iterable[Page], selection: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """Return the output and LSE. A query that sees no key gets the lowest LSE, so a later merge ignores it."""
        q, wide = q.contiguous(), sum_dtype(q.dtype)
        out, lse = q.new_zeros(q.shape, dtype=wide), q.new_full(q.shape[:2], torch.finfo(wide).min, dtype=wide)
        with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
            for page in pages:
                self.add_page(Queries(q, selection.contiguous(), scale, lse), page, out)
        return out.to(q.dtype), lse

    def attend_backward(
        self, grad: Tensor, q: Tensor, pages: Iterable[Page], out: Tensor, lse: Tensor, selection: Tensor, scale: float
    ) -> Tensor:
        """Return dQ, and add these queries' part of the key and value gradients to the pages' `dk` and `dv`."""
        queries = Queries(q.contiguous(), selection.contiguous(), scale, lse.contiguous())
        with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
            grad = grad.contiguous()
            expected = grad.to(lse.dtype, copy=True).mul_(out).sum(-1)
            dq = q.new_zeros(q.shape, dtype=lse.dtype)
            for page in pages:
                self.add_page_gradients(queries, page, grad, expected, dq)
        return dq.to(q.dtype)

    def add_page(self, queries: Queries, page: Page, out: Tensor) -> None:
        """Merge the attention to one page into `out` and the queries' LSE."""
        q, selection, scale, lse = queries
        for block in self.blocks(q, page, selection):
            scores = block.scores(block.of_queries(q), block.of_keys(page.k), scale)
            weights = scores.softmax(-1)
            block_lse = scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()
            block_out = block.to_queries(product(weights.to(q.dtype), block.of_keys(page.v)))
            merge(out[block.rows], lse[block.rows], block_out, block.to_queries(block_lse).squeeze(-1))

    def add_page_gradients(self, queries: Queries, page: Page, grad: Tensor, expected: Tensor, dq: Tensor) -> None:
        """Add to `dq` and to the page's gradients. `expected` is the dot product of the output and its `grad`."""
        assert page.dk is not None and page.dv is not None
        q, selection, scale, lse = queries
        for block in self.blocks(q, page, selection):
            own, grads, keys = block.of_queries(q), block.of_queries(grad), block.of_keys(page.k)
            weights = block.scores(own, keys, scale).sub_(block.of_queries(lse.unsqueeze(-1))).exp_()
            block.add_to_keys(page.dv, product(weights.to(q.dtype).mT, grads))
            dscores = product(grads, block.of_keys(page.v).mT).to(lse.dtype)
            dscores = dscores.sub_(block.of_queries(expected.unsqueeze(-1))).mul_(weights).mul_(scale).to(q.dtype)
            dq[block.rows].add_(block.to_queries(product(dscores, keys)))
            block.add_to_keys(page.dk, product(dscores.mT, own))

    def blocks(self, q: Tensor, page: Page, selection: Tensor) -> Iterator[Block]:
        """Yield the blocks for one page of keys. This synchronises with the device, to count the selected keys."""
        length, workspace = len(page.k), self.workspace(q.device.type)
        is_inside = (selection >= page.start) & (selection < page.start + length)
        own = (selection - page.start).where(is_inside, -1)
        extent = own.where(is_inside, length).min(), own.max(), is_inside.sum(1, dtype=own.dtype).max()
        first, last, most = torch.stack(extent).tolist()
        if not most:
            return
        if is_gathered(last + 1 - first, q.shape[1], most, page.k.shape[1]):
            yield from _gathered(own, most, q.shape[1], page.k.shape[1:], workspace)
        else:
            yield from _masked(own, range(first, last + 1), q.shape[1], page.k.shape[1:], workspace)


def is_gathered(keys: int, heads: int, selected: int, kv_heads: int) -> bool:
    """Whether it is quicker to gather each query's `selected` keys than to score all the `keys` and mask."""
    return keys * heads > _GATHER_COST * selected * kv_heads


def _gathered(selection: Tensor, most: int, heads: int, kv_shape: torch.Size, workspace: int) -> Iterator[Block]:
    """Yield blocks in which each query's keys are gathered. No query has more than `most` selected keys."""
    size = max(1, workspace // (most * max(heads, kv_shape.numel())))
    if most < selection.shape[1]:
        selection = selection.topk(most, sorted=False).values
    for rows in (slice(start, start + size) for start in range(0, len(selection), size)):
        yield Block(rows, kv_shape[0], selection[rows].clamp_min(0), selection[rows].unsqueeze(1) < 0)


def _masked(selection: Tensor, keys: range, heads: int, kv_shape: torch.Size, workspace: int) -> Iterator[Block]:
    width = min(len(keys), max(1, workspace // max(heads * _MASKED_QUERIES, kv_shape.numel())))
    size = max(1, workspace // (heads * width))
    for rows in (slice(start, start + size) for start in range(0, len(selection), size)):
        columns = (selection[rows] + 1 - keys.start).clamp_min_(0).long()  # column 0 absorbs the unused slots (-1)
        hidden = columns.new_ones(len(columns), 1 + len(keys), dtype=torch.bool).scatter_(1, columns, False)[:, 1:]
        for left, part in zip(keys[::width], hidden.split(width, 1), strict=True):
            yield Block(rows, kv_shape[0], slice(left, left + part.shape[1]), part.unsqueeze(0))
