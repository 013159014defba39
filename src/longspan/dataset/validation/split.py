"""`--split_dataset_ratio`: holds rows out, so that no document is in both training and validation."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from longspan.dataset.rows import Numbers, Stored
from longspan.dataset.sharing.groups import connected
from longspan.dataset.sources.code_base import HELD_OUT, is_joined
from longspan.dataset.sources.find import Name
from longspan.dataset.validation.documents import END, keys_of
from longspan.dataset.validation.draw import drawn
from longspan.options.schema import DatasetOptions
from longspan.utils.errors import Refused


def held_out(rows: Stored, names: Sequence[Name], options: DatasetOptions) -> tuple[Stored, Stored]:
    """Return the training rows and the validation rows. `names` are the rows' sources.

    A code base has already set its held-out files apart, because they must not be joined to the others.
    """
    is_code = np.isin(rows.sources, [at for at, name in enumerate(names) if is_joined(name.place, options)])
    is_held = is_code & (rows.column("question") == HELD_OUT)
    if not (is_held.any() and is_code.all()):
        others = ~is_code if is_held.any() else np.ones(len(rows), bool)
        is_held[others] = _is_held(rows.where(others), options)
    return rows.where(~is_held), rows.where(is_held).once_each()


def _is_held(rows: Stored, options: DatasetOptions) -> NDArray[np.bool_]:
    """All rows from one record stay on the same side: its questions, its pieces after splitting, and its repeats."""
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
    return np.isin(units, drawn(sizes.tolist(), max(1, int(sizes.sum() * ratio)), options.seed_of_data))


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
