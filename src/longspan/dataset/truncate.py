"""Bring a row within `max_length`. Only tokens of a prompt's own text go, never a reply's or the template's."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from longspan.batch.row import BadRow

CUTTING = ("left", "right", "middle")


def kept_tokens(
    length: int, limit: int, side: str, stretches: Sequence[range], is_boundary: Callable[[int], bool]
) -> NDArray[np.bool_]:
    """Which tokens stay when the longest of `stretches` lose that side, and are cut down to one length if need be.

    `is_boundary` says whether a token begins a character. A cut grows to such a place.
    """
    excess, kept = length - limit, np.ones(length, bool)
    sizes = np.array([len(stretch) for stretch in stretches], np.int64)
    if (spare := int(np.maximum(sizes - 1, 0).sum())) < excess:
        raise BadRow(
            f"has {length} tokens, of which {length - spare} are replies, questions and the template's own, which are "
            f"never cut. Set --max_length well above {length - spare}, or use --truncation_strategy delete"
        )
    low, high = 1, int(sizes.max())  # the greatest length that all can be cut down to
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if np.maximum(sizes - middle, 0).sum() >= excess else (low, middle - 1)
    for stretch in sorted(stretches, key=len, reverse=True):
        if (count := min(len(stretch) - low, excess)) > 0:
            start = (
                stretch.start + {"left": 0, "middle": (len(stretch) - count) // 2, "right": len(stretch) - count}[side]
            )
            stop, excess = start + count, excess - count
            while start > stretch.start and not is_boundary(start):
                start -= 1
            while stop < stretch.stop and not is_boundary(stop):
                stop += 1
            kept[start:stop] = False
    return kept


def pieces(length: int, limit: int) -> list[slice]:
    """Consecutive rows. The last gets two tokens at least, since nothing predicts a row's first."""
    edges = [*range(0, length, limit), length]
    if edges[-1] - edges[-2] == 1 and limit > 2:
        edges[-2] -= 1
    return [slice(*each) for each in pairwise(edges)]


def runs(mask: NDArray[np.bool_]) -> list[range]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return [range(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
