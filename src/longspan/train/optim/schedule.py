"""The learning rate schedule, as transformers computes it."""

import math
from collections.abc import Callable

import torch
from transformers import get_scheduler

from longspan.options.schedules import schedule_arguments
from longspan.options.schema import OptimizerOptions
from longspan.utils.errors import Refused
from longspan.utils.notices import notify


def make_schedule(options: OptimizerOptions, total_steps: int) -> Callable[[int], float]:
    """Return a function from the number of finished steps to the next step's fraction of the peak learning rate."""
    name, arguments, peak_rate = options.lr_scheduler_type, schedule_arguments(options), options.learning_rate or 0.0
    if name == "polynomial" and "lr_end" not in arguments:
        peak_rate = max(peak_rate, 1e-6)  # transformers needs a peak above its default `lr_end`
    stand_in = torch.optim.SGD([torch.empty(0, device="cpu")], lr=peak_rate)  # some schedules read the peak rate
    return get_scheduler(name, stand_in, warmup_steps(options, total_steps), total_steps, arguments).lr_lambdas[0]


def warmup_steps(options: OptimizerOptions, total_steps: int) -> int:
    if options.warmup_steps >= 1:
        return int(options.warmup_steps)
    return math.ceil((options.warmup_steps or options.warmup_ratio) * total_steps)


def check_schedule(options: OptimizerOptions, total_steps: int) -> None:
    """Refuse a warm-up and a decay that do not fit in the run. Give a note if the run ends during the warm-up."""
    warmup, decay = warmup_steps(options, total_steps), schedule_arguments(options).get("num_decay_steps", 0)
    if decay and warmup + decay > total_steps:
        raise Refused(
            f"The schedule has {warmup} steps of warm-up and {decay} of decay, but the run has only {total_steps}. "
            "Lower num_decay_steps in --lr_scheduler_kwargs."
        )
    if options.warmup_steps >= total_steps and options.lr_scheduler_type != "constant":
        notify(
            f"--warmup_steps is {warmup} and the run has only {total_steps}, "
            "so the learning rate never reaches its peak."
        )
