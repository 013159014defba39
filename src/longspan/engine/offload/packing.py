"""Lay out offloaded weights in large pinned buffers (slabs). `longspan plan` uses the same layout for its estimate.

Each weight must fit in one slab, and each slab's size is a power of two. `pack` tries several slab sizes, and takes the
one that wastes the least memory.
"""

from collections.abc import Sequence
from typing import NamedTuple

from longspan.engine.offload.tiers import aligned, power_of_two

_LARGEST = 2**33
# A slab is allocated before the weights that move into it are freed. To limit that peak, a slab is at most this
# fraction of all the weights.
_MOST_SHARE = 1 / 6


class Packing(NamedTuple):
    slabs: list[int]  # the size of each slab, in bytes
    places: list[tuple[int, int]]  # for each weight: the index of its slab, and its offset in that slab


def pack(sizes: Sequence[int]) -> Packing:
    """Assign each weight to a slab. `sizes` are the weights' bytes, in the order in which they will be moved."""
    limits = [power_of_two(max(sizes, default=0))]
    while 2 * limits[-1] <= min(_LARGEST, _MOST_SHARE * sum(sizes)):
        limits.append(2 * limits[-1])
    return min((_first_fit(sizes, limit) for limit in limits[-4:]), key=lambda packing: sum(packing.slabs))


def _first_fit(sizes: Sequence[int], limit: int) -> Packing:
    used: list[int] = []
    places = []
    for size in sizes:
        slab = next((at for at, taken in enumerate(used) if taken + size <= limit), len(used))
        if slab == len(used):
            used.append(0)
        places.append((slab, used[slab]))
        used[slab] += aligned(size)
    return Packing(list(map(power_of_two, used)), places)
