"""DPO, CPO, SimPO and ORPO: objectives on a chosen and a rejected reply to one prompt.

A pair is stored as one row that holds two sequences, so that no shuffle or split can separate them. A step's loss is
the mean over its pairs. Any added NLL term is the mean over the tokens of the step's chosen replies.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import logsigmoid
from transformers import PreTrainedConfig

from longspan.batch.prefix_tree import branches_of, common_length, computed
from longspan.batch.row import Row
from longspan.batch.visual import keys_of
from longspan.dataset.cache import Extras
from longspan.dataset.encode import Encoder
from longspan.dataset.fit import Encoded, Whole
from longspan.dataset.reading.layouts import Reading
from longspan.dataset.rows import Rows
from longspan.dataset.visuals.placing import kept_visuals
from longspan.engine.hf.embed_and_head import rope_class, steady_length
from longspan.objectives.base import Score, Scores, StepLoss, TokenScores
from longspan.objectives.preference import (
    CHOSEN,
    REJECTED,
    REPLY_METRICS,
    Preference,
    comparing,
    on_device,
    two_replies,
)
from longspan.objectives.records import read_preference
from longspan.utils.errors import Refused

_NLL_FLAGS = ("rpo_alpha", "cpo_alpha")  # an objective that lists one adds the NLL term with that weight


class Paired(Preference):
    metrics = (*Preference.metrics, "rewards/accuracies", "nll_loss", "token_acc")

    def read(self, record: dict[str, Any], spelled: Mapping[str, str]) -> Reading:
        return read_preference(record, spelled, takes_verdicts=False)

    def rows_of(self, encoder: Encoder, sides: Mapping[int, Whole]) -> Iterator[Encoded]:
        yield _pair(encoder, sides[CHOSEN], sides[REJECTED])

    def check_rows(self, rows: Rows, config: PreTrainedConfig) -> None:
        if not (steady := steady_length(config)):
            return
        for at, (longer, both) in enumerate(zip(rows.lengths.tolist(), rows.tokens().tolist(), strict=True)):
            if rope_class(config, longer) != rope_class(config, both - longer):
                raise Refused(
                    f"Beyond {steady} tokens this model's RoPE depends on the length, so the two replies of "
                    f"{rows[at].place} need different RoPE frequencies and cannot run together. "
                    f"Set --max_length {steady}, or use --rope_scaling yarn."
                )

    def step_loss(self, rows: Sequence[Row], score: Score, reference: Scores) -> StepLoss:
        options, chosen_tokens = self.options, sum(row.documents()[0].trained for row in rows)
        weights = [getattr(options, name) or 0.0 for name in options.objective.flags if name in _NLL_FLAGS]
        nll_weight = 1.0 if options.rlhf_type == "orpo" else sum(weights)

        def loss(_: Sequence[Row], logps: Tensor, known: Tensor, scores: TokenScores) -> tuple[Tensor, Tensor]:
            lengths = on_device(list(map(len, scores.logprobs)), logps)
            logps, known, lengths = (x.view(-1, 2) for x in (logps, known, lengths))
            losses, rewards = self.pair_losses(logps, lengths, known)
            nll, correct = -logps[:, 0].sum(), torch.cat([*scores.correct[::2]]).sum()
            sums = [*rewards.sum(0), *logps.sum(0), (rewards[:, 0] > rewards[:, 1]).sum(), nll, correct]
            return losses.sum() / len(rows) + nll_weight * nll / chosen_tokens, torch.stack(sums)

        counts = dict.fromkeys((*REPLY_METRICS, "rewards/accuracies"), len(rows))
        return comparing(loss, reference, len(rows), counts | dict.fromkeys(("nll_loss", "token_acc"), chosen_tokens))

    def pair_losses(self, logps: Tensor, lengths: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        """Return each pair's loss, without any NLL term, and its two rewards.

        Each argument has the shape [pairs, 2], with the chosen reply first. `reference` is zero if there is no
        reference model.
        """
        options, beta, totals = self.options, self.options.beta or 0.0, logps - reference
        by_token = options.loss_type in ("ipo", "simpo") or options.rlhf_type == "orpo"
        scores = totals / lengths.clamp(min=1) if by_token else totals
        rewards, margins = beta * (totals if options.rlhf_type == "dpo" else scores), scores[:, 0] - scores[:, 1]
        if options.rlhf_type == "orpo":
            # The clamp keeps the odds finite for a reply whose probability rounds to 1.
            odds = scores - torch.log(-torch.expm1(scores.clamp(max=-torch.finfo(scores.dtype).eps)))
            return -beta * logsigmoid(odds[:, 0] - odds[:, 1]), rewards
        if options.loss_type == "ipo":
            return (margins - 1 / (2 * beta)) ** 2, rewards
        if options.loss_type == "hinge":
            return torch.relu(1 - beta * margins), rewards
        logits = beta * margins - (options.simpo_gamma if options.loss_type == "simpo" else 0)
        smoothing = options.label_smoothing
        return -(1 - smoothing) * logsigmoid(logits) - smoothing * logsigmoid(-logits), rewards

    def sample_rows(self, ids: NDArray[np.int32]) -> list[Row]:
        chosen, rejected = two_replies(ids)
        positions = np.tile(np.arange(len(ids), dtype=np.int32), 2)
        return [Row(np.append(chosen.ids, rejected.ids), np.append(chosen.labels, rejected.labels), "", positions)]


def _pair(encoder: Encoder, chosen: Whole, rejected: Whole) -> Encoded:
    """Join two sequences into one row. Truncation cuts the same prompt tokens from both, until the longer one fits."""
    common, longer = common_length(chosen.ids, rejected.ids), max(chosen, rejected, key=lambda x: len(x.ids))

    def in_common() -> list[range]:
        return [range(x.start, min(x.stop, common)) for x in longer.stretches() if x.start < common]

    kept = np.zeros(len(longer.ids), bool)
    kept[encoder.kept_of(longer._replace(stretches=in_common))] = True
    ids = [side.ids[kept[: len(side.ids)]] for side in (chosen, rejected)]
    labels = np.concatenate([side.labels[kept[: len(side.ids)]] for side in (chosen, rejected)])
    first, second = (kept_visuals(side.visuals, kept) for side in (chosen, rejected))
    shared = len(labels) - computed(branches_of(list(map(keys_of, ids, (first, second)))))
    return Encoded(
        [(np.concatenate(ids), labels)],
        len(longer.ids),
        extras=[Extras(chosen=len(ids[0]), shared=shared)],
        preamble=chosen.preamble,
        visuals=[*first, *(visual.shifted(len(ids[0])) for visual in second)],
    )
