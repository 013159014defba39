"""Exact causal attention over any number of key blocks, merged by log-sum-exp.

No kernel differentiates its LSE, so merging under autograd would give wrong gradients without an error.
The backward pass is therefore written out here, and neither function builds a graph.
"""

import sys
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from itertools import accumulate, pairwise, product
from typing import NamedTuple

import torch
from torch import Tensor

from longspan.attention.ancestors import NO_ANCESTORS, Ancestors, Rectangle, last_keys, rectangles
from longspan.attention.kernel import Kernel, Runs, sum_dtype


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


def in_chunks(spans: Sequence[Span], size: int, ancestors: Ancestors = NO_ANCESTORS) -> list[Span]:
    """Each run of `size` tokens of a document as a document of its own. The `ancestors` count as its beginning."""
    found = []
    for span in spans:
        depth = sum(map(len, ancestors.get(span.origin, ()))) + span.start - span.origin
        for edge in range(span.start - depth % size, span.stop, size):
            found.append(Span(max(edge, span.origin), max(edge, span.start), min(edge + size, span.stop)))
    return found


def ancestors_in_chunks(spans: Sequence[Span], size: int, ancestors: Ancestors) -> Ancestors:
    """Those that are in the same chunk as their branch's first token."""
    paths = {span.origin: ancestors[span.origin] for span in spans if span.origin in ancestors}
    return {origin: last_keys(path, sum(map(len, path)) % size) for origin, path in paths.items()}


def ancestors_seen(span: Span, ancestors: Ancestors, window: int | None) -> Sequence[range]:
    """By the span's first query, which sees the furthest back."""
    path = ancestors.get(span.origin, ())
    return last_keys(path, window - 1 - (span.start - span.origin)) if window else path


def attend(
    kernel: Kernel,
    q: Tensor,
    pages: Iterable[Page],
    spans: Sequence[Span],
    scale: float,
    window: int | None = None,
    ancestors: Ancestors = NO_ANCESTORS,
) -> tuple[Tensor, Tensor]:
    """The output and LSE of `q`, which holds the queries of `spans` one after another.

    The first page holds the spans' own keys. With the others it holds all keys that they see.
    With a `window`, a query sees only so many keys, its own the last.
    """
    wide = sum_dtype(q.dtype)
    out, lse = q.new_empty(q.shape, dtype=wide), q.new_empty(q.shape[:2], dtype=wide)
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        q = q.contiguous()
        for page, rows, keys, shape in _blocks(pages, spans, kernel, window, ancestors):
            block_out, block_lse = _call(kernel.forward, shape, scale, q[rows], page.k[keys], page.v[keys])
            if shape is _Shape.DIAGONAL or isinstance(shape, Runs):
                out[rows], lse[rows] = block_out, block_lse
            else:
                merge(out[rows], lse[rows], block_out, block_lse)
    return out.to(q.dtype), lse


def attend_to_past(kernel: Kernel, q: Tensor, pages: Iterable[Page], scale: float) -> tuple[Tensor, Tensor]:
    """The output and LSE over keys that every query sees. With no keys they are 0 and minus infinity."""
    if len(q) == 1 and (found := [_one_token(kernel, q, page, scale) for page in pages]):
        out, lse = found[0] if len(found) == 1 else merged(*map(torch.stack, zip(*found, strict=True)))
        return out.transpose(0, 1).reshape(q.shape), lse.t().reshape(1, -1)
    wide, size = sum_dtype(q.dtype), kernel.block_size
    out, lse = torch.zeros_like(q, dtype=wide), q.new_full(q.shape[:2], -torch.inf, dtype=wide)
    for _, keys, values, *_ in pages:
        for rows, block in product(range(0, len(q), size), range(0, len(keys), size)):
            own, seen = slice(rows, rows + size), slice(block, block + size)
            merge(out[own], lse[own], *kernel.forward(q[own], keys[seen], values[seen], False, scale))
    return out, lse


def _one_token(kernel: Kernel, q: Tensor, page: Page, scale: float) -> tuple[Tensor, Tensor]:
    """Heads that share a K/V head pass for tokens, so that the kernel reads each key once."""
    return kernel.forward(q.view(page.k.shape[1], -1, q.shape[2]).transpose(0, 1), page.k, page.v, False, scale)


