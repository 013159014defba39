"""Exact causal attention over any number of key blocks, whose results are merged by log-sum-exp (LSE).

No kernel has a gradient for its LSE, so merging under autograd would silently give wrong gradients. The backward pass
is therefore written out in `attend_backward`. Neither that function nor `attend` builds an autograd graph.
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

_FEW = 64  # up to this many queries attend to the past in one kernel call for each page


class Span(NamedTuple):
    """Queries `start` to `stop` of a document that begins at `origin`. All three are indices into the keys."""

    origin: int
    start: int
    stop: int


class Page(NamedTuple):
    """A run of keys and values that begins at token `start`. The backward pass adds to `dk` and `dv`."""

    start: int
    k: Tensor
    v: Tensor
    dk: Tensor | None = None
    dv: Tensor | None = None


class BothWays(Enum):
    """How a sliding window applies inside an image whose tokens attend to each other in both directions."""

    IN_WINDOW = auto()  # a token sees all later tokens of its image, and the earlier ones within the window
    WHOLE = auto()  # a token sees its whole image


class Images(NamedTuple):
    """Runs of tokens that attend to each other in both directions. Each is wholly in the first page of keys."""

    runs: Sequence[range] = ()
    reach: BothWays | None = None  # None in a layer that is causal for images too


NO_IMAGES = Images()


def spans_between(origins: Sequence[int], start: int, stop: int) -> list[Span]:
    """Split tokens `start` to `stop` into one span per document.

    `origins` holds the first token of each document. It is sorted and begins with 0.
    """
    first = bisect_right(origins, start) - 1
    documents = origins[first : bisect_left(origins, stop)]
    edges = pairwise([start, *documents[1:], stop])
    return [Span(origin, *edge) for origin, edge in zip(documents, edges, strict=True)]


def in_chunks(spans: Sequence[Span], size: int, ancestors: Ancestors = NO_ANCESTORS) -> list[Span]:
    """Split `spans` for chunked attention, which treats every `size` tokens of a document as a separate document.

    For a row with a shared prefix, chunks are counted from the start of that prefix (its `ancestors`).
    """
    found = []
    for span in spans:
        depth = sum(map(len, ancestors.get(span.origin, ()))) + span.start - span.origin
        for edge in range(span.start - depth % size, span.stop, size):
            found.append(Span(max(edge, span.origin), max(edge, span.start), min(edge + size, span.stop)))
    return found


def ancestors_in_chunks(spans: Sequence[Span], size: int, ancestors: Ancestors) -> Ancestors:
    """For chunked attention, keep only the shared-prefix keys that are in the same chunk as a branch's first token."""
    paths = {span.origin: ancestors[span.origin] for span in spans if span.origin in ancestors}
    return {origin: last_keys(path, sum(map(len, path)) % size) for origin, path in paths.items()}


def ancestors_seen(span: Span, ancestors: Ancestors, window: int | None) -> Sequence[range]:
    """Return the shared-prefix keys within the window of the span's first query, which sees the furthest back."""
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
    images: Images = NO_IMAGES,
) -> tuple[Tensor, Tensor]:
    """Return attention's output and LSE for `q`, which holds the queries of `spans` one after another.

    The first page must hold the keys of the spans' own tokens. All pages together must hold every key that the queries
    see. With a sliding `window`, a query sees only the last `window` keys, counting its own.
    """
    wide = sum_dtype(q.dtype)
    out, lse = q.new_empty(q.shape, dtype=wide), q.new_empty(q.shape[:2], dtype=wide)
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        q = q.contiguous()
        for page, rows, keys, shape in _blocks(pages, spans, kernel, window, ancestors, images):
            block_out, block_lse = _call(kernel.forward, shape, scale, q[rows], page.k[keys], page.v[keys])
            if shape is _Shape.DIAGONAL or isinstance(shape, Runs):
                out[rows], lse[rows] = block_out, block_lse
            else:
                merge(out[rows], lse[rows], block_out, block_lse)
    return out.to(q.dtype), lse


