"""Turn a batch into one **stream** of tokens, without padding, and cut the stream into tiles.

Rows and packed documents follow each other in the stream, so attention needs no mask, only the index at which each
document begins. If rows share a prefix, a document holds only the tokens after that prefix (its branch), and also
attends to the prefix (its ancestors). See `batch/prefix_tree.py`.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from longspan.attention.ancestors import Ancestors
from longspan.attention.blockwise import Span, spans_between
from longspan.batch.row import IGNORE
from longspan.parallel.grid import Grid
from longspan.utils.devices import upload
from longspan.utils.errors import Refused


class BalanceBatch(NamedTuple):
    """A group of rows over which one load-balancing loss is computed."""

    share: float  # these rows' fraction of the call's labelled tokens
    pieces: Sequence[range]  # these rows' ranges of the stream; a shared range is listed once per row


@dataclass(frozen=True)
class Sharing:
    """What a stream with shared prefixes needs to give the same loss as its rows would give separately."""

    ancestors: Ancestors
    counts: Tensor  # [tokens]: how many rows train each token's target
    further: Tensor  # [n, 3]: a shared token's index, another target that it has, and how many rows train that
    batches: Sequence[BalanceBatch]
    paths: Sequence[Sequence[range]]  # each row's ranges of the stream, with the rows in their original order


@dataclass(frozen=True)
class Stream:
    """A batch's tokens in one sequence. Tensors are [tokens] and on the CPU, so slicing never waits for a GPU."""

    places: Tensor  # each token's index in the flattened batch
    positions: Tensor
    targets: Tensor  # the token to predict, or IGNORE
    origins: list[int]  # where each document begins
    last_position: int  # the batch's largest position, padding included, which dynamic RoPE depends on
    # If the mask hides tokens in the middle of any row: the longest such row's length, hidden tokens included.
    holed_length: int = 0
    sharing: Sharing | None = None
    images: Sequence[range] = ()  # runs of tokens that attend both ways in some layers; each must lie in one tile

    def __len__(self) -> int:
        return len(self.places)

    @property
    def batches(self) -> Sequence[BalanceBatch]:
        return self.sharing.batches if self.sharing else [BalanceBatch(1.0, [range(len(self))])]

    def all_targets(self) -> Tensor:
        """Return [targets, 3], sorted by token: the token's stream index, a target, and how many rows train it."""
        tokens = (self.targets != IGNORE).nonzero().flatten()
        if not self.sharing:
            return torch.stack([tokens, self.targets[tokens], torch.ones_like(tokens)], 1)
        first = torch.stack([tokens, self.targets[tokens], self.sharing.counts[tokens]], 1)
        every = torch.cat([first, self.sharing.further])
        return every[every[:, 0].argsort(stable=True)]

    def numbers_of_rows(self) -> Iterator[Tensor]:
        """Yield, for each original row, the indices of its tokens in the stream."""
        paths = self.sharing.paths if self.sharing else ([range(*x)] for x in pairwise([*self.origins, len(self)]))
        return (torch.cat([torch.arange(x.start, x.stop, device="cpu") for x in path]) for path in paths)

    def find_targets(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """Return the index in `all_targets` of each (token, target) pair."""
        every = self.all_targets()
        keys, order = (every[:, 0] * 2**32 + every[:, 1]).sort()
        return order[torch.searchsorted(keys, tokens * 2**32 + targets)]

    def filled(self, count: int) -> "Stream":
        """Return the stream padded with a last document of `count` unlabelled tokens, which changes no result."""
        if not count:
            return self
        places = torch.cat([self.places, self.places[:1].expand(count)])
        positions, targets = pad(self.positions, (0, count)), pad(self.targets, (0, count), value=IGNORE)
        return replace(self, places=places, positions=positions, targets=targets, origins=[*self.origins, len(self)])


@dataclass(frozen=True)
class Tile:
    """The tokens that a layer sees at once, over all ranks. Tensors cover this rank's slice, and are on the device."""

    start: int
    stop: int
    spans: list[Span]  # the tokens whose queries this rank computes attention for, split by document
    places: Tensor
    positions: Tensor
    labelled: Tensor  # indices in the slice of the tokens that have a target, repeated if a token has several
    targets: Tensor  # the target for each entry of `labelled`
    real: Tensor | None  # indices in the slice of the tokens that are not padding; None if there is no padding
    documents: list[Span]  # the documents in the whole tile, not only in this rank's slice
    continues: bool  # whether its last document goes on in the next tile
    has_labels: bool  # whether any rank's slice has a label
    counts: Tensor | None  # how many rows train each target; None if no labelled token is shared
    ancestors: Ancestors  # the shared prefix that each document attends to, for the whole stream
    target_numbers: Tensor  # the index of each of `targets` in `Stream.all_targets`; on the CPU
    images: Sequence[range] = ()  # as in `Stream`, and for the whole stream


class MixerRun(NamedTuple):
    """A run of tokens that a recurrent module (a mixer) or sparse attention's indexer processes in one call.

    The state after a run is identified by that run's `stop`.
    """

    start: int
    stop: int
    source: int | None  # the `stop` of the run whose state this run starts from; None at the start of a row
    is_kept: bool  # whether a later tile needs the state after this run


def targets_of(labels: Tensor) -> Tensor:
    """What each token predicts: the next one's label."""
    return pad(labels[:, 1:], (0, 1), value=IGNORE)


def make_stream(targets: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None) -> Stream:
    """Read a [rows, length] batch as transformers does. Without a mask, a jump in positions begins a document."""
    targets = targets.cpu().long()
    positions = torch.arange(targets.shape[1]) if position_ids is None else _checked_positions(position_ids, targets)
    positions = positions.expand_as(targets)
    if attention_mask is None:
        real = torch.ones_like(targets, dtype=torch.bool)
        begins = pad(positions.diff() != 1, (1, 0), value=True)
    else:
        real = _checked_mask(attention_mask, targets)
        begins = real & (real.cumsum(1) == 1)
    places = real.flatten().nonzero().flatten()
    origins = begins[real].nonzero().flatten().tolist()
    return Stream(places, positions[real], targets[real], origins, int(positions.max()), holed_length(real))


def holed_length(real: Tensor) -> int:
    """The length of the longest row that has masked tokens between real ones, or 0 if there is no such row.

    The length runs from the row's first real token to its last.
    """
    lengths = ((real.cumsum(1) > 0) & (real.flip(1).cumsum(1) > 0).flip(1)).sum(1)
    return int(lengths.where(lengths > real.sum(1), 0).max())


def cut_tiles(stream: Stream, size: int, device: torch.device, grid: Grid, rank: int) -> list[Tile]:
    """Cut the stream into tiles of `size` tokens per rank. The last tile is padded only until its slices are equal."""
    length, stream, tiles = len(stream), stream.filled(-len(stream) % grid.size), []
    origins, ancestors = {*stream.origins, len(stream)}, stream.sharing.ancestors if stream.sharing else {}
    starts, every_target = range(0, len(stream), size * grid.size), stream.all_targets()
    edges = torch.searchsorted(
        every_target[:, 0].contiguous(), torch.tensor(starts[1:], dtype=torch.long, device="cpu")
    )
    for start, (first, last) in zip(starts, pairwise([0, *edges.tolist(), len(every_target)]), strict=True):
        stop = min(start + size * grid.size, len(stream))
        numbers = slice_numbers(start, stop, grid, rank)
        rows = _rows_in_slice(every_target[first:last, 0], numbers, start, stop)
        own = first + (rows >= 0).nonzero().flatten()
        labelled, targets, counts = rows[rows >= 0], every_target[own, 1], every_target[own, 2]
        pieces = filter(None, grid.pieces(rank // grid.ulysses, stop - start))
        tile = Tile(
            start=start,
            stop=stop,
            spans=[span for x in pieces for span in spans_between(stream.origins, start + x.start, start + x.stop)],
            places=upload(stream.places[numbers], device),
            positions=upload(stream.positions[numbers], device),
            labelled=upload(labelled, device),
            targets=upload(targets, device),
            real=upload((numbers < length).nonzero().flatten(), device) if stop > length else None,
            documents=spans_between(stream.origins, start, stop),
            continues=stop not in origins,
            has_labels=first < last,
            counts=upload(counts, device) if counts.sum() > len(labelled.unique_consecutive()) else None,
            ancestors=ancestors,
            target_numbers=own,
            images=stream.images,
        )
        tiles.append(tile)
    return tiles


def forks_in(tiles: Sequence[Tile]) -> set[int]:
    """The stream indices at which rows fork: one past the last token of each shared prefix."""
    return {path[-1].stop for path in tiles[0].ancestors.values()}


def mixer_runs(tiles: Sequence[Tile]) -> list[list[MixerRun]]:
    """Split each tile's documents into runs that end at the forks, since a branch needs the recurrent state there."""
    forks = sorted(forks_in(tiles))
    sources: list[list[tuple[int, int, int | None]]] = []
    for tile in tiles:
        sources.append([])
        for origin, start, stop in tile.documents:
            for left, right in pairwise([start, *forks[bisect_right(forks, start) : bisect_left(forks, stop)], stop]):
                path = tile.ancestors.get(origin)
                sources[-1].append((left, right, left if left > origin else path[-1].stop if path else None))
    kept = {x for tile, runs in zip(tiles, sources, strict=True) for *_, x in runs if x and x <= tile.start}
    return [[MixerRun(start, stop, source, stop in kept) for start, stop, source in runs] for runs in sources]


def depths_in(tile: Tile) -> Tensor:
    """For each token of the whole tile, how many tokens come before it in its row. The result is on the CPU."""
    firsts = (sum(map(len, tile.ancestors.get(origin, ()))) + start - origin for origin, start, _ in tile.documents)
    runs = zip(firsts, tile.documents, strict=True)
    return torch.cat([torch.arange(first, first + x.stop - x.start, device="cpu") for first, x in runs])


def slice_numbers(start: int, stop: int, grid: Grid, rank: int) -> Tensor:
    """The stream indices in `rank`'s slice of the tile from `start` to `stop`. The result is on the CPU."""
    return grid.deal(torch.arange(start, stop, device="cpu")).chunk(grid.size)[rank]


def _rows_in_slice(tokens: Tensor, numbers: Tensor, start: int, stop: int) -> Tensor:
    """Convert a tile's `tokens` from stream indices to indices in the slice `numbers`; -1 if another rank has one."""
    row_of = numbers.new_full([stop - start], -1)
    row_of[numbers - start] = torch.arange(len(numbers), device="cpu")
    return row_of[tokens - start]


def _checked_positions(position_ids: Tensor, targets: Tensor) -> Tensor:
    rows, length = targets.shape
    if not isinstance(position_ids, Tensor) or position_ids.shape not in ((rows, length), (1, length), (length,)):
        raise Refused(
            f"position_ids must be a tensor of the labels' shape, {(rows, length)}, or a single row of that length. "
            "Text needs no separate positions for time, height and width."
        )
    return position_ids.cpu()


def _checked_mask(attention_mask: Tensor, targets: Tensor) -> Tensor:
    if not isinstance(attention_mask, Tensor) or attention_mask.shape != targets.shape:
        raise Refused(
            f"attention_mask must be a padding mask of the labels' shape, {tuple(targets.shape)}. "
            "To pack documents, pass position_ids that restart, and no mask."
        )
    real = attention_mask.cpu().bool()
    if not real.any():
        raise Refused("attention_mask hides every token of the batch. Mark real tokens with 1.")
    # The last token of left padding has a target too: the row's first real token. That target is dropped rather than
    # refused, because the same row without padding would not train on it.
    stray = ~real & (real.cumsum(1) > 0) & (targets != IGNORE)
    if stray.any():
        row, column = stray.nonzero()[0].tolist()
        raise Refused(
            f"labels[{row}, {column + 1}] would be predicted from a token that attention_mask hides. "
            f"Set the labels of padding, and of the token after a hidden one, to {IGNORE}."
        )
    return real