def attend_backward(
    kernel: Kernel,
    grad: Tensor,
    q: Tensor,
    pages: Iterable[Page],
    out: Tensor,
    lse: Tensor,
    spans: Sequence[Span],
    scale: float,
    window: int | None = None,
    ancestors: Ancestors = NO_ANCESTORS,
) -> Tensor:
    """Return dQ, and add these queries' part of the key and value gradients to the pages' `dk` and `dv`."""
    dq = q.new_zeros(q.shape, dtype=sum_dtype(q.dtype))
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        grad, q, out = grad.contiguous(), q.contiguous(), out.contiguous()
        for (_, k, v, dk, dv), rows, keys, shape in _blocks(pages, spans, kernel, window, ancestors):
            assert dk is not None and dv is not None
            parts = _call(kernel.backward, shape, scale, grad[rows], q[rows], k[keys], v[keys], out[rows], lse[rows])
            for total, part in zip((dq[rows], dk[keys], dv[keys]), parts, strict=True):
                total.add_(part)
            del parts, part  # before the next block's are made
    return dq.to(q.dtype)


def merge(out: Tensor, lse: Tensor, other_out: Tensor, other_lse: Tensor) -> None:
    """Make `out` and `lse` cover the other's keys too, in place."""
    out.lerp_(other_out.to(out.dtype), torch.sigmoid(other_lse - lse).unsqueeze(-1))
    torch.logaddexp(lse, other_lse, out=lse)


