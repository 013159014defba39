"""How sequence parallelism divides attention among ranks.

The ranks form equal teams. Each team takes a part of a tile's queries, and the ranks in a team split the heads. A
single team is pure Ulysses. With teams of one rank, every rank gathers all K/V, which is the `gather` mode. A team has
consecutive ranks, so that it can fit on one machine.
"""

import math
import os
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from longspan.utils.errors import Refused

MODES = ("auto", "ulysses", "gather")


class Grid(NamedTuple):
    ulysses: int = 1  # the number of ranks in a team
    gather: int = 1  # the number of teams

    @property
    def size(self) -> int:
        return self.ulysses * self.gather

    def __str__(self) -> str:
        return " x ".join(f"{ways}-way {name}" for name, ways in self._asdict().items() if ways > 1)

    def pieces(self, team: int, length: int) -> list[range]:
        """Return the ranges of tokens whose queries `team` computes. `length` must be a multiple of the rank count.

        Late queries see more keys than early ones. To balance the work, each team takes one early piece of the tile and
        the matching piece from its end (zigzag).
        """
        if self.gather == 1:
            return [range(length)]
        late = length // self.gather // 2
        early = length // self.gather - late
        return [range(team * early, (team + 1) * early), range(length - (team + 1) * late, length - team * late)]

    def slice_of(self, rank: int, tile: range) -> list[range]:
        """Return the ranges of `tile` that make up the slice of `rank`, in order."""
        team, member = divmod(rank, self.ulysses)
        size, found = len(tile) // self.size, []
        start = member * size  # where the slice starts, relative to the current piece
        for piece in self.pieces(team, len(tile)):
            found.append(tile[piece.start : piece.stop][max(start, 0) : max(start + size, 0)])
            start -= len(piece)
        return list(filter(None, found))

    def deal(self, tile: Tensor) -> Tensor:
        """Reorder a tile's tokens so that rank 0's slice comes first, then rank 1's, and so on."""
        if self.gather == 1:
            return tile
        pieces = (piece for team in range(self.gather) for piece in self.pieces(team, len(tile)))
        return torch.cat([tile[piece.start : piece.stop] for piece in pieces])

    def undeal(self, slices: Tensor) -> Tensor:
        """The inverse of `deal`."""
        if self.gather == 1:
            return slices
        pieces = slices.split([len(piece) for piece in self.pieces(0, len(slices))] * self.gather)
        return torch.cat([*pieces[::2], *pieces[::-2]])


class GridChoice(NamedTuple):
    grid: Grid
    reason: str


def choose_grid(mode: str, ranks: int, heads: int, tensor_size: int = 1) -> GridChoice:
    """Choose the team size and the number of teams for `mode`.

    `auto` takes the largest team size that divides both the ranks and the heads. Ulysses is preferred because it splits
    K/V among the ranks, while gather copies K/V to each.
    """
    heads //= tensor_size
    if mode not in MODES:
        raise Refused(f"sequence_parallel_mode cannot be {mode!r}. Use one of: {', '.join(MODES)}.")
    if mode == "ulysses" and ranks > heads:
        raise Refused(
            f"sequence_parallel_mode ulysses gives each rank some heads, and {ranks} ranks are more than the model's "
            f"{heads} heads. Use sequence_parallel_mode auto."
        )
    if mode != "auto":
        return GridChoice(Grid(ranks, 1) if mode == "ulysses" else Grid(1, ranks), "set by sequence_parallel_mode")
    team, reason = math.gcd(ranks, heads), f"auto: the largest ulysses group that divides the {heads} heads"
    local = os.environ.get("LOCAL_WORLD_SIZE")
    if local and local != os.environ.get("WORLD_SIZE"):
        team, reason = math.gcd(team, max(1, int(local) // tensor_size)), f"{reason} and stays on one machine"
    return GridChoice(Grid(team, ranks // team), reason)


def shares(count: int, ways: int) -> list[slice]:
    """Split `count` items into `ways` consecutive slices, whose lengths differ by at most one."""
    return [slice(*edges) for edges in pairwise(way * count // ways for way in range(ways + 1))]
