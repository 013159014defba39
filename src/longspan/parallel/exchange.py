"""Move tensors between ranks before and after attention, for sequence parallelism.

Outside attention, a rank has all heads for its slice of a tile. Inside, it has some heads for more tokens:

    in a slice      queries [slice, all heads, dim]         keys [slice, all K/V heads, dim]
    at attention    queries [team's tokens, my heads, dim]  keys [whole tile, my K/V heads, dim]

A team is a group of ranks that split the heads among them (see `grid.py`). Queries move only within a team, as in
Ulysses. Keys go to every team (an all-gather), and their gradients come back to be summed (a reduce-scatter). Queries
and keys travel in the same all-to-all, so combining both methods needs no extra round trips or process groups.

To overlap the exchange with attention, a rank's heads are split into groups. With three groups:

    arriving     | 0 | 1 | 2 |
    attention        | 0 | 1 | 2 |
    returning            | 0 | 1 | 2 |
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from longspan.attention.kernel import sum_dtype
from longspan.parallel.grid import Grid, shares
from longspan.parallel.ranks import Ranks, Transfer, all_gather
from longspan.utils.devices import upload


class HeadGroup(NamedTuple):
    """Heads that are exchanged and computed together. The slices count among the heads of one rank.

    Groups may share a K/V head. Then it arrives with the first of them, and its gradient leaves with the last.
    """

    queries: slice
    kv: slice
    arriving: slice  # all of `kv`, or empty
    leaving: slice  # all of `kv`, or empty


# Takes a group, its queries and its arriving keys. Returns the queries and the leaving keys to send back.
Compute = Callable[[HeadGroup, list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]


class Exchange:
    """Moves tensors between the two layouts in this module's docstring.

    In the methods, `queries` means any tensors with one entry per query, such as attention's output. `keys` means any
    tensors with one entry per key, such as the values.
    """

    def __init__(self, ranks: Ranks, grid: Grid, query_heads: int, kv_heads: int, device: torch.device) -> None:
        self.ranks, self.grid, self._kv_heads = ranks, grid, kv_heads
        self.team, self._member = divmod(ranks.rank, grid.ulysses)
        # The next three lists have one entry for each rank of a team.
        self._heads = shares(query_heads, grid.ulysses)
        needed = [_kv_heads_of(heads, query_heads // kv_heads) for heads in self._heads]
        self._kv = [upload(torch.tensor(heads, device="cpu"), device) for heads in needed]
        self._whole = self._groups(1)[0]

    @property
    def heads(self) -> slice:
        """The query heads that this rank attends with."""
        return self._heads[self._member]

    @property
    def own_kv_heads(self) -> int:
        """The number of K/V heads on this rank during attention."""
        return len(self._kv[self._member])

    @property
    def most_kv_heads(self) -> int:
        """The largest number of K/V heads on any rank during attention."""
        return max(map(len, self._kv))

    @property
    def most_groups(self) -> int:
        """The most groups that every rank can split its heads into, such that each group has something to send."""
        return min(map(_count, self._heads)) if self.grid.ulysses > 1 else self._kv_heads

    def around(self, compute: Compute, queries: list[Tensor], keys: list[Tensor], groups: int = 1) -> list[Tensor]:
        """Trade tokens for heads, `compute`, and trade back. Return the resulting queries, then the keys.

        With several `groups`, each is computed while the next one arrives and the one before it returns.
        """
        if self.ranks.size == 1:
            return [x for results in compute(self._whole[0], queries, keys) for x in results]
        turns = self._groups(min(groups, self.most_groups))
        overlaps = len(turns) > 1
        arriving = [self._scatter(turns[0], queries, keys, overlaps)]
        returning, returned = [], []
        for number, turn in enumerate(turns):
            if number + 1 < len(turns):
                arriving.append(self._scatter(turns[number + 1], queries, keys, overlaps))
            results = compute(turn[self._member], *self._scattered(arriving[number].wait(), len(keys)))
            returning.append(self._gather(turn, *results, overlaps))
            returned_keys = len(results[1])
            del results  # what was sent need not stay while the next group is computed
            if number:
                returned.append(returning[number - 1].wait())
        return self._gathered([*returned, returning[-1].wait()], returned_keys)

    def scatter_keys(self, keys: list[Tensor]) -> list[Tensor]:
        """Trade this rank's slice of `keys`, with all heads, for its heads of the whole tile."""
        if self.ranks.size == 1:
            return keys
        return self._scattered(self._scatter(self._whole, [], keys, overlaps=False).wait(), len(keys))[1]

    def gather_keys(self, keys: list[Tensor]) -> list[Tensor]:
        """Undo `scatter_keys`. Where several ranks hold the same key, their tensors are summed, as gradients need."""
        if self.ranks.size == 1:
            return keys
        return self._gathered([self._gather(self._whole, [], keys, overlaps=False).wait()], len(keys))

    def for_team(self, own: Tensor) -> Tensor:
        """Concatenate `own` over the ranks of this team. For per-query data that is the same for all heads."""
        if self.grid.ulysses == 1:
            return own
        outgoing = [[own] if is_mate else [] for _, is_mate in self._peers()]
        incoming = self.ranks.all_to_all(outgoing, [[x.shape for x in each] for each in outgoing], like=own)
        return torch.cat([x for each in incoming for x in each])

    def _groups(self, count: int) -> list[Sequence[HeadGroup]]:
        """Return `count` turns. A turn has one group for each rank of a team."""
        by_member = (
            head_groups(_count(heads), len(kv), count) for heads, kv in zip(self._heads, self._kv, strict=True)
        )
        return list(zip(*by_member, strict=True))

    # Between two ranks, a message holds the keys and then, if the ranks are in one team, the queries.

    def _scatter(
        self, turn: Sequence[HeadGroup], queries: Sequence[Tensor], keys: Sequence[Tensor], overlaps: bool
    ) -> Transfer:
        keys_for = [[x.index_select(1, kv[to.arriving]) for x in keys] for kv, to in zip(self._kv, turn, strict=True)]
        outgoing = [
            keys_for[member] + [x[:, self._heads[member]][:, turn[member].queries] for x in queries if is_mate]
            for member, is_mate in self._peers()
        ]
        mine = [x.shape for x in outgoing[self.ranks.rank]]
        shapes = [mine if is_mate else mine[: len(keys)] for _, is_mate in self._peers()]
        return self._start(outgoing, shapes, overlaps)

    def _scattered(self, incoming: list[list[Tensor]], keys: int) -> tuple[list[Tensor], list[Tensor]]:
        """Join the messages of one `_scatter` into (queries, keys)."""
        joined = [_joined(parts, 0) for parts in _by_tensor(incoming)]
        return joined[keys:], [self.grid.undeal(x) for x in joined[:keys]]

    def _gather(
        self, turn: Sequence[HeadGroup], queries: Sequence[Tensor], keys: Sequence[Tensor], overlaps: bool
    ) -> Transfer:
        key_slices = [self.grid.deal(x).chunk(self.grid.size) for x in keys]
        query_slices = [x.chunk(self.grid.ulysses) for x in queries]
        outgoing, shapes = [], []
        for rank, (member, is_mate) in enumerate(self._peers()):
            outgoing.append([x[rank] for x in key_slices] + [x[member] for x in query_slices if is_mate])
            heads = [_count(turn[member].leaving)] * len(keys) + [_count(turn[member].queries)] * len(queries)
            shapes.append([(len(x), count, x.shape[2]) for x, count in zip(outgoing[-1], heads, strict=False)])
        return self._start(outgoing, shapes, overlaps)

    def _gathered(self, turns: list[list[list[Tensor]]], keys: int) -> list[Tensor]:
        """Join the messages of each turn's `_gather` into the queries, then the keys."""
        by_tensor = _by_tensor([turn[rank] for rank in range(self.ranks.size) for turn in turns])
        summed = [self._summed(parts) for parts in by_tensor[:keys]]  # first, because it takes the most memory
        return [*(_joined(parts, 1) for parts in by_tensor[keys:]), *summed]

    def _start(
        self, outgoing: list[list[Tensor]], shapes: Sequence[Sequence[Sequence[int]]], overlaps: bool
    ) -> Transfer:
        if sum(map(bool, outgoing)) == 1:  # no keys, and a team of one rank
            return Transfer(outgoing)
        return self.ranks.start_all_to_all(outgoing, shapes, outgoing[self.ranks.rank][-1], overlaps)

    def _peers(self) -> list[tuple[int, bool]]:
        """Return, for every rank, its index within its team and whether it is in this rank's team."""
        return [(member, team == self.team) for team in range(self.grid.gather) for member in range(self.grid.ulysses)]

    def _summed(self, parts: Sequence[Tensor]) -> Tensor:
        copies = torch.cat(list(parts), 1)
        total = copies.new_zeros(len(copies), self._kv_heads, copies.shape[2], dtype=sum_dtype(copies.dtype))
        return total.index_add_(1, torch.cat(self._kv * self.grid.gather), copies.to(total.dtype)).to(copies.dtype)


