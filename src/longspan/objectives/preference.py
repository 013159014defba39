"""What the objectives of `rlhf` have in common: each compares the summed log-probabilities of replies."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longspan.batch.row import IGNORE, BadRow, Row
from longspan.dataset.encode import Encoder
from longspan.dataset.fit import Encoded, Whole
from longspan.dataset.oversize import FarOver
from longspan.dataset.reading.layouts import Reading
from longspan.objectives.base import Forward, Objective, Scores, StepLoss, TokenScores
from longspan.objectives.scoring import row_key
from longspan.utils.devices import upload

REPLY_METRICS = ("rewards/chosen", "rewards/rejected", "logps/chosen", "logps/rejected")
CHOSEN, REJECTED = 1, -1

# The loss of one call. Its arguments are the call's sequences, their summed log-probabilities under the model and under
# the reference model, and the model's scores for each token.
CallLoss = Callable[[Sequence[Row], Tensor, Tensor, TokenScores], tuple[Tensor, Tensor]]


class Preference(Objective):
    metrics: ClassVar[tuple[str, ...]] = (*REPLY_METRICS, "rewards/margins")

    def encode(self, encoder: Encoder, reading: Reading) -> Iterator[Encoded]:
        given = zip((CHOSEN, REJECTED), reading.replies, strict=True)
        try:
            sides = {verdict: encoder.one_row(side) for verdict, side in given if side}
        except FarOver as far_over:
            yield Encoded([], far_over.estimate, is_estimate=True)
            return
        if not all((side.labels[1:] != IGNORE).any() for side in sides.values()):
            raise BadRow("has a fully masked reply, so there is nothing to compare. Remove its mask")
        if len(sides) == 2 and np.array_equal(sides[CHOSEN].ids, sides[REJECTED].ids):
            raise BadRow("has the same tokens for its chosen and its rejected reply. Remove the row")
        yield from self.rows_of(encoder, sides)

    def rows_of(self, encoder: Encoder, sides: Mapping[int, Whole]) -> Iterator[Encoded]:
        """Yield the rows to store for one record. `sides` has its tokenised replies, under CHOSEN and REJECTED."""
        raise NotImplementedError

    def describe(self) -> dict[str, str]:
        options = self.options
        loss = f", {options.loss_type} loss" if options.loss_type else ""
        lines = {"objective": f"{options.rlhf_type}{loss}, beta {options.beta:g}"}
        if options.objective.needs_reference:
            adapter = f"with {options.ref_adapters}" if options.ref_adapters else "without an adapter"
            lines["reference"] = f"{options.ref_model or options.model}, {adapter}"
        return lines

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        has_both = "rewards/chosen" in means and "rewards/rejected" in means
        return {"rewards/margins": means["rewards/chosen"] - means["rewards/rejected"]} if has_both else {}


def comparing(loss: CallLoss, reference: Scores, rows: int, counts: Mapping[str, float]) -> StepLoss:
    """Build the `StepLoss` for a step of `rows` rows, from the function that gives the `loss` of one call."""

    def summed(documents: Sequence[Row], scores: TokenScores) -> tuple[Tensor, Tensor]:
        if not any(row.trained for row in documents):  # a dummy call, so that sharded ranks make equally many
            return (zero := scores.logprobs[0].sum()), zero.expand(len(counts))
        # Sum in fp64, because the margin is a small difference of large sums.
        logps = torch.stack([each.sum(dtype=torch.float64) for each in scores.logprobs])
        known = [reference[row_key(row)] if reference else 0.0 for row in documents]
        return loss(documents, logps, on_device(known, logps), scores)

    def of(forward: Forward) -> tuple[Tensor, Tensor]:
        return forward.through(partial(summed, forward.call.documents))

    return StepLoss(of, rows, counts)


def on_device(values: Sequence[float], like: Tensor) -> Tensor:
    return upload(torch.tensor(values, dtype=like.dtype, device="cpu"), like.device)


def two_replies(ids: NDArray[np.int32]) -> list[Row]:
    """Build two rows with the same prompt. One reply is the last quarter of `ids`, and the other is its reverse."""
    prompt = len(ids) * 3 // 4
    both = ids, np.concatenate([ids[:prompt], ids[prompt:][::-1]])
    return [Row(x, np.where(np.arange(len(x)) < prompt, IGNORE, x), "") for x in both]