def merged(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """The same for any number of results, stacked."""
    return (outs * lses.softmax(0).unsqueeze(-1)).sum(0), lses.logsumexp(0)


def with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """A sink is one more key for each head, whose value is zero. The blocks' backward pass needs only the results."""
    return (out * torch.sigmoid(lse - sinks).unsqueeze(-1)).to(out.dtype), torch.logaddexp(lse, sinks.to(lse.dtype))


def sink_gradient(grad: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """`out` and `lse` include the sinks."""
    return -((sinks - lse).exp() * (grad.to(lse.dtype) * out).sum(-1)).sum(0)


class _Shape(Enum):
    DIAGONAL = auto()  # a square, in which a query sees the keys up to its own place
    FULL = auto()
    EDGE = auto()  # a square at the far end of a window, in which a query sees the keys from its own place on


_Block = tuple[int, int, int, int, _Shape]  # first and last query, first and last key


def _call(
    method: Callable[..., Sequence[Tensor]], shape: _Shape | Runs, scale: float, *tensors: Tensor
) -> Sequence[Tensor]:
    """Read backwards an edge is causal, so every kernel can do windows."""
    if shape is _Shape.EDGE:
        return [x.flip(0) for x in method(*(x.flip(0) for x in tensors), True, scale)]
    return method(*tensors, shape if isinstance(shape, Runs) else shape is _Shape.DIAGONAL, scale)


def _blocks(
    pages: Iterable[Page], spans: Sequence[Span], kernel: Kernel, window: int | None, ancestors: Ancestors
) -> Iterator[tuple[Page, slice, slice, _Shape | Runs]]:
    """(page, query rows, its keys, their shape) for each kernel call. A run of queries meets its diagonal first.

    Every query sees at least one key of every block that it meets, so no LSE is ever that of an empty row.
    """
    rows = accumulate((span.stop - span.start for span in spans), initial=0)
    first_rows, joined = dict(zip(spans, rows, strict=False)), _joined(spans, kernel, window)
    together, apart = _sort_branches(first_rows, ancestors, window)
    for number, page in enumerate(pages):
        in_runs = set() if number else set(joined)
        if in_runs:
            yield from _runs(page, joined, first_rows, window)
        for span, row in first_rows.items():
            if span in in_runs and window:
                continue
            keys = range(page.start, span.start if span in in_runs else page.start + len(page.k))
            for top, bottom, left, right, shape in _cut(span, keys, kernel, window or sys.maxsize):
                queries = slice(row + top - span.start, row + bottom - span.start)
                yield page, queries, slice(left - page.start, right - page.start), shape
        for rectangle in together:
            yield from _whole(page, rectangle, kernel)
        for span, row in apart.items():
            yield from _within_window(page, span, row, ancestors[span.origin], kernel, window or sys.maxsize)


def _sort_branches(
    first_rows: dict[Span, int], ancestors: Ancestors, window: int | None
) -> tuple[list[Rectangle], dict[Span, int]]:
    """Branches that see all their ancestors meet them together. The others, which a window cuts off, each alone."""
    paths, apart = [], {}
    for span, row in first_rows.items():
        if not (path := ancestors.get(span.origin)):
            continue
        if window and sum(map(len, path)) + span.stop - span.origin > window:
            apart[span] = row
        else:
            paths.append((range(row, row + span.stop - span.start), path))
    return list(rectangles(paths)), apart


def _whole(page: Page, rectangle: Rectangle, kernel: Kernel) -> Iterator[tuple[Page, slice, slice, _Shape]]:
    rows, keys = rectangle.rows, _in_page(rectangle.keys, page)
    for top, bottom in pairwise(accumulate(kernel.query_blocks(len(rows), kernel.block_size), initial=rows.start)):
        sizes = kernel.key_blocks(len(keys), bottom - top)
        for left, right in pairwise(accumulate(sizes, initial=keys.start - page.start)):
            yield page, slice(top, bottom), slice(left, right), _Shape.FULL


def _within_window(
    page: Page, span: Span, row: int, path: Sequence[range], kernel: Kernel, window: int
) -> Iterator[tuple[Page, slice, slice, _Shape]]:
    """Each piece of the path is cut as if the stream had nothing between it and the branch but the path's rest."""
    end = span.origin
    for piece in reversed(path):
        shift, keys, end = end - piece.stop, _in_page(piece, page), end - len(piece)
        if keys:
            moved = range(keys.start + shift, keys.stop + shift)
            for top, bottom, left, right, shape in _cut(span._replace(origin=moved.start), moved, kernel, window):
                queries = slice(row + top - span.start, row + bottom - span.start)
                yield page, queries, slice(left - shift - page.start, right - shift - page.start), shape


def _in_page(keys: range, page: Page) -> range:
    return range(max(keys.start, page.start), min(keys.stop, page.start + len(page.k)))


def _joined(spans: Sequence[Span], kernel: Kernel, window: int | None) -> Sequence[Span]:
    """The spans whose diagonals the kernel takes several at a time."""
    if not kernel.takes_runs:
        return []
    if window:
        return spans if window <= kernel.block_size else []
    short = [span for span in spans if not kernel.wants_alone(span.stop - span.start)]
    return short if len(short) > 1 else []


def _cut(span: Span, keys: range, kernel: Kernel, reach: int) -> Iterator[_Block]:
    """The blocks in which a span meets `keys`, which end before it or hold all of it."""
    earliest = max(span.origin, keys.start)
    sizes = kernel.query_blocks(span.stop - span.start, min(kernel.block_size, reach))
    for start, stop in pairwise(accumulate(sizes, initial=span.start)):
        if start < keys.stop:
            yield start, stop, start, stop, _Shape.DIAGONAL
        past = range(max(earliest, stop - reach), min(start, keys.stop))
        for left, right in pairwise(accumulate(kernel.key_blocks(len(past), stop - start), initial=past.start)):
            yield start, stop, left, right, _Shape.FULL
        low, high = max(earliest, start + 1 - reach), min(stop - reach, keys.stop)
        if low < high:
            if start < low + reach - 1:
                yield start, low + reach - 1, low, high, _Shape.FULL
            yield low + reach - 1, high + reach - 1, low, high, _Shape.EDGE


def _runs(
    page: Page, spans: Sequence[Span], first_rows: dict[Span, int], window: int | None
) -> Iterator[tuple[Page, slice, slice, Runs]]:
    """One call for the diagonals of documents that follow each other, with all of a window that is in this page."""
    breaks = [at for at, span in enumerate(spans) if not at or not spans[at - 1].stop == span.origin == span.start]
    for group in (spans[slice(*edges)] for edges in pairwise([*breaks, len(spans)])):
        (origin, start, _), stop, row = group[0], group[-1].stop, first_rows[group[0]]
        first = max(origin, page.start, start + 1 - (window or 1))
        queries, keys = ((0, *(span.stop - base for span in group)) for base in (start, first))
        runs = Runs(queries, keys, window)
        yield page, slice(row, row + stop - start), slice(first - page.start, stop - page.start), runs
