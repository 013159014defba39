"""Chooses the defaults that depend on the data: rows per step, number of epochs, and grouping by prefix.

docs/performance.md has the measurements behind the numbers.
"""

import math
from dataclasses import replace
from typing import TypeVar

from longspan.dataset.batches import Steps
from longspan.dataset.load import Data
from longspan.dataset.rows import Packed
from longspan.dataset.sharing.calls import SharingRules
from longspan.dataset.sharing.saving import find_saving, shares
from longspan.options.schema import ROWS_PER_STEP, SamplerOptions, WorkloadOptions
from longspan.utils.errors import Refused
from longspan.utils.notices import notify
from longspan.utils.text import counted

Workload = TypeVar("Workload", bound=WorkloadOptions)

SETTLED = ("gradient_accumulation_steps", "num_train_epochs", "group_by_prefix")
_ENOUGH_UPDATES, _MOST_EPOCHS = 100, 10
_FEWEST_UPDATES, _FEWEST_OF_PREFERENCE = 50, 30  # fewer updates give a notice, in `sft` and in `rlhf`
_WORTH_GROUPING = 2 / 3  # `auto` groups rows if that leaves at most this share of the tokens to compute


def step_size(data: Data, options: WorkloadOptions, asked: SamplerOptions, groups: int) -> int:
    """Return the number of rows in a step, summed over all data-parallel `groups`.

    A small data set gets smaller steps, whatever the number of devices, so that the run still makes about 100 updates.
    `options` have their defaults filled in, and `asked` are the options as the user gave them.
    """
    batch = options.per_device_train_batch_size
    small = max(1, int(len(data.train) * asked.num_train_epochs / _ENOUGH_UPDATES / batch)) * batch
    is_chosen = asked.gradient_accumulation_steps or asked.max_steps
    is_full = is_chosen or small * options.replies_per_row >= ROWS_PER_STEP
    return full_step_size(options, groups, bool(asked.gradient_accumulation_steps)) if is_full else small


def full_step_size(options: WorkloadOptions, groups: int, is_exact: bool = False) -> int:
    """Return the rows in a step by the batch flags, which for GRPO count replies. `is_exact` forbids rounding."""
    total, each = options.rows_per_step * groups, options.replies_per_row
    if is_exact and total % each:
        raise Refused(
            f"The number of replies in a step, {total}, is not a multiple of --num_generations {each}. "
            "Change --gradient_accumulation_steps, or leave it out."
        )
    return max(1, total // each)


def with_epochs(data: Data, options: Workload, asked: SamplerOptions, size: int) -> Workload:
    """Raise the default number of epochs, up to 10, if supervised tuning would make fewer than 100 updates."""
    is_chosen = asked.gradient_accumulation_steps or asked.max_steps or "num_train_epochs" in asked.model_fields_set
    if is_chosen or options.objective.compares or options.is_pretraining or not data.train:
        return options
    needed = math.ceil(_ENOUGH_UPDATES / math.ceil(len(data.train) / size))
    return options.updated(num_train_epochs=max(options.num_train_epochs, min(needed, _MOST_EPOCHS)))


def with_steps(data: Data, options: Workload, size: int, groups: int, rules: SharingRules) -> tuple[Data, Workload]:
    """Set gradient accumulation for steps of `size` rows, and decide `--group_by_prefix auto`.

    If rows are now grouped, packed data is packed again by group.
    """
    calls = math.ceil(size * options.replies_per_row / options.per_device_train_batch_size / groups)
    options = options.updated(gradient_accumulation_steps=calls)
    if options.group_by_prefix != "auto":
        return data, options
    if options.objective.samples:  # each prompt is read for sampling too, and a teacher's is not in the row's tokens
        return data, options.updated(group_by_prefix=options.dataset_shuffle)
    is_worth = False
    if data.train and options.dataset_shuffle and shares(options):  # unshuffled rows keep the user's order
        saving = find_saving(data, options, size, 1, rules)
        is_worth = saving.grouped_share <= _WORTH_GROUPING * saving.share
    if is_worth and isinstance(data.train, Packed) and options.max_length:
        data = replace(data, train=Packed(data.documents, options.max_length, grouped=True))
    return data, options.updated(group_by_prefix=is_worth)


def notify_too_few_updates(steps: Steps, options: WorkloadOptions) -> None:
    """Give a notice if the run makes too few updates to learn much, unless the user has set `--max_steps`."""
    fewest = _FEWEST_OF_PREFERENCE if options.objective.compares else _FEWEST_UPDATES
    if options.max_steps or steps.total >= fewest:
        return
    epochs = f"--num_train_epochs {math.ceil(_ENOUGH_UPDATES / steps.per_epoch)}"
    notify(
        f"This run makes only {counted(steps.total, 'update')}, which is too few to learn much. For about "
        f"{_ENOUGH_UPDATES}, add rows{', put fewer in a step' if steps.size > 1 else ''} or set {epochs}."
    )
