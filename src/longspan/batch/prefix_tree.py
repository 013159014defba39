"""Rows that begin alike, as a tree of token runs that is laid out depth first.

    A B C D E                       A B C D E | x y | z        in the stream
    A B C x y                       ^^^^^       ^^^
    A B C x z                       ancestors of x y; with x, also of z

Each row adds one **branch**: its tokens after the **fork**, where it leaves the rows before it. At a fork the
largest subtree goes on without a break, so a row's path through the stream has few pieces however deep the tree is.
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

LEAST_SHARED = 32  # tokens between forks. Fewer would not pay for another kernel call
MOST_OWN = 4  # tokens that a subtree may bring into a tree, for each that it shares. A larger call is slower by itself


class Branch(NamedTuple):
    row: int
    ancestors: Path  # the row's tokens before its fork. A tree's first row has none
    own: range  # the others. A row that is the beginning of another has none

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
        """Tokens that the subtree would have as a tree of its own."""
        return self.depth + self.size


def branches_of(rows: Sequence[Tokens]) -> list[Branch]:
    """One for each row, in the order of the stream. Rows that share too little are trees of their own."""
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
    """Tokens in their stream."""
    return branches[-1].own.stop if branches else 0


def common_length(one: Tokens, other: Tokens) -> int:
    """In growing steps, so that the time follows the answer and not the rows' length."""
    start, step, length = 0, 256, min(len(one), len(other))
    while start < length:
        stop = min(start + step, length)
        if (differs := one[start:stop] != other[start:stop]).any():
            return start + int(differs.argmax())
        start, step = stop, 4 * step
    return length


def _trie(rows: Sequence[Tokens]) -> _Node:
    """Once they are sorted, the rows of any node are neighbours."""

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
    """The leaf that the largest children lead to, and the other children on the way, each with its parent's depth."""
    others = []
    while node.children:
        largest = max(node.children, key=lambda child: child.end)
        others += [(node.depth, child) for child in node.children if child is not largest]
        node = largest
    return node, others


def _forks(first: int, others: list[tuple[int, _Node]]) -> Iterator[tuple[int, _Node]]:
    """Where each subtree leaves a branch that begins at depth `first`. One that gains too little leaves earlier."""
    fork = first
    for depth, child in others:
        if not first and (depth < LEAST_SHARED or child.end - depth > MOST_OWN * depth):
            yield 0, child
        elif child.end == depth:  # it has no tokens of its own, so it needs no fork
            yield depth, child
        else:
            fork = depth if depth - fork >= LEAST_SHARED else fork
            yield fork, child
