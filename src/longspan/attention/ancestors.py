"""The keys that a document sees besides its own, when it is a branch that shares its beginning with others.

Distances are then counted along a document's path, and not in the stream.
"""

from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

Ancestors = Mapping[int, Sequence[range]]  # by where a document begins: the keys that come before it, in order
NO_ANCESTORS: Ancestors = MappingProxyType({})


class Rectangle(NamedTuple):
    """Each of these queries sees all of these keys."""

    rows: range
    keys: range


def last_keys(path: Sequence[range], count: int) -> list[range]:
    """The path's last `count`, or all."""
    found = []
    for piece in reversed(path):
        if count > 0:
            found.append(piece[-count:])
        count -= len(piece)
    return found[::-1]


def rectangles(paths: Sequence[tuple[range, Sequence[range]]]) -> Iterator[Rectangle]:
    """For runs of rows, each with the keys that it sees. What neighbours both see is in one rectangle."""
    stack: list[Rectangle] = []  # of those that may go on into the next run, with the keys of the last run in order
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
