"""`--split_dataset_ratio`: holds rows out, so that no document is in both training and validation."""

import hashlib
import random

import numpy as np

from longspan.dataset.rows import Numbers, Stored
from longspan.dataset.sharing.groups import connected
from longspan.dataset.validation.documents import END, keys_of
from longspan.options.schema import DatasetOptions
from longspan.utils.errors import Refused


def held_out(rows: Stored, options: DatasetOptions) -> tuple[Stored, Stored]:
    """Return the training rows and the validation rows.

    All rows from one record stay on the same side: its questions, its pieces after splitting, and its repeats.
    """
    records, ratio = rows.records, options.split_dataset_ratio
    if options.split_by == "document":
        units = _documents(rows, ratio)
        sizes = np.bincount(units[np.unique(records, return_index=True)[1]])  # in records
    else:
        units = records
        if options.split_by == "group":
            units = connected(len(rows), np.tile(np.arange(len(rows)), 2), np.append(records, -1 - rows.beginnings))
        sizes = np.ones(int(units.max()) + 1, np.int64)
    if len(sizes) == 1:
        raise Refused("--split_dataset_ratio would leave no row to train on. Add rows, or leave it out.")
    is_held = np.isin(units, _drawn(sizes.tolist(), max(1, int(sizes.sum() * ratio)), options.seed_of_data))
    return rows.where(~is_held), rows.where(is_held).once_each()


def prompts_hash(rows: Stored) -> str:
    """Hash the rows' prompts. `eval` uses the hash to confirm that it has found the rows that a run held out."""
    return hashlib.sha256(np.unique(rows.column("prompt")).astype("<i8").tobytes()).hexdigest()


def _documents(rows: Stored, ratio: float) -> Numbers:
    """Return a document number for each row.

    A long question that is asked of many documents can link them all into one. If too few rows are then left to hold
    out, shared suffixes are ignored. If that fails too, each record counts as a document.
    """
    records = rows.records
    keys = keys_of(rows).telling(len(rows))
    for used in (keys, keys.where(keys.kinds != END)):
        numbers = np.unique(used.hashes, return_inverse=True)[1]
        units = connected(len(rows), np.append(np.arange(len(rows)), used.rows), np.append(records, -1 - numbers))
        if len(rows) - np.bincount(units).max() >= max(1, ratio * len(rows) / 4):
            return units
    return records


def _drawn(sizes: list[int], wanted: int, seed: int) -> list[int]:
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