def attend_to_past(kernel: Kernel, q: Tensor, pages: Iterable[Page], scale: float) -> tuple[Tensor, Tensor]:
    """Return the output and LSE of unmasked attention to `pages`. With no keys, they are 0 and minus infinity."""
    if len(q) <= _FEW and (found := [_few_tokens(kernel, q, page, scale) for page in pages]):
        out, lse = found[0] if len(found) == 1 else merged(*map(torch.stack, zip(*found, strict=True)))
        out, lse = (x.unflatten(0, (len(q), -1)).transpose(1, 2) for x in (out, lse))
        return out.reshape(q.shape), lse.reshape(q.shape[:2])
    wide, size = sum_dtype(q.dtype), kernel.block_size
    out, lse = torch.zeros_like(q, dtype=wide), q.new_full(q.shape[:2], -torch.inf, dtype=wide)
    for _, keys, values, *_ in pages:
        for rows, block in product(range(0, len(q), size), range(0, len(keys), size)):
            own, seen = slice(rows, rows + size), slice(block, block + size)
            merge(out[own], lse[own], *kernel.forward(q[own], keys[seen], values[seen], False, scale))
    return out, lse


def _few_tokens(kernel: Kernel, q: Tensor, page: Page, scale: float) -> tuple[Tensor, Tensor]:
    """Attend as in decoding. Query heads that share a K/V head are passed as tokens, so each key is read once."""
    folded = q.unflatten(1, (page.k.shape[1], -1)).transpose(1, 2).flatten(0, 1)
    return kernel.forward(folded, page.k, page.v, False, scale)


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
    images: Images = NO_IMAGES,
) -> Tensor:
    """Return dQ, and add these queries' part of the key and value gradients to the pages' `dk` and `dv`."""
    dq = q.new_zeros(q.shape, dtype=sum_dtype(q.dtype))
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        grad, q, out = grad.contiguous(), q.contiguous(), out.contiguous()
        for (_, k, v, dk, dv), rows, keys, shape in _blocks(pages, spans, kernel, window, ancestors, images):
            assert dk is not None and dv is not None
            parts = _call(kernel.backward, shape, scale, grad[rows], q[rows], k[keys], v[keys], out[rows], lse[rows])
            for total, part in zip((dq[rows], dk[keys], dv[keys]), parts, strict=True):
                total.add_(part)
            del parts, part  # free these gradients before the next block's are allocated
    return dq.to(q.dtype)


def merge(out: Tensor, lse: Tensor, other_out: Tensor, other_lse: Tensor) -> None:
    """Merge the attention result for another set of keys into `out` and `lse`, in place."""
    out.lerp_(other_out.to(out.dtype), torch.sigmoid(other_lse - lse).unsqueeze(-1))
    torch.logaddexp(lse, other_lse, out=lse)


