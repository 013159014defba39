"""Who attends with what: ranks form teams, which divide a tile's queries, and a team's members divide the heads.

One team is pure Ulysses. Teams of one are pure gather. Teams are runs of ranks, so that they lie within a machine.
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
    ulysses: int = 1  # ranks in a team
    gather: int = 1  # teams

    @property
    def size(self) -> int:
        return self.ulysses * self.gather

    def __str__(self) -> str:
        return " x ".join(f"{ways}-way {name}" for name, ways in self._asdict().items() if ways > 1)

    def pieces(self, team: int, length: int) -> list[range]:
        """The team's tokens in a tile of `length`, which the ranks divide.

        Late queries meet more keys than early ones, so a team takes an early piece and its mirror image (zigzag).
        """
        if self.gather == 1:
            return [range(length)]
        late = length // self.gather // 2
        early = length // self.gather - late
        return [range(team * early, (team + 1) * early), range(length - (team + 1) * late, length - team * late)]

    def slice_of(self, rank: int, tile: range) -> list[range]:
        """The rank's tokens, in order."""
        team, member = divmod(rank, self.ulysses)
        size, found = len(tile) // self.size, []
        start = member * size  # among the team's tokens that are still to come
        for piece in self.pieces(team, len(tile)):
            found.append(tile[piece.start : piece.stop][max(start, 0) : max(start + size, 0)])
            start -= len(piece)
        return list(filter(None, found))

    def deal(self, tile: Tensor) -> Tensor:
        """A tile's tokens reordered so that each rank's slice follows the last one's."""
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
    """`auto` takes as much Ulysses as is even, since that divides K/V among the ranks and gather does not."""
    heads //= tensor_size
    if mode not in MODES:
        raise Refused(f"sequence_parallel_mode cannot be {mode!r}. Use one of: {', '.join(MODES)}.")
    if mode == "ulysses" and ranks > heads:
        raise Refused(
            f"sequence_parallel_mode ulysses gives each rank some heads, and {ranks} ranks are more than the model's "
            f"{heads}. Use sequence_parallel_mode auto."
        )
    if mode != "auto":
        return GridChoice(Grid(ranks, 1) if mode == "ulysses" else Grid(1, ranks), "set by sequence_parallel_mode")
    team, reason = math.gcd(ranks, heads), f"auto: ulysses as far as it divides the {heads} heads"
    local = os.environ.get("LOCAL_WORLD_SIZE")
    if local and local != os.environ.get("WORLD_SIZE"):
        team, reason = math.gcd(team, max(1, int(local) // tensor_size)), f"{reason} and stays on one machine"
    return GridChoice(Grid(team, ranks // team), reason)


def shares(count: int, ways: int) -> list[slice]:
    """`count` things in `ways` runs, which differ in length by one at most."""
    return [slice(*edges) for edges in pairwise(way * count // ways for way in range(ways + 1))]
