"""Estimates how many tokens prefix sharing will save, from a sample of the first epoch's steps."""

from collections.abc import Callable
from typing import NamedTuple

from longspan.dataset.batches import Steps
from longspan.dataset.load import Data
from longspan.dataset.rows import Packed, Rows
from longspan.dataset.sharing.calls import SharingRules, plan_calls
from longspan.options.schema import SamplerOptions, WorkloadOptions
from longspan.utils.text import percent

_WORTH_GROUPING = 0.9  # grouping is reported only if it leaves less than this share of the tokens to compute
_MOST_STEPS, _MOST_TOKENS = 64, 2**23  # the size of the sample


class Saving(NamedTuple):
    """The effect of prefix sharing. A share is the tokens computed, divided by all tokens in rows with labels."""

    share: float  # with --share_prefix true
    grouped_share: float  # with --group_by_prefix true too; equal to `share` if grouping gains little
    largest_call: int  # tokens

    def result(self, options: WorkloadOptions) -> dict[str, float]:
        """Return the shares as they appear in the JSON output of `data` and `plan`."""
        share, grouped = (self.share, self.grouped_share) if shares(options) else (1.0, 1.0)
        return {"computed_share": share, "computed_share_if_grouped": grouped}


def shares(options: WorkloadOptions) -> bool:
    return options.share_prefix and options.is_tiled


def rules_for(
    options: WorkloadOptions,
    rope_class: Callable[[int], int] = SharingRules.rope_class,
    fits: Callable[[int, int], bool] = SharingRules.fits,
) -> SharingRules:
    return SharingRules(fits, rope_class, bool(options.router_aux_loss_coef), options.objective.replies > 1)


def find_saving(data: Data, options: WorkloadOptions, step_size: int, groups: int, rules: SharingRules) -> Saving:
    """Estimate the saving for steps of `step_size` rows, divided among `groups` data-parallel groups."""

    def sample(rows: Rows, options: SamplerOptions) -> tuple[float, int]:
        steps, computed, tokens, largest = Steps(rows, options, step_size), 0, 0, 0
        for step in range(0, steps.per_epoch, -(-steps.per_epoch // _MOST_STEPS)):
            hands = plan_calls(steps.rows(step), options.per_device_train_batch_size, groups, rules)
            for call in (call for hand in hands for call in hand):
                computed, tokens, largest = computed + call.computed, tokens + call.tokens, max(largest, call.computed)
            if tokens > _MOST_TOKENS:
                break
        return computed / tokens if tokens else 1.0, largest

    share, largest = sample(data.train, options)
    if options.group_by_prefix is True or data.documents.groups.max() + 1 == len(data.documents):
        return Saving(share, share, largest)
    rows: Rows = data.documents
    if isinstance(data.train, Packed) and options.max_length:
        rows = Packed(rows, options.max_length, grouped=True)
    grouped = sample(rows, options.updated(group_by_prefix=True))[0]
    return Saving(share, grouped if grouped < _WORTH_GROUPING * share else share, largest)


def describe_saving(saving: Saving, options: WorkloadOptions, steady: int | None, longest: int) -> str | None:
    """Return the summary's line on prefix sharing, or None if there is nothing to say.

    `steady` is the length beyond which the model's RoPE frequencies depend on a row's length.
    """
    gains = saving.grouped_share < saving.share
    if options.share_prefix and steady and longest > steady:
        limit = f"; beyond {steady:,} tokens RoPE depends on a row's length, and rows with different RoPE cannot share"
    elif saving.share < 1 or gains:
        limit = ""
    else:
        return None
    if not options.is_tiled:
        said = (
            f"none (the stock engine cannot share); --engine tiled would compute {percent(saving.share)} of the tokens"
        )
    elif not options.share_prefix:
        said = f"none (--share_prefix false); sharing would compute {percent(saving.share)} of the tokens"
    else:
        said = f"about {percent(saving.share)} of the tokens are computed, since shared prefixes run once per step"
    if gains:
        said += f"; with --group_by_prefix true, {percent(saving.grouped_share)}"
    return said + limit