def head_groups(query_heads: int, kv_heads: int, count: int) -> list[HeadGroup]:
    """Split a rank's heads into `count` groups. A group has whole K/V heads, or some of the queries of one."""
    each, groups = query_heads // kv_heads, []
    parts = shares(kv_heads, min(count, kv_heads))
    for kv, ways in zip(parts, map(_count, shares(count, len(parts))), strict=True):
        first, none = kv.start * each, slice(0, 0)
        for way, own in enumerate(shares(_count(kv) * each, ways)):
            queries = slice(first + own.start, first + own.stop)
            groups.append(HeadGroup(queries, kv, kv if way == 0 else none, kv if way == ways - 1 else none))
    return groups


def heads_on_rank(grid: Grid, rank: int, query_heads: int, kv_heads: int) -> tuple[int, int]:
    """How many query heads and K/V heads a rank attends with."""
    own = shares(query_heads, grid.ulysses)[rank % grid.ulysses]
    return own.stop - own.start, len(_kv_heads_of(own, query_heads // kv_heads))


def whole_tile(ranks: Ranks, grid: Grid, own: Tensor) -> Tensor:
    """Gather all ranks' slices into the whole tile, in token order. Gradients return to each token's rank."""
    if ranks.size == 1:
        return own
    return grid.undeal(torch.cat(all_gather(ranks, own, [own.shape] * ranks.size)))


def own_slice(ranks: Ranks, grid: Grid, whole: Tensor) -> Tensor:
    return whole if ranks.size == 1 else grid.deal(whole).chunk(grid.size)[ranks.rank]


def _kv_heads_of(heads: slice, group: int) -> list[int]:
    """Return the K/V heads that the query `heads` need, when `group` query heads share each K/V head.

    Kernels need equally many query heads for every K/V head, so a K/V head may be repeated. For example, query heads 0
    to 5 with a `group` of 4 get [0, 0, 1].
    """
    served = Counter(head // group for head in range(heads.start, heads.stop))
    unit = math.gcd(*served.values())
    return [kv_head for kv_head, count in served.items() for _ in range(count // unit)]


def _by_tensor(messages: Sequence[Sequence[Tensor]]) -> list[list[Tensor]]:
    """Return the first tensors of all `messages`, then the second ones, and so on. Messages may differ in length."""
    return [[each[index] for each in messages if index < len(each)] for index in range(max(map(len, messages)))]


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _count(heads: slice) -> int:
    return heads.stop - heads.start
