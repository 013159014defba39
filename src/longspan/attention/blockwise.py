"""Exact causal attention over any number of key blocks, merged by log-sum-exp.

No kernel differentiates its LSE, so merging under autograd would give wrong gradients without an error.
The backward pass is therefore written out here, and neither function builds a graph.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from longspan.attention.kernel import Kernel, sum_dtype


class Span(NamedTuple):
    """Queries `start` to `stop` of one document, which begins at `origin`. All three index the keys."""

    origin: int
    start: int
    stop: int


class Page(NamedTuple):
    """Keys and values from `start` on, and for a backward pass the sums that their gradients are added to."""

    start: int
    k: Tensor
    v: Tensor
    dk: Tensor | None = None
    dv: Tensor | None = None


def spans_between(origins: Sequence[int], start: int, stop: int) -> list[Span]:
    """Tokens `start` to `stop`, cut wherever a document begins. `origins` is sorted and begins with 0."""
    first = bisect_right(origins, start) - 1
    documents = origins[first : bisect_left(origins, stop)]
    edges = pairwise([start, *documents[1:], stop])
    return [Span(origin, *edge) for origin, edge in zip(documents, edges, strict=True)]


def attend(
    kernel: Kernel, q: Tensor, pages: Iterable[Page], spans: Sequence[Span], scale: float
) -> tuple[Tensor, Tensor]:
    """The output and LSE of `q`, which holds the queries of `spans` one after another.

    The first page holds the spans' own keys. With the others it holds all keys that they see.
    """
    wide = sum_dtype(q.dtype)
    out, lse = q.new_empty(q.shape, dtype=wide), q.new_empty(q.shape[:2], dtype=wide)
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        q = q.contiguous()
        for page, rows, keys, diagonal in _blocks(pages, spans, kernel.block_size):
            block_out, block_lse = kernel.forward(q[rows], page.k[keys], page.v[keys], diagonal, scale)
            if diagonal:
                out[rows], lse[rows] = block_out, block_lse
            else:
                out[rows].lerp_(block_out.to(wide), torch.sigmoid(block_lse - lse[rows]).unsqueeze(-1))
                lse[rows] = torch.logaddexp(lse[rows], block_lse)
    return out.to(q.dtype), lse


def attend_backward(
    kernel: Kernel,
    grad: Tensor,
    q: Tensor,
    pages: Iterable[Page],
    out: Tensor,
    lse: Tensor,
    spans: Sequence[Span],
    scale: float,
) -> Tensor:
    """Return dQ, and add these queries' part of the key and value gradients to the pages' `dk` and `dv`."""
    dq = q.new_zeros(q.shape, dtype=sum_dtype(q.dtype))
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        grad, q, out = grad.contiguous(), q.contiguous(), out.contiguous()
        for (_, k, v, dk, dv), rows, keys, diagonal in _blocks(pages, spans, kernel.block_size):
            assert dk is not None and dv is not None
            parts = kernel.backward(grad[rows], q[rows], k[keys], v[keys], out[rows], lse[rows], diagonal, scale)
            for total, part in zip((dq[rows], dk[keys], dv[keys]), parts, strict=True):
                total.add_(part)
            del parts, part  # before the next block's are made
    return dq.to(q.dtype)


def _blocks(pages: Iterable[Page], spans: Sequence[Span], size: int) -> Iterator[tuple[Page, slice, slice, bool]]:
    """(page, query rows, its keys, is it the diagonal) for each kernel call; a run of queries meets its diagonal first.

    Every query sees at least one key of every block that it meets, so no LSE is ever that of an empty row.
    """
    for page in pages:
        row, first, end = 0, page.start, page.start + len(page.k)
        for span in spans:
            for start in range(span.start, span.stop, size):
                stop = min(start + size, span.stop)
                rows, last = slice(row, row + stop - start), min(start, end)
                if start < end:
                    yield page, rows, slice(start - first, stop - first), True
                for past in range(max(span.origin, first), last, size):
                    yield page, rows, slice(past - first, min(past + size, last) - first), False
                row = rows.stop
