"""KTO: each row is one reply that is marked good or bad. A step's loss is the mean over its rows."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longspan.batch.row import IGNORE, Row
from longspan.batch.visual import visuals_in
from longspan.dataset.cache import Extras
from longspan.dataset.encode import Encoder
from longspan.dataset.fit import Encoded, Whole
from longspan.dataset.reading.layouts import Reading
from longspan.dataset.rows import Numbers, Rows, Stored
from longspan.objectives.base import Score, Scores, StepLoss, TokenScores
from longspan.objectives.preference import CHOSEN, REPLY_METRICS, Preference, comparing, on_device, two_replies
from longspan.objectives.records import read_preference
from longspan.objectives.scoring import row_key
from longspan.utils.errors import Refused


class Kto(Preference):
    metrics = (*Preference.metrics, "kl")

    def read(self, record: dict[str, Any], spelled: Mapping[str, str]) -> Reading:
        return read_preference(record, spelled, takes_verdicts=True)

    def rows_of(self, encoder: Encoder, sides: Mapping[int, Whole]) -> Iterator[Encoded]:
        for verdict, whole in sides.items():
            yield encoder.within_limit(whole._replace(is_plain=False))._replace(extras=[Extras(verdict=verdict)])

    def check_training_rows(self, rows: Stored) -> None:
        if len(verdicts := set(rows.column("verdict").tolist())) == 1:
            label, lacking = ("true", "bad") if verdicts == {CHOSEN} else ("false", "good")
            raise Refused(
                f"All {len(rows):,} training rows have the label {label}, from {rows.place(0)} on, and KTO learns from "
                f"the difference between good and bad replies. Add {lacking} ones."
            )

    def as_trained(self, rows: Rows) -> Rows:
        return WithMismatches(rows, self.options.seed_of_data, self.options.max_length)

    def step_loss(self, rows: Sequence[Row], score: Score, reference: Scores) -> StepLoss:
        """Define the step's loss. First a pass without gradients over the mismatched rows estimates the KL term."""
        options, beta = self.options, self.options.beta or 0.0
        mismatched = [row.mismatched for row in rows if row.mismatched is not None]
        found = score(mismatched)
        kl = max(0.0, statistics.fmean(found[key] - reference[key] for key in map(row_key, mismatched)))

        def loss(documents: Sequence[Row], logps: Tensor, known: Tensor, _: TokenScores) -> tuple[Tensor, Tensor]:
            is_good = on_device([bool(row.is_desirable) for row in documents], logps).bool()
            gains = torch.sigmoid(beta * (logps - known - kl))
            losses = torch.where(is_good, options.desirable_weight * (1 - gains), options.undesirable_weight * gains)
            sums = [(values * side).sum() for values in (beta * (logps - known), logps) for side in (is_good, ~is_good)]
            return losses.sum() / len(rows), torch.stack([*sums, torch.full_like(sums[0], kl * len(documents))])

        good = sum(bool(row.is_desirable) for row in rows)
        counts = dict(zip(REPLY_METRICS, [good, len(rows) - good] * 2, strict=True))
        return comparing(loss, reference, len(rows), counts | {"kl": len(rows)})

    def sample_rows(self, ids: NDArray[np.int32]) -> list[Row]:
        good, bad = two_replies(ids)
        return [replace(good, is_desirable=True, mismatched=bad), replace(bad, is_desirable=False, mismatched=good)]


class WithMismatches(Rows):
    """Adds to each row a mismatched row: the same prompt with another row's reply.

    KTO uses these to estimate the KL divergence from the reference model. The other row is chosen once for the whole
    run, so the reference model scores each mismatched row only once.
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
        if later := visuals_in(other.visuals, reply.start, len(other)):  # the reply ends before a later turn's image
            reply = slice(reply.start, reply.start + later[0].tokens.start)
        ids = np.concatenate([row.ids[prompt], other.ids[reply]])[: self._limit]
        labels = np.concatenate([row.labels[prompt], other.labels[reply]])[: self._limit]
        return replace(row, mismatched=Row(ids, labels, row.place, visuals=visuals_in(row.visuals, 0, prompt.stop)))


def _reply_start(row: Row) -> int:
    return 1 + int((row.labels[1:] != IGNORE).argmax())
