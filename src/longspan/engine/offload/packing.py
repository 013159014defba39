"""Where offloaded weights lie in pinned memory. `plan` counts by the same packing.

A weight cannot span slabs, and a slab's size is a power of two, so the size is chosen that leaves the least unused.
"""

from collections.abc import Sequence
from typing import NamedTuple

from longspan.engine.offload.tiers import aligned, power_of_two

_LARGEST = 2**33
# A slab is pinned whole before the weights that it takes in are freed, so it is at most this share of them all.
_MOST_SHARE = 1 / 6


class Packing(NamedTuple):
    slabs: list[int]  # bytes
    places: list[tuple[int, int]]  # of each weight: its slab, and its offset there


def pack(sizes: Sequence[int]) -> Packing:
    """For weights of these `sizes` in bytes, which are moved in this order."""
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
