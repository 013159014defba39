"""The calls of the model that a step's rows make, for each data-parallel group."""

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
    computed: int  # tokens
    batches: Sequence[int] | None = None  # of a tree: the batch of each row, for the balance loss. None for one batch

    @property
    def documents(self) -> list[Row]:
        """Those of a pair follow each other."""
        return [document for row in self.rows for document in row.documents()]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.rows))


@dataclass(frozen=True)
class SharingRules:
    fits: Callable[[int, int], bool] = lambda *_: True  # a tree of so many tokens, whose longest row has so many
    rope_class: Callable[[int], int] = lambda _: 0  # of a row's length: equal where the RoPE frequencies are
    keeps_batches: bool = False  # the balance loss is defined on a batch, so none may be divided
    keeps_pairs: bool = False  # the rows are pairs, and not packs


def plan_calls(rows: Sequence[Row], batch_size: int, groups: int, rules: SharingRules | None) -> list[list[Call]]:
    """Rows that share nothing stay in batches of `batch_size`. Nothing is computed of a call without labels."""
    hands = [
        [Call(x, sum(map(len, x))) for x in split(hand, batch_size) if _is_trained(x)] for hand in deal(rows, groups)
    ]
    if not rules:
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
    if rules.keeps_pairs:  # which are planned for with their prompt once
        usual = max(sum(_Tree([row.documents()]).computed for row in call.rows) for call in batches)
    parts = [part for forest in forests for tree in forest.apart() for part in _fitting(tree, usual, rules)]
    return [list(_joined(hand, usual, rules)) for hand in _balanced(parts, groups)]


class _Tree:
    """One or several. Its units are in the order of the stream, each where its longest row is."""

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
        """The parts that share nothing with each other."""
        parts: dict[int, list[Unit]] = {}
        for number, unit in zip(self._trees.tolist(), self.units, strict=True):
            parts.setdefault(number, []).append(unit)
        return [self] if len(parts) == 1 else list(map(_Tree, parts.values()))

    def halves(self) -> list["_Tree"]:
        """Cut where the larger half is least. The second computes again what it had from the first."""
        before = self._own.cumsum()[:-1]
        at = 1 + int(np.maximum(before, self.computed - before + self._shared[1:]).argmin())
        return [_Tree(self.units[:at]), _Tree(self.units[at:])]


def _forests(units: Sequence[Unit], rules: SharingRules) -> list[_Tree]:
    """One for each class of RoPE frequencies."""
    alike: dict[int, list[Unit]] = {}
    for unit in units:
        alike.setdefault(rules.rope_class(max(map(len, unit))), []).append(unit)
    return list(map(_Tree, alike.values()))


def _fitting(tree: _Tree, usual: int, rules: SharingRules) -> Iterator[_Tree]:
    """A call of the `usual` size has to fit anyway."""
    if len(tree.units) == 1 or tree.computed <= usual or rules.fits(tree.computed, tree.longest):
        yield tree
    else:
        for half in tree.halves():
            yield from _fitting(half, usual, rules)


def _balanced(trees: list[_Tree], groups: int) -> list[list[_Tree]]:
    """The busiest group's largest tree is halved for as long as that shortens the step or a group is idle."""
    hands = _dealt(trees, groups)
    while groups > 1 and (divisible := [tree for tree in max(hands, key=_load) if len(tree.units) > 1]):
        trees = [tree for tree in trees if tree is not divisible[0]] + divisible[0].halves()
        tried = _dealt(trees, groups)
        if all(hands) and max(map(_load, tried)) >= max(map(_load, hands)):
            break
        hands = tried
    return hands


def _dealt(trees: list[_Tree], groups: int) -> list[list[_Tree]]:
    """The largest first, each to the group with the least work so far."""
    hands: list[list[_Tree]] = [[] for _ in range(groups)]
    loads = [(0, group) for group in range(groups)]
    for tree in sorted(trees, key=lambda tree: -tree.computed):
        load, group = loads[0]
        hands[group].append(tree)
        heapq.heapreplace(loads, (load + tree.computed, group))
    return hands


def _joined(trees: list[_Tree], usual: int, rules: SharingRules) -> Iterator[Call]:
    """Small trees go together, up to the `usual` size of a call."""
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
