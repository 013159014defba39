"""Arrange rows that share prefixes as a tree, laid out depth first, so that each shared token appears only once.

    A B C D E                       A B C D E | x y | z        in the stream
    A B C x y                       ^^^^^       ^^^
    A B C x z                       ancestors of x y; with x, also of z

A row's **fork** is the point where it stops matching the rows laid out before it. Its tokens before the fork are its
**ancestors**. Its tokens after the fork are its **branch**, and only these are added to the stream. At a fork the
largest subtree is laid out first, so a row's path through the stream has few pieces however deep the tree is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cmp_to_key
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.integer[Any]]
Path = tuple[range, ...]  # pieces of the stream, in order

LEAST_SHARED = 32  # the fewest shared tokens between two forks. Sharing fewer would not pay for the extra kernel call
# A subtree joins a tree only if it adds at most this many tokens for each token that it shares. Otherwise it saves too
# little, because a larger call is slower in itself.
MOST_OWN = 4


class Branch(NamedTuple):
    row: int
    ancestors: Path  # the row's tokens before its fork. A tree's first row has none
    own: range  # the row's tokens after its fork. Empty if the whole row is a prefix of another row

    @property
    def path(self) -> Path:
        return (*self.ancestors, self.own)

    @property
    def shared(self) -> int:
        return sum(map(len, self.ancestors))


@dataclass
class _Node:
    """The rows that have their first `depth` tokens in common. A leaf is one row."""

    depth: int
    children: list["_Node"] = field(default_factory=list)
    row: int = -1
    size: int = 0  # tokens in the subtree beyond `depth`

    def adopt(self, child: "_Node") -> None:
        self.children.append(child)
        self.size += child.end - self.depth

    @property
    def end(self) -> int:
        """How many tokens the subtree would have as a separate tree, its prefix included."""
        return self.depth + self.size


def branches_of(rows: Sequence[Tokens]) -> list[Branch]:
    """Return a branch for each row, in stream order. A row that shares too few tokens starts a separate tree."""
    branches: list[Branch] = []

    def lay_out(node: _Node, ancestors: Path) -> None:
        first, (leaf, others) = sum(map(len, ancestors)), _spine(node)
        start = branches[-1].own.stop if branches else 0
        own = range(start, start + leaf.depth - first)
        branches.append(Branch(leaf.row, ancestors, own))
        for fork, child in sorted(_forks(first, others), key=lambda each: -each[0]):
            lay_out(child, (*ancestors, own[: fork - first]) if fork > first else ancestors)

    if rows:
        for child in _trie(rows).children:
            lay_out(child, ())
    return branches


def computed(branches: Sequence[Branch]) -> int:
    """How many tokens are computed for these branches, which is the length of their stream."""
    return branches[-1].own.stop if branches else 0


def common_length(one: Tokens, other: Tokens) -> int:
    """The length of the common prefix.

    It compares in growing steps, so a short prefix of long rows is found quickly.
    """
    start, step, length = 0, 256, min(len(one), len(other))
    while start < length:
        stop = min(start + step, length)
        if (differs := one[start:stop] != other[start:stop]).any():
            return start + int(differs.argmax())
        start, step = stop, 4 * step
    return length


def _trie(rows: Sequence[Tokens]) -> _Node:
    """Build the rows' prefix tree. The rows are sorted first, which makes the rows under any node neighbours."""

    def compare(one: int, other: int) -> int:
        at = common_length(rows[one], rows[other])
        if at == min(len(rows[one]), len(rows[other])):
            return len(rows[one]) - len(rows[other])
        return int(rows[one][at]) - int(rows[other][at])

    order = sorted(range(len(rows)), key=cmp_to_key(compare))
    with_next = [*(common_length(rows[one], rows[other]) for one, other in pairwise(order)), 0]
    open_nodes = [_Node(0)]
    for row, depth in zip(order, with_next, strict=True):
        finished = _Node(len(rows[row]), row=row)
        while open_nodes[-1].depth > depth:
            open_nodes[-1].adopt(finished)
            finished = open_nodes.pop()
        if open_nodes[-1].depth < depth:
            open_nodes.append(_Node(depth))
        open_nodes[-1].adopt(finished)
    return open_nodes[0]


def _spine(node: _Node) -> tuple[_Node, list[tuple[int, _Node]]]:
    """Follow the largest child down to a leaf.

    Return the leaf, and (parent's depth, child) for each child passed by.
    """
    others = []
    while node.children:
        largest = max(node.children, key=lambda child: child.end)
        others += [(node.depth, child) for child in node.children if child is not largest]
        node = largest
    return node, others


def _forks(first: int, others: list[tuple[int, _Node]]) -> Iterator[tuple[int, _Node]]:
    """Yield (fork depth, subtree) for each subtree that leaves a branch which begins at depth `first`.

    A subtree that would gain too little from its own fork uses the previous fork, or starts a separate tree (depth 0).
    """
    fork = first
    for depth, child in others:
        if not first and (depth < LEAST_SHARED or child.end - depth > MOST_OWN * depth):
            yield 0, child
        elif child.end == depth:  # the subtree adds no tokens, so it needs no new fork
            yield depth, child
        else:
            fork = depth if depth - fork >= LEAST_SHARED else fork
            yield fork, child
