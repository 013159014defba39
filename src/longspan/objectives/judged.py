"""Rows with a verdict, for KTO."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from longspan.batch.row import IGNORE, Row
from longspan.dataset.rows import Numbers, Rows, Stored
from longspan.utils.errors import Refused


class WithMismatches(Rows):
    """Each row also has its prompt with another row's reply, by which KTO estimates how far the model has drifted.

    That row is drawn once, so the reference needs to score the mismatch only once.
    """

    def __init__(self, rows: Rows, seed: int, limit: int | None) -> None:
        self._rows, self._limit, self.lengths, self.trained = rows, limit, rows.lengths, rows.trained
        cycle, self._partners = np.random.RandomState(seed).permutation(len(rows)), np.zeros(len(rows), np.int64)
        self._partners[cycle] = np.roll(cycle, 1)

    @cached_property
    def groups(self) -> Numbers:
        return self._rows.groups

    def _read(self, at: int) -> Row:
        row, other = self._rows[at], self._rows[self._partners[at]]
        prompt, reply = slice(_reply_start(row)), slice(_reply_start(other), None)
        ids = np.concatenate([row.ids[prompt], other.ids[reply]])[: self._limit]
        labels = np.concatenate([row.labels[prompt], other.labels[reply]])[: self._limit]
        return replace(row, mismatched=Row(ids, labels, row.place))


def check_both_verdicts(rows: Stored) -> None:
    if len(verdicts := set(rows.column("verdict").tolist())) == 1:
        label, lacking = ("true", "bad") if verdicts == {1} else ("false", "good")
        raise Refused(
            f"All {len(rows):,} training rows have the label {label}, from {rows.place(0)} on, and KTO learns from the "
            f"difference between good and bad replies. Add {lacking} ones."
        )


def _reply_start(row: Row) -> int:
    return 1 + int((row.labels[1:] != IGNORE).argmax())
