"""Draws the documents or files to hold out."""

import random


def drawn(sizes: list[int], wanted: int, seed: int) -> list[int]:
    """Choose units (such as documents) at random, so that their `sizes` add up to about `wanted`.

    At least one unit is chosen, and at least one is not.
    """
    draw = random.Random(seed)
    first = draw.sample(range(len(sizes)), min(wanted, len(sizes)))
    others = sorted(set(range(len(sizes))) - set(first))
    draw.shuffle(others)
    order, taken, held = first + others, list[int](), 0
    for unit in order:
        if abs(held + sizes[unit] - wanted) < wanted - held and len(taken) + 1 < len(sizes):
            taken.append(unit)
            held += sizes[unit]
    return taken or [min(order, key=sizes.__getitem__)]
