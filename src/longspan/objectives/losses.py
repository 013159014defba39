"""The preference losses, from each reply's summed log-probability. Pairs are [pairs, 2], the chosen reply first."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from longspan.options.schema import PreferenceOptions


def pair_losses(options: PreferenceOptions, logps: Tensor, lengths: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
    """Each pair's loss, without any NLL term, and its rewards. Objectives without a reference get zeros for it."""
    beta, totals = options.beta or 0.0, logps - reference
    by_token = options.loss_type in ("ipo", "simpo") or options.rlhf_type == "orpo"
    scores = totals / lengths.clamp(min=1) if by_token else totals
    rewards, margins = beta * (totals if options.rlhf_type == "dpo" else scores), scores[:, 0] - scores[:, 1]
    if options.rlhf_type == "orpo":
        # A reply that is certain within rounding would have infinite odds.
        odds = scores - torch.log(-torch.expm1(scores.clamp(max=-torch.finfo(scores.dtype).eps)))
        return -beta * logsigmoid(odds[:, 0] - odds[:, 1]), rewards
    if options.loss_type == "ipo":
        return (margins - 1 / (2 * beta)) ** 2, rewards
    if options.loss_type == "hinge":
        return torch.relu(1 - beta * margins), rewards
    logits = beta * margins - (options.simpo_gamma if options.loss_type == "simpo" else 0)
    smoothing = options.label_smoothing
    return -(1 - smoothing) * logsigmoid(logits) - smoothing * logsigmoid(-logits), rewards


def nll_weight(options: PreferenceOptions) -> float:
    """Of the chosen replies' mean cross-entropy."""
    return {"dpo": options.rpo_alpha or 0.0, "orpo": 1.0}.get(str(options.rlhf_type), options.cpo_alpha)


def kto_losses(options: PreferenceOptions, log_ratios: Tensor, is_desirable: Tensor, kl: float) -> Tensor:
    gains = torch.sigmoid((options.beta or 0.0) * (log_ratios - kl))
    return torch.where(is_desirable, options.desirable_weight * (1 - gains), options.undesirable_weight * gains)
