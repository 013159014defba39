"""The arithmetic of GRPO: advantages from rewards, and the loss of one reply. It follows TRL's `GRPOTrainer`."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longspan.options.schema import WorkloadOptions

Floats = NDArray[np.float64]

_LEAST_SPREAD = 1e-4  # added to a standard deviation before dividing by it
_CISPO_LIMIT = 5.0


def total_rewards(scores: Floats, weights: Floats) -> Floats:
    """Sum the weighted `scores`, [prompts, replies, rewards]. NaN stands for None, which is not taken for 0.

    A reply that one reward did not score gets that reward's mean for its prompt. One that none scored stays NaN.
    """
    masked = np.ma.masked_invalid(scores)
    filled = np.where(np.isnan(scores), masked.mean(1, keepdims=True).filled(0), scores)
    return np.where(np.isnan(scores).all(2), np.nan, filled @ weights)


def spread(rewards: Floats, axis: int | None = 1) -> Floats:
    """Return the rewards' standard deviation. It is exactly 0 where they are all equal, whatever the rounding."""
    masked = np.ma.masked_invalid(rewards)
    differ = masked.max(axis, keepdims=True) > masked.min(axis, keepdims=True)
    return np.ma.filled(np.ma.where(differ, masked.std(axis, ddof=1, keepdims=True), 0), 0)


def advantages_of(rewards: Floats, options: WorkloadOptions) -> Floats:
    """Compare each reward in [prompts, replies] with the others for its prompt."""
    masked, is_rloo = np.ma.masked_invalid(rewards), options.advantage_estimator == "rloo"
    advantages = (masked - masked.mean(1, keepdims=True)).filled(0) * (spread(rewards) > 0)
    if is_rloo:
        counts = masked.count(1, keepdims=True)
        advantages *= counts / np.maximum(counts - 1, 1)
    if (scale := options.scale_rewards or ("none" if is_rloo else "group")) == "none":
        return advantages
    return advantages / (spread(rewards, 1 if scale == "group" else None) + _LEAST_SPREAD)


def divisors_of(lengths: list[int], options: WorkloadOptions) -> list[int]:
    """Return what each reply's summed loss is divided by. `lengths` counts the tokens that train, in a whole step."""
    if options.loss_type == "grpo":
        return [len(lengths) * max(length, 1) for length in lengths]
    whole = len(lengths) * options.max_completion_length if options.loss_type == "dr_grpo" else max(sum(lengths), 1)
    return [whole] * len(lengths)


def reply_loss(
    logprobs: Tensor, sampled: Tensor, reference: Tensor | None, advantage: float, options: WorkloadOptions
) -> tuple[Tensor, Tensor]:
    """Return the loss and the estimated KL divergence from the reference, each summed over the reply's tokens.

    `sampled` has the log-probabilities under the weights that the reply was sampled with.
    """
    change = logprobs - sampled
    ratio = (change if options.importance_sampling_level == "token" else change.mean().expand_as(change)).exp()
    if options.loss_type == "cispo":
        losses = -ratio.clamp(max=options.epsilon_high or _CISPO_LIMIT).detach() * advantage * logprobs
    else:
        clipped = ratio.clamp(1 - options.epsilon, 1 + (options.epsilon_high or options.epsilon))
        losses = -torch.min(ratio * advantage, clipped * advantage)
    if reference is None:
        return losses.sum(), losses.new_zeros(())
    # With the ratio as a factor, the estimate's gradient is unbiased too.
    kl = (((reference - logprobs).exp() - (reference - logprobs) - 1) * change.exp()).sum()
    return losses.sum() + (options.beta or 0.0) * kl, kl
