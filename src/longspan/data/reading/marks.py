"""The masks and weights by which a row, a turn or a part of one says whether it is trained."""

from contextlib import suppress
from typing import Any

from longspan.data.reading import keys
from longspan.data.reading.values import is_empty
from longspan.data.row import BadRow

_WORDS = {"true": 1, "false": 0, "yes": 1, "no": 0}
_MARKING_WORDS = {"mask", "masks", "masked", "weight", "weights", "loss", "train", "trainable", "ignore", "skip"}


def as_number(value: Any) -> float | None:
    """A number or a truth value, also as a table's cell spells it. None for anything else."""
    if isinstance(value, str):
        value = _WORDS.get(value.strip().lower(), value)
    with suppress(ValueError, TypeError, OverflowError):
        return float(value)
    return None


def is_trained(key: str, value: Any, what: str) -> bool:
    """By one of `keys.WEIGHTS`."""
    if (weight := as_number(value)) not in (0, 1):
        raise BadRow(f"has a weight other than 0 or 1 in {what} (`{key}`). It is either trained on or not")
    return bool(weight) != (key == "masked")


def take_mark(given: dict[str, Any], what: str) -> bool | None:
    """Whether the keys that can mask a turn or a part leave it trained, or None if it has none. They are removed."""
    found = {key: given.pop(key) for key in keys.WEIGHTS if key in given}
    for key, value in given.items():
        if looks_like_mark(key, value):
            raise BadRow(f"has `{key}` in {what}, a mask that is not read. Mark a turn or a part with `weight` 0 or 1")
        if key in keys.VERDICTS and value is False:
            raise BadRow(f"has `{key}` false in {what}. That is preference data: `sft` would learn the bad reply")
    marks = [is_trained(key, value, what) for key, value in found.items() if not is_empty(value)]
    return all(marks) if marks else None


def looks_like_mark(key: str, value: Any) -> bool:
    """By its name and by what it holds: a `weight` of "5 kg" is none."""
    if is_empty(value) or _MARKING_WORDS.isdisjoint(key.split("_")):
        return False
    return isinstance(value, list | dict) or as_number(value) is not None or "mask" in key
