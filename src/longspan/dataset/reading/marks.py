"""Reads masks and loss weights, which a row, a turn or a part of a turn can have."""

import math
from contextlib import suppress
from typing import Any

from longspan.batch.row import BadRow
from longspan.dataset.reading import keys
from longspan.dataset.reading.values import is_empty, preview

MOST_WEIGHT = 10**6

_WORDS = {"true": 1, "false": 0, "yes": 1, "no": 0}
_MARKING_WORDS = {"mask", "masks", "masked", "weight", "weights", "loss", "train", "trainable", "ignore", "skip"}


def as_number(value: Any) -> float | None:
    """Return a number or a boolean as a float, also from text such as "0.5" or "true". None for anything else."""
    if isinstance(value, str):
        value = _WORDS.get(value.strip().lower(), value)
    with suppress(ValueError, TypeError, OverflowError):
        return float(value)
    return None


def weight_of(key: str, value: Any, what: str) -> float:
    """Return the loss weight that `value` gives under `key`, which is one of `keys.WEIGHTS`.

    Only the keys in `keys.FACTORS` may hold numbers other than 0 and 1. Under other keys such a number may mean
    something else: a `loss` of 2.31 may be a data filter's score, and a `weight` of 5 a parcel's weight.
    """
    weight, found = as_number(value), f"has {preview(value)} as `{key}` in {what}"
    if key in keys.FACTORS:
        if weight is None or not 0 <= weight <= MOST_WEIGHT:
            raise BadRow(f"{found}. Give a number from 0 to {MOST_WEIGHT:,}")
    elif weight is None or weight not in (0, 1):
        remedy = "To multiply the loss by a number, call it `loss_weight`"
        if what == "the row":
            remedy += f""". If it means something else, drop it with --columns '{{"{key}": "_"}}'"""
        raise BadRow(f"{found}, which takes only true or false, or 1 or 0. {remedy}")
    return 1 - weight if key == "masked" else weight


def take_weight(given: dict[str, Any], what: str) -> float | None:
    """Remove the weight keys from a turn or a part, and return their product. None if there are no such keys."""
    found = {key: given.pop(key) for key in keys.WEIGHTS if key in given}
    for key, value in given.items():
        if looks_like_mark(key, value):
            raise BadRow(f"has `{key}` in {what}, a mask that is not read. Mark a turn or a part with `weight` 0 or 1")
        if key in keys.VERDICTS and value is False:
            raise BadRow(f"has `{key}` false in {what}. That is preference data: `sft` would learn the bad reply")
    weights = [weight_of(key, value, what) for key, value in found.items() if not is_empty(value)]
    return math.prod(weights) if weights else None


def looks_like_mark(key: str, value: Any) -> bool:
    """Whether a key's name and value both suggest a mask or a loss weight. A `weight` of "5 kg" does not."""
    if is_empty(value) or _MARKING_WORDS.isdisjoint(key.split("_")):
        return False
    return isinstance(value, list | dict) or as_number(value) is not None or "mask" in key
