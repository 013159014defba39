"""Divides a step's rows into calls of the model (forward passes), for each data-parallel group."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from longspan.batch.prefix_tree import branches_of, computed
from longspan.batch.row import Row
from longspan.dataset.batches import deal, split
from longspan.dataset.sharing.groups import connected

Unit = Sequence[Row]  # rows that must stay in one call


class Call(NamedTuple):
    rows: Sequence[Row]
    computed: int  # tokens to compute, with each shared prefix counted once
    # In a prefix tree, the batch that each row belongs to, for the load-balancing loss. None if the call is one
    # ordinary batch.
    batches: Sequence[int] | None = None

    @property
    def documents(self) -> list[Row]:
        """The call's sequences, with packs and preference pairs taken apart. The two of a pair are adjacent."""
        return [document for row in self.rows for document in row.documents()]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.rows))


@dataclass(frozen=True)
class SharingRules:
    # Whether a prefix tree fits in memory, given its tokens and the length of its longest row.
    fits: Callable[[int, int], bool] = lambda *_: True
    # Maps a row's length to a number that is equal for lengths with the same RoPE frequencies.
    rope_class: Callable[[int], int] = lambda _: 0
    keeps_batches: bool = False  # never divide a batch, because the load-balancing loss is defined per batch
    keeps_pairs: bool = False  # the rows are preference pairs, whose two sequences must stay in one call


def plan_calls(rows: Sequence[Row], batch_size: int, groups: int, rules: SharingRules | None) -> list[list[Call]]:
    """Return the calls of each data-parallel group for one step.

    If the rows share no prefix, or `rules` is None, each call is a batch of `batch_size` rows. A batch without labels
    is skipped.
    """
    hands = [
        [Call(x, sum(map(len, x))) for x in split(hand, batch_size) if _is_trained(x)] for hand in deal(rows, groups)
    ]
    if not rules or not any(hands):
        return hands
    batches = [call for hand in hands for call in hand]
    units: list[Unit]
    if rules.keeps_batches:
        units = [call.documents for call in batches]
    elif rules.keeps_pairs:
        units = [row.documents() for call in batches for row in call.rows]
    else:
        units = [[document] for call in batches for document in call.documents if document.trained]
    forests = _forests(units, rules)
    if sum(forest.computed for forest in forests) == sum(len(row) for unit in units for row in unit):
        return hands
    usual = max(call.computed for call in batches)
    if rules.keeps_pairs:  # the memory plan counts a pair's prompt once
        usual = max(sum(_Tree([row.documents()]).computed for row in call.rows) for call in batches)
    parts = [part for forest in forests for tree in forest.apart() for part in _fitting(tree, usual, rules)]
    return [list(_joined(hand, usual, rules)) for hand in _balanced(parts, groups)]


class _Tree:
    """One prefix tree, or several, over some units.

    The units are sorted by the position of their longest row in the tree's depth-first order.
    """

    def __init__(self, units: Sequence[Unit]) -> None:
        rows, longest = [row for unit in units for row in unit], [max(unit, key=len) for unit in units]
        branches = branches_of([row.keys for row in rows])
        owners = np.repeat(np.arange(len(units)), list(map(len, units)))[[branch.row for branch in branches]]
        shared = {at: x.shared for at, x in zip(owners.tolist(), branches, strict=True) if rows[x.row] is longest[at]}
        order, roots = list(shared), np.cumsum([not branch.ancestors for branch in branches])
        self.units, self._shared = [units[at] for at in order], np.array(list(shared.values()))
        self._own = np.bincount(owners, [len(branch.own) for branch in branches])[order]
        self._trees = connected(len(units), owners, roots)[order]
        self.computed, self.longest = computed(branches), max(map(len, longest))

    def apart(self) -> list["_Tree"]:
        """Split into the trees that share no prefix with each other."""
        parts: dict[int, list[Unit]] = {}
        for number, unit in zip(self._trees.tolist(), self.units, strict=True):
            parts.setdefault(number, []).append(unit)
        return [self] if len(parts) == 1 else list(map(_Tree, parts.values()))

    def halves(self) -> list["_Tree"]:
        """Split in two so that the larger half is as small as possible. Both halves compute the prefix they share."""
        before = self._own.cumsum()[:-1]
        at = 1 + int(np.maximum(before, self.computed - before + self._shared[1:]).argmin())
        return [_Tree(self.units[:at]), _Tree(self.units[at:])]


def _forests(units: Sequence[Unit], rules: SharingRules) -> list[_Tree]:
    """Build one `_Tree` for each set of RoPE frequencies, since rows with different ones cannot share a prefix."""
    alike: dict[int, list[Unit]] = {}
    for unit in units:
        alike.setdefault(rules.rope_class(max(map(len, unit))), []).append(unit)
    return list(map(_Tree, alike.values()))


def _fitting(tree: _Tree, usual: int, rules: SharingRules) -> Iterator[_Tree]:
    """Halve the tree until each part fits in memory.

    A part of up to `usual` tokens is never halved: that is the size of the largest ordinary batch, which must fit
    anyway.
    """
    if len(tree.units) == 1 or tree.computed <= usual or rules.fits(tree.computed, tree.longest):
        yield tree
    else:
        for half in tree.halves():
            yield from _fitting(half, usual, rules)


def _balanced(trees: list[_Tree], groups: int) -> list[list[_Tree]]:
    """Divide the trees evenly among the data-parallel groups.

    The busiest group's largest tree is halved for as long as that shortens the step or some group has no work.
    """
    hands = _dealt(trees, groups)
    while groups > 1 and (divisible := [tree for tree in max(hands, key=_load) if len(tree.units) > 1]):
        trees = [tree for tree in trees if tree is not divisible[0]] + divisible[0].halves()
        tried = _dealt(trees, groups)
        if all(hands) and max(map(_load, tried)) >= max(map(_load, hands)):
            break
        hands = tried
    return hands


def _dealt(trees: list[_Tree], groups: int) -> list[list[_Tree]]:
    """Assign trees to data-parallel groups: the largest first, each to the group with the least work so far."""
    hands: list[list[_Tree]] = [[] for _ in range(groups)]
    loads = [(0, group) for group in range(groups)]
    for tree in sorted(trees, key=lambda tree: -tree.computed):
        load, group = loads[0]
        hands[group].append(tree)
        heapq.heapreplace(loads, (load + tree.computed, group))
    return hands


def _joined(trees: list[_Tree], usual: int, rules: SharingRules) -> Iterator[Call]:
    """Turn trees into calls. Small trees are combined into one call of up to `usual` tokens."""
    calls: list[list[_Tree]] = []
    room, rope_class = 0, 0
    for tree in trees:
        if tree.computed > room or rules.rope_class(tree.longest) != rope_class:
            calls.append([])
            room, rope_class = usual, rules.rope_class(tree.longest)
        calls[-1].append(tree)
        room -= tree.computed
    for together in calls:
        whole = together[0] if len(together) == 1 else _Tree([unit for tree in together for unit in tree.units])
        batches = [number if rules.keeps_batches else 0 for number, unit in enumerate(whole.units) for _ in unit]
        yield Call([row for unit in whole.units for row in unit], whole.computed, batches)


def _load(hand: list[_Tree]) -> int:
    return sum(tree.computed for tree in hand)


def _is_trained(batch: Sequence[Row]) -> bool:
    return any(row.trained for row in batch)
