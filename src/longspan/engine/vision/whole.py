"""Keep each image inside one tile, for a model whose images attend both ways.

A tile can see only its own keys and those of earlier tiles. So an image that would cross a tile's edge moves to the
next tile, and the gap is filled with unlabelled tokens that nothing attends to. The rest of the row becomes a branch,
whose ancestors are the tokens before the gap: see `batch/prefix_tree.py`.

    text <image 1> <ima|ge 2> text      becomes      text <image 1> ....|<image 2> text
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from longspan.batch.row import IGNORE
from longspan.engine.tiled.stream import Sharing, Stream


class WholeImages(NamedTuple):
    stream: Stream
    tile_size: int
    moved: Tensor  # where each token of the original stream now is


def with_whole_images(stream: Stream, images: Sequence[range], tile_size: int, ranks: int) -> WholeImages:
    """Return the stream with gaps, and its tile size: at most `tile_size`, unless one image needs more."""
    most, edges = max(tile_size, -(-max(map(len, images)) // ranks)) * ranks, [0]
    while edges[-1] + most < len(stream):
        edges.append(edge_before(images, edges[-1] + most))
    lengths = [stop - start for start, stop in pairwise([*edges, len(stream)])]
    size = -(-max(lengths) // ranks)
    gaps = _Gaps({edge: size * ranks - x for edge, x in zip(edges[1:], lengths, strict=False) if x < size * ranks})
    moved = gaps.moved(torch.arange(len(stream), device="cpu"))
    return WholeImages(_with_gaps(stream, gaps, moved) if gaps.edges else stream, size, moved)


def edge_before(images: Sequence[range], edge: int) -> int:
    """Return `edge`, or the start of the image that a cut there would divide. `images` are sorted."""
    at = bisect_left(images, edge, key=lambda image: image.start)
    return images[at - 1].start if at and edge < images[at - 1].stop else edge


class _Gaps:
    def __init__(self, sizes: dict[int, int]) -> None:
        """`sizes` says how many tokens go in before which token."""
        self.sizes, self.edges, self._shifts = sizes, list(sizes), list(accumulate(sizes.values(), initial=0))

    def index(self, token: int) -> int:
        return token + self._shifts[bisect_right(self.edges, token)]

    def moved(self, tokens: Tensor) -> Tensor:
        return (
            tokens + tokens.new_tensor(self._shifts)[torch.bucketize(tokens, tokens.new_tensor(self.edges), right=True)]
        )

    def path(self, pieces: Iterable[range]) -> list[range]:
        found = []
        for piece in filter(None, pieces):
            inner = self.edges[bisect_right(self.edges, piece.start) : bisect_left(self.edges, piece.stop)]
            for start, stop in pairwise([piece.start, *inner, piece.stop]):
                found.append(range(self.index(start), self.index(start) + stop - start))
        return found


def _with_gaps(stream: Stream, gaps: _Gaps, moved: Tensor) -> Stream:
    def spread(values: Tensor, filler: int) -> Tensor:
        return values.new_full([int(moved[-1]) + 1], filler).index_put_([moved], values)

    old = stream.sharing or _unshared(stream)
    ancestors = dict(old.ancestors)
    for edge in gaps.edges:
        if (origin := stream.origins[bisect_right(stream.origins, edge) - 1]) < edge:
            ancestors[edge] = [*old.ancestors.get(origin, ()), range(origin, edge)]
    sharing = Sharing(
        ancestors={gaps.index(origin): gaps.path(path) for origin, path in ancestors.items()},
        counts=spread(old.counts, 0),
        further=torch.cat([moved[old.further[:, :1]], old.further[:, 1:]], 1),
        batches=[batch._replace(pieces=gaps.path(batch.pieces)) for batch in old.batches],
        paths=[gaps.path(path) for path in old.paths],
    )
    fillers = (gaps.index(edge) - size for edge, size in gaps.sizes.items())
    return replace(
        stream,
        places=spread(stream.places, int(stream.places[0])),
        positions=spread(stream.positions, 0),
        targets=spread(stream.targets, IGNORE),
        origins=sorted({*map(gaps.index, [*stream.origins, *gaps.edges]), *fillers}),
        sharing=sharing,
    )


def _unshared(stream: Stream) -> Sharing:
    paths = [[range(*edges)] for edges in pairwise([*stream.origins, len(stream)])]
    return Sharing({}, (stream.targets != IGNORE).long(), stream.targets.new_zeros(0, 3), stream.batches, paths)
