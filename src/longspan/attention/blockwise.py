"""Exact causal attention over any number of key blocks, merged by log-sum-exp.

No kernel differentiates its LSE, so merging under autograd would give wrong gradients without an error.
The backward pass is therefore written out here, and neither function builds a graph.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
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


def spans_between(origins: Sequence[int], start: int, stop: int) -> list[Span]:
    """Tokens `start` to `stop`, cut wherever a document begins. `origins` is sorted and begins with 0."""
    first = bisect_right(origins, start) - 1
    documents = origins[first : bisect_left(origins, stop)]
    edges = pairwise([start, *documents[1:], stop])
    return [Span(origin, *edge) for origin, edge in zip(documents, edges, strict=True)]


def attend(
    kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, spans: Sequence[Span], scale: float
) -> tuple[Tensor, Tensor]:
    """The output and LSE of `q`, which holds the queries of `spans` one after another."""
    wide = sum_dtype(q.dtype)
    out = q.new_empty(*q.shape[:2], v.shape[-1], dtype=wide)
    lse = q.new_empty(q.shape[:2], dtype=wide)
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        q = q.contiguous()
        for rows, keys, diagonal in _blocks(spans, kernel.block_size):
            block_out, block_lse = kernel.forward(q[rows], k[keys], v[keys], diagonal, scale)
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
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    spans: Sequence[Span],
    scale: float,
    dk: Tensor,
    dv: Tensor,
) -> Tensor:
    """Return dQ, and add these queries' part of the key and value gradients to `dk` and `dv`."""
    dq = q.new_zeros(q.shape, dtype=sum_dtype(q.dtype))
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        grad, q, out = grad.contiguous(), q.contiguous(), out.contiguous()
        for rows, keys, diagonal in _blocks(spans, kernel.block_size):
            block_dq, block_dk, block_dv = kernel.backward(
                grad[rows], q[rows], k[keys], v[keys], out[rows], lse[rows], diagonal, scale
            )
            dq[rows].add_(block_dq)
            dk[keys].add_(block_dk)
            dv[keys].add_(block_dv)
    return dq.to(q.dtype)


def _blocks(spans: Sequence[Span], size: int) -> Iterator[tuple[slice, slice, bool]]:
    """(query rows, keys, is it the diagonal) for each kernel call; a run of queries meets its diagonal first.

    Every query sees at least one key of every block that it meets, so no LSE is ever that of an empty row.
    """
    row = 0
    for span in spans:
        for start in range(span.start, span.stop, size):
            stop = min(start + size, span.stop)
            rows = slice(row, row + stop - start)
            yield rows, slice(start, stop), True
            for past in range(span.origin, start, size):
                yield rows, slice(past, min(past + size, start)), False
            row = rows.stop