def merged(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Merge attention results for several sets of keys, stacked along dimension 0, into one output and LSE."""
    return (outs * lses.softmax(0).unsqueeze(-1)).sum(0), lses.logsumexp(0)


def with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output and LSE with attention sinks included. A sink is one extra key per head, whose value is zero.

    `attend_backward` needs no change for sinks, as long as it is given these two results.
    """
    return (out * torch.sigmoid(lse - sinks).unsqueeze(-1)).to(out.dtype), torch.logaddexp(lse, sinks.to(lse.dtype))


def sink_gradient(grad: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """Return the gradient of `sinks`. `out` and `lse` must already include the sinks (see `with_sinks`)."""
    return -((sinks - lse).exp() * (grad.to(lse.dtype) * out).sum(-1)).sum(0)


class _Shape(Enum):
    DIAGONAL = auto()  # a causal square: query i sees keys 0 to i
    FULL = auto()
    LOWER = auto()  # a causal square of keys that are not the queries' own
    EDGE = auto()  # a square at the old end of a sliding window: query i sees key i and all later keys


_Block = tuple[int, int, int, int, _Shape]  # start and stop of the queries, start and stop of the keys, shape


def _call(
    method: Callable[..., Sequence[Tensor]], shape: _Shape | Runs, scale: float, *tensors: Tensor
) -> Sequence[Tensor]:
    """Call a kernel's forward or backward `method` on one block.

    A block at the edge of a sliding window is causal once its tokens are reversed. So a kernel needs no support for
    windows.
    """
    if shape is _Shape.EDGE:
        return [x.flip(0) for x in method(*(x.flip(0) for x in tensors), True, scale)]
    return method(*tensors, shape if isinstance(shape, Runs) else shape is not _Shape.FULL, scale)


def _blocks(
    pages: Iterable[Page],
    spans: Sequence[Span],
    kernel: Kernel,
    window: int | None,
    ancestors: Ancestors,
    images: Images,
) -> Iterator[tuple[Page, slice, slice, _Shape | Runs]]:
    """Yield (page, slice of the queries, slice of the page's keys, mask shape) for each kernel call.

    For any query, the block on the diagonal comes first. Every query sees at least one key in each of its blocks, so no
    kernel has to compute an LSE over no keys.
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
        for span, row in first_rows.items() if images.reach and not number else ():
            for top, bottom, left, right, shape in _rest_of_images(span, images, window):
                queries = slice(row + top - span.start, row + bottom - span.start)
                yield page, queries, slice(left - page.start, right - page.start), shape


def _rest_of_images(span: Span, images: Images, window: int | None) -> Iterator[_Block]:
    """Yield the blocks in which the span's queries see the tokens of their own image that a causal mask hides."""
    for image in images.runs[bisect_right(images.runs, span.start, key=lambda x: x.stop) :]:
        if (start := max(span.start, image.start)) >= (stop := min(span.stop, image.stop)):
            return
        blocks = [(start, stop - 1, start + 1, stop, _Shape.EDGE), (start, stop, stop, image.stop, _Shape.FULL)]
        if window and images.reach is BothWays.WHOLE:
            first = max(start, image.start + window)  # the first query whose window ends inside the image
            blocks.append((first, stop, image.start, first - window, _Shape.FULL))
            blocks.append((first, stop, first - window, stop - window, _Shape.LOWER))
        yield from (block for block in blocks if block[0] < block[1] and block[2] < block[3])


def _sort_branches(
    first_rows: dict[Span, int], ancestors: Ancestors, window: int | None
) -> tuple[list[Rectangle], dict[Span, int]]:
    """Sort the spans that have a shared prefix into two groups, and return both.

    Spans that see their whole prefix become rectangles, and so share kernel calls. Spans whose sliding window hides a
    part of the prefix need separate calls, and are returned with the index of their first query.
    """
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
    """Yield the blocks in which `span` attends to its shared prefix, `path`, under a sliding window.

    Other rows' tokens may lie between the pieces of the prefix, and must not count towards the window. So each piece is
    shifted to close those gaps, cut into blocks, and shifted back.
    """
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
    """Return the spans whose diagonal blocks can be batched into variable-length kernel calls (`Runs`)."""
    if not kernel.takes_runs:
        return []
    if window:
        return spans if window <= kernel.block_size else []
    short = [span for span in spans if not kernel.wants_alone(span.stop - span.start)]
    return short if len(short) > 1 else []


def _cut(span: Span, keys: range, kernel: Kernel, reach: int) -> Iterator[_Block]:
    """Yield the blocks in which `span` attends to `keys`. Each query sees at most `reach` keys.

    `keys` must either end before the span starts, or include the whole span.
    """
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
    """Yield one variable-length kernel call for each group of adjacent documents.

    The call covers their diagonal blocks. With a sliding window, it also covers the earlier keys in this page that are
    within the window.
    """
    breaks = [at for at, span in enumerate(spans) if not at or not spans[at - 1].stop == span.origin == span.start]
    for group in (spans[slice(*edges)] for edges in pairwise([*breaks, len(spans)])):
        (origin, start, _), stop, row = group[0], group[-1].stop, first_rows[group[0]]
        first = max(origin, page.start, start + 1 - (window or 1))
        queries, keys = ((0, *(span.stop - base for span in group)) for base in (start, first))
        runs = Runs(queries, keys, window)
        yield page, slice(row, row + stop - start), slice(first - page.start, stop - page.start), runs
