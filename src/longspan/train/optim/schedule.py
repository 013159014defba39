"""The learning rate's schedule, as transformers computes it."""

import math
from collections.abc import Callable

import torch
from transformers import get_scheduler

from longspan.options.schedules import schedule_arguments
from longspan.options.schema import OptimizerOptions
from longspan.utils.errors import Refused
from longspan.utils.notices import notify


def make_schedule(options: OptimizerOptions, total_steps: int) -> Callable[[int], float]:
    """From the steps that are finished to the next one's share of the peak rate."""
    name, arguments, peak_rate = options.lr_scheduler_type, schedule_arguments(options), options.learning_rate or 0.0
    if name == "polynomial" and "lr_end" not in arguments:
        peak_rate = max(peak_rate, 1e-6)  # it must be above the default end
    stand_in = torch.optim.SGD([torch.empty(0, device="cpu")], lr=peak_rate)  # some schedules read the peak rate
    return get_scheduler(name, stand_in, warmup_steps(options, total_steps), total_steps, arguments).lr_lambdas[0]


def warmup_steps(options: OptimizerOptions, total_steps: int) -> int:
    if options.warmup_steps >= 1:
        return int(options.warmup_steps)
    return math.ceil((options.warmup_steps or options.warmup_ratio) * total_steps)


def check_schedule(options: OptimizerOptions, total_steps: int) -> None:
    """Refuses phases that do not fit into the run, and gives a notice if it ends while warming up."""
    warmup, decay = warmup_steps(options, total_steps), schedule_arguments(options).get("num_decay_steps", 0)
    if decay and warmup + decay > total_steps:
        raise Refused(
            f"The schedule has {warmup} steps of warm-up and {decay} of decay, and the run only {total_steps}. "
            "Lower num_decay_steps in --lr_scheduler_kwargs."
        )
    if options.warmup_steps >= total_steps and options.lr_scheduler_type != "constant":
        notify(f"--warmup_steps is {warmup} and the run has {total_steps}, so the rate never reaches its peak.")
