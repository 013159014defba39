"""Which keys a row sees when it shares a prefix with other rows.

A shared prefix is stored once. The tokens that a row adds after the prefix are its branch, which attention treats as a
document. The branch also sees the prefix's keys, which are its ancestors. The ancestors need not be next to the branch
in the token stream, so they are given as a path: a list of ranges of keys. Distances, such as a sliding window's, are
counted along that path.
"""

from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

Ancestors = Mapping[int, Sequence[range]]  # maps a branch's first token to the key ranges of its prefix, in order
NO_ANCESTORS: Ancestors = MappingProxyType({})


class Rectangle(NamedTuple):
    """An unmasked part of the attention matrix: every query in `rows` sees every key in `keys`."""

    rows: range
    keys: range


def last_keys(path: Sequence[range], count: int) -> list[range]:
    """Return the last `count` keys of `path` as ranges, or the whole path if it is shorter."""
    found = []
    for piece in reversed(path):
        if count > 0:
            found.append(piece[-count:])
        count -= len(piece)
    return found[::-1]


def rectangles(paths: Sequence[tuple[range, Sequence[range]]]) -> Iterator[Rectangle]:
    """Cover `paths`, which are pairs of (a range of queries, the keys that they see), with rectangles.

    Where neighbouring ranges of queries see the same keys, they share one rectangle, which saves kernel calls.
    """
    stack: list[Rectangle] = []  # rectangles that the next queries may extend, in the order of their keys
    end = 0
    for rows, path in [*paths, (range(0), [])]:
        rest, kept = list(path), 0
        while rows.start == end and rest and kept < len(stack) and stack[kept].keys.start == rest[0].start:
            began, keys = stack[kept]
            common = min(len(keys), len(rest[0]))
            stack[kept : kept + 1] = [Rectangle(began, part) for part in (keys[:common], keys[common:]) if part]
            rest[:1] = filter(None, [rest[0][common:]])
            kept += 1
        yield from (Rectangle(range(began.start, end), keys) for began, keys in stack[kept:])
        stack[kept:] = [Rectangle(rows, keys) for keys in rest]
        end = rows.stop
