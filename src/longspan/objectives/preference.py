"""The objectives of `rlhf`. A step's loss is the mean over its pairs, or for KTO over its rows."""

import statistics
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from longspan.batch.row import Row
from longspan.models.runners.base import Scores
from longspan.objectives.base import Forward, Objective, Score, StepLoss
from longspan.objectives.losses import kto_losses, nll_weight, pair_losses
from longspan.objectives.scoring import row_key
from longspan.objectives.supervised import Supervised
from longspan.options.schema import PreferenceOptions
from longspan.utils.devices import upload

Reference = Mapping[bytes, float] | None  # by `row_key`. None for an objective without one

_OF_REPLIES = ("rewards/chosen", "rewards/rejected", "logps/chosen", "logps/rejected")


def objective_for(options: PreferenceOptions, reference: Reference) -> Objective:
    if not options.rlhf_type:
        return Supervised
    return partial(Paired if options.is_paired else Unpaired, options, reference)


class _Preference(StepLoss):
    _reference: Reference

    def of(self, forward: Forward) -> tuple[Tensor, Tensor]:
        if not any(row.trained for row in forward.call.rows):  # a call that only keeps sharded ranks in step
            return forward.through(lambda scores: (none := scores.logprobs[0].sum(), none.expand(len(self.counts))))
        return forward.through(partial(self._find, forward.call.documents))

    def _find(self, rows: Sequence[Row], scores: Scores) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _sums(self, rows: Sequence[Row], scores: Scores) -> tuple[Tensor, Tensor]:
        """Each row's log-probability under the model and under the reference. In fp64: a margin is their small rest."""
        logps = torch.stack([each.sum(dtype=torch.float64) for each in scores.logprobs])
        known = [self._reference[row_key(row)] if self._reference is not None else 0.0 for row in rows]
        return logps, upload(torch.tensor(known, dtype=torch.float64, device="cpu"), logps.device)


class Paired(_Preference):
    """An NLL term is the mean over the step's chosen tokens."""

    def __init__(self, options: PreferenceOptions, reference: Reference, rows: Sequence[Row], _: Score) -> None:
        self._options, self._reference, self.weight = options, reference, len(rows)
        self._chosen_tokens = sum(row.documents()[0].trained for row in rows)
        self.counts = dict.fromkeys((*_OF_REPLIES, "rewards/accuracies"), len(rows))
        self.counts |= dict.fromkeys(("nll_loss", "token_acc"), self._chosen_tokens)

    def _find(self, rows: Sequence[Row], scores: Scores) -> tuple[Tensor, Tensor]:
        logps, reference = (x.view(-1, 2) for x in self._sums(rows, scores))
        lengths = upload(torch.tensor(list(map(len, scores.logprobs)), device="cpu"), logps.device).view(-1, 2)
        losses, rewards = pair_losses(self._options, logps, lengths, reference)
        nll, margins = -logps[:, 0].sum(), rewards[:, 0] - rewards[:, 1]
        loss = losses.sum() / self.weight + nll_weight(self._options) * nll / self._chosen_tokens
        hits = torch.cat(scores.is_first_guess[::2]).sum()
        return loss, torch.stack([*rewards.sum(0), *logps.sum(0), (margins > 0).sum(), nll, hits])


class Unpaired(_Preference):
    """KTO. Its KL term is estimated on the step's mismatched rows, in a pass of its own without gradients."""

    def __init__(self, options: PreferenceOptions, reference: Reference, rows: Sequence[Row], score: Score) -> None:
        assert reference is not None
        self._options, self._reference, self.weight = options, reference, len(rows)
        mismatched = [row.mismatched for row in rows if row.mismatched is not None]
        found = score(mismatched)
        self._kl = max(0.0, statistics.fmean(found[key] - reference[key] for key in map(row_key, mismatched)))
        good = sum(bool(row.is_desirable) for row in rows)
        self.counts = dict(zip(_OF_REPLIES, [good, len(rows) - good] * 2, strict=True)) | {"kl": len(rows)}

    def _find(self, rows: Sequence[Row], scores: Scores) -> tuple[Tensor, Tensor]:
        logps, reference = self._sums(rows, scores)
        is_good = upload(torch.tensor([bool(row.is_desirable) for row in rows], device="cpu"), logps.device)
        loss = kto_losses(self._options, logps - reference, is_good, self._kl).sum() / self.weight
        rewards = (self._options.beta or 0.0) * (logps - reference)
        sums = [(values * side).sum() for values in (rewards, logps) for side in (is_good, ~is_good)]
        return loss, torch.stack([*sums, torch.full_like(loss, self._kl * len(rows))])
