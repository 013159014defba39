"""A batch as one stream of tokens: padding is dropped, and rows and packed documents follow each other.

Attention then needs no mask, only the places where documents begin.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from longspan.attention.blockwise import Span, spans_between
from longspan.devices import upload
from longspan.errors import Refused
from longspan.labels import IGNORE
from longspan.parallel.grid import Grid


@dataclass(frozen=True)
class Stream:
    """All tensors are [tokens] and on the host, so that cutting them up never waits for a GPU."""

    places: Tensor  # each token's index in the flattened batch
    positions: Tensor
    targets: Tensor  # the token to predict, or IGNORE
    origins: list[int]  # where each document begins
    last_position: int  # the largest in the batch, padding included: dynamic RoPE depends on it
    holed_length: int = 0  # of the longest row that has hidden tokens between real ones, with those counted

    def __len__(self) -> int:
        return len(self.places)

    def filled(self, count: int) -> "Stream":
        """With a last document of `count` unlabelled tokens, which changes no result."""
        if not count:
            return self
        places = torch.cat([self.places, self.places[:1].expand(count)])
        positions, targets = pad(self.positions, (0, count)), pad(self.targets, (0, count), value=IGNORE)
        return replace(self, places=places, positions=positions, targets=targets, origins=[*self.origins, len(self)])


@dataclass(frozen=True)
class Tile:
    """The run of tokens that the ranks' layers see at once. Tensors are of this rank's slice, on the model's device."""

    start: int
    stop: int
    spans: list[Span]  # of the queries that this rank attends with
    places: Tensor
    positions: Tensor
    labelled: Tensor  # the rows of the slice that have a target
    targets: Tensor  # those targets
    real: Tensor | None  # the rows of the slice that are no filler; None if all are
    documents: list[Span]  # of the whole tile
    continues: bool  # whether its last document goes on in the next tile
    has_labels: bool  # on any rank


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
    """From the first real token to the last, in the longest row that has hidden ones between them. 0 if none has."""
    lengths = ((real.cumsum(1) > 0) & (real.flip(1).cumsum(1) > 0).flip(1)).sum(1)
    return int(lengths.where(lengths > real.sum(1), 0).max())


def cut_tiles(stream: Stream, size: int, device: torch.device, grid: Grid, rank: int) -> list[Tile]:
    """Tiles of `size` tokens for each rank. The last is as short as it can be with equal slices."""
    length, stream, tiles = len(stream), stream.filled(-len(stream) % grid.size), []
    origins = {*stream.origins, len(stream)}
    for start in range(0, len(stream), size * grid.size):
        stop = min(start + size * grid.size, len(stream))
        columns = stream.places[start:stop], stream.positions[start:stop], stream.targets[start:stop]
        numbers = torch.arange(start, stop, device="cpu")
        places, positions, targets, numbers = (grid.deal(x).chunk(grid.size)[rank] for x in (*columns, numbers))
        labelled = (targets != IGNORE).nonzero().flatten()
        pieces = filter(None, grid.pieces(rank // grid.ulysses, stop - start))
        spans = [span for x in pieces for span in spans_between(stream.origins, start + x.start, start + x.stop)]
        places, positions, labelled, targets = (
            upload(x, device) for x in (places, positions, labelled, targets[labelled])
        )
        real = upload((numbers < length).nonzero().flatten(), device) if stop > length else None
        whole = spans_between(stream.origins, start, stop), stop not in origins, bool((columns[2] != IGNORE).any())
        tiles.append(Tile(start, stop, spans, places, positions, labelled, targets, real, *whole))
    return tiles


def _checked_positions(position_ids: Tensor, targets: Tensor) -> Tensor:
    rows, length = targets.shape
    if not isinstance(position_ids, Tensor) or position_ids.shape not in ((rows, length), (1, length), (length,)):
        raise Refused(
            f"position_ids must be a tensor of the labels' shape, {(rows, length)}, or one row of it. "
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
    # Left padding has a target too, the row's first token. It is dropped: that row alone would not train on it.
    stray = ~real & (real.cumsum(1) > 0) & (targets != IGNORE)
    if stray.any():
        row, column = stray.nonzero()[0].tolist()
        raise Refused(
            f"labels[{row}, {column + 1}] would be predicted from a token that attention_mask hides. "
            f"Set the labels of padding, and of the token after a hidden one, to {IGNORE}."
        )
    return real
