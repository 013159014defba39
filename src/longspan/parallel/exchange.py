"""Move tensors between ranks before and after attention, for sequence parallelism.

Outside attention, a rank has all heads for its slice of a tile. Inside, it has some heads for more tokens:

    in a slice      queries [slice, all heads, dim]         keys [slice, all K/V heads, dim]
    at attention    queries [team's tokens, my heads, dim]  keys [whole tile, my K/V heads, dim]

A team is a group of ranks that split the heads among them (see `grid.py`). Queries move only within a team, as in
Ulysses. Keys go to every team (an all-gather), and their gradients come back to be summed (a reduce-scatter). Queries
and keys travel in the same all-to-all, so combining both methods needs no extra round trips or process groups.
"""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from longspan.attention.kernel import sum_dtype
from longspan.parallel.grid import Grid, shares
from longspan.parallel.ranks import Ranks, all_gather
from longspan.utils.devices import upload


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

    @property
    def heads(self) -> slice:
        """The query heads that this rank attends with."""
        return self._heads[self._member]

    @property
    def most_kv_heads(self) -> int:
        """The largest number of K/V heads on any rank during attention."""
        return max(map(len, self._kv))

    def scatter_heads(self, queries: Sequence[Tensor], keys: Sequence[Tensor] = ()) -> list[Tensor]:
        """Trade this rank's slice, with all heads, for its heads of more tokens. Return the queries, then the keys."""
        staying, queries = self._sort(queries)
        if self.ranks.size == 1 or not (queries or keys):
            return [*staying, *keys]
        keys_for = [[x.index_select(1, heads) for x in keys] for heads in self._kv]
        outgoing = [
            keys_for[member] + [x[:, self._heads[member]] for x in queries if is_mate]
            for member, is_mate in self._peers()
        ]
        mine = [x.shape for x in outgoing[self.ranks.rank]]
        shapes = [mine if is_mate else mine[: len(keys)] for _, is_mate in self._peers()]
        incoming = self.ranks.all_to_all(outgoing, shapes, like=queries[0] if queries else keys[0])
        key_parts, query_parts = self._by_tensor(incoming, len(keys))
        return [*staying, *map(torch.cat, query_parts), *(self.grid.undeal(torch.cat(parts)) for parts in key_parts)]

    def for_team(self, own: Tensor) -> Tensor:
        """Concatenate `own` over the ranks of this team. For per-query data that is the same for all heads."""
        if self.grid.ulysses == 1:
            return own
        outgoing = [[own] if is_mate else [] for _, is_mate in self._peers()]
        incoming = self.ranks.all_to_all(outgoing, [[x.shape for x in each] for each in outgoing], like=own)
        return torch.cat([x for each in incoming for x in each])

    def gather_heads(self, queries: Sequence[Tensor], keys: Sequence[Tensor] = ()) -> list[Tensor]:
        """Undo `scatter_heads`. Where several ranks hold the same key, their tensors are summed, as gradients need."""
        staying, queries = self._sort(queries)
        if self.ranks.size == 1 or not (queries or keys):
            return [*staying, *keys]
        key_slices = [self.grid.deal(x).chunk(self.grid.size) for x in keys]
        query_slices = [x.chunk(self.grid.ulysses) for x in queries]
        outgoing, shapes = [], []
        for rank, (member, is_mate) in enumerate(self._peers()):
            outgoing.append([x[rank] for x in key_slices] + [x[member] for x in query_slices if is_mate])
            own = self._heads[member]
            heads = [len(self._kv[member])] * len(keys) + [own.stop - own.start] * len(queries)
            shapes.append([(len(x), count, x.shape[2]) for x, count in zip(outgoing[-1], heads, strict=False)])
        incoming = self.ranks.all_to_all(outgoing, shapes, like=queries[0] if queries else keys[0])
        key_parts, query_parts = self._by_tensor(incoming, len(keys))
        return [*staying, *(torch.cat(parts, 1) for parts in query_parts), *map(self._summed, key_parts)]

    def _sort(self, queries: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Return (queries that stay on this rank, queries to send). In a team of one rank, all stay."""
        return (queries, ()) if self.grid.ulysses == 1 else ((), queries)

    def _peers(self) -> list[tuple[int, bool]]:
        """Return, for every rank, its index within its team and whether it is in this rank's team."""
        return [(member, team == self.team) for team in range(self.grid.gather) for member in range(self.grid.ulysses)]

    def _by_tensor(self, incoming: list[list[Tensor]], keys: int) -> tuple[list[list[Tensor]], list[list[Tensor]]]:
        """Regroup the received parts by tensor: each key tensor's from all ranks, each query tensor's from the team."""
        count = len(incoming[self.ranks.rank])
        parts = [[tensors[index] for tensors in incoming if index < len(tensors)] for index in range(count)]
        return parts[:keys], parts[keys:]

    def _summed(self, parts: Sequence[Tensor]) -> Tensor:
        copies = torch.cat(list(parts), 1)
        total = copies.new_zeros(len(copies), self._kv_heads, copies.shape[2], dtype=sum_dtype(copies.dtype))
        return total.index_add_(1, torch.cat(self._kv * self.grid.gather), copies.to(total.dtype)).to(copies.dtype)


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
    return grid.deal(whole).chunk(grid.size)[ranks.rank]


def _kv_heads_of(heads: slice, group: int) -> list[int]:
    """Return the K/V heads that the query `heads` need, when `group` query heads share each K/V head.

    Kernels need equally many query heads for every K/V head, so a K/V head may be repeated. For example, query heads 0
    to 5 with a `group` of 4 get [0, 0, 1].
    """
    served = Counter(head // group for head in range(heads.start, heads.stop))
    unit = math.gcd(*served.values())
    return [kv_head for kv_head, count in served.items() for _ in range(count // unit)]
