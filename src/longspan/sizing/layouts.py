"""The search for the fastest mix of data, sequence and tensor parallelism on a given number of GPUs."""

import itertools
import math
from contextlib import suppress
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

from longspan.dataset.batches import Steps
from longspan.dataset.load import Data
from longspan.dataset.sharing.order import step_size
from longspan.engine.hf.structure import sizes_of
from longspan.models.divisible import check_division
from longspan.options.resolve import complete
from longspan.options.schema import ROWS_PER_STEP, WorkloadOptions
from longspan.parallel.grid import choose_grid
from longspan.parallel.tensor import tensor_sizes
from longspan.sizing.estimate import Estimator
from longspan.sizing.machine import GPUS_EACH, nccl_allowance
from longspan.sizing.timing import Clock
from longspan.utils.errors import Refused

# A layout that communicates more is chosen only if it is at least 2% faster. The estimates are no more exact than that.
_MARGIN = 1.02
_UNCHECKED = 1.1  # a layout counts as 10% slower for each resource of unknown size (host or disk) that it needs

Flags = dict[str, Any]


class _Tried(NamedTuple):
    estimator: Estimator
    flags: Flags
    shortfall: tuple[int, float]  # (0, 0) if the layout fits. Otherwise, smaller means closer to fitting
    cost: float = math.inf  # seconds per row
    is_roomy: bool = False  # the layout fits without sharding, offloading or recomputing attention


def recommend(
    estimator: Estimator, asked: WorkloadOptions, gpus: int, tokens: int, data: Data | None
) -> tuple[Estimator, Flags]:
    """Return the fastest layout that fits, as an estimator and flags. If none fits, return the closest to fitting.

    Each sequence and tensor size needs its own trace, so the search stops once larger sizes no longer help.
    """
    best: _Tried | None = None
    for tensor, of_tensor in itertools.groupby(_layouts(estimator, asked, gpus), itemgetter("tp_size")):
        for sequence, layouts in itertools.groupby(of_tensor, itemgetter("sequence_parallel_size")):
            for flags in layouts:
                with suppress(Refused):  # the model cannot be divided in this way
                    tried = _try(_on(estimator, asked, flags, gpus), asked, flags, tokens, data)
                    if not best or (tried.shortfall, _MARGIN * tried.cost) < (best.shortfall, best.cost):
                        best = tried
            # With real data, search on: the rows may be too few or too unequal to keep all data-parallel groups busy.
            if best and best.is_roomy and not data and best.flags["sequence_parallel_size"] < sequence:
                break
        if best and (best.is_roomy or (best.cost < math.inf and best.flags["tp_size"] < tensor)):
            break
    if not best:
        raise Refused(
            f"This model cannot be laid out on {gpus} GPUs with these flags. "
            "Leave out --sequence_parallel_size, --tp_size and --shard, so that `plan` can choose them."
        )
    return best.estimator, best.flags


def _try(estimator: Estimator, asked: WorkloadOptions, flags: Flags, tokens: int, data: Data | None) -> _Tried:
    if estimator.budget.device <= 0:  # no need to trace: the weights alone do not fit
        return _Tried(estimator, flags, (2, -estimator.budget.device))
    estimate, options = estimator.at(tokens), estimator.blueprint.options
    if estimate.shortage:
        return _Tried(estimator, flags, (1, estimate.device + estimate.disk))
    if not estimate.choice:  # the stock engine, which is not timed
        return _Tried(estimator, flags, (0, 0), 0, True)
    clock, rows = Clock(estimator, estimate.choice, tokens), options.rows_per_step * estimator.data_groups
    if data:
        steps = Steps(data.train, options, step_size(data, options, asked, estimator.data_groups))
        cost = clock.run(data, steps, 1) / (steps.epoch(steps.total) * len(data.train))
    else:
        calls = options.rows_per_step / options.per_device_train_batch_size
        cost = (calls * clock.call(tokens).seconds + clock.update) / rows
    is_roomy = options.shard == "none" and estimate.choice.plan.keep_attention and not (estimate.host or estimate.disk)
    return _Tried(estimator, flags, (0, 0), cost * _UNCHECKED ** len(estimator.unchecked_needs(estimate)), is_roomy)


def _layouts(estimator: Estimator, asked: WorkloadOptions, gpus: int) -> list[Flags]:
    """Return the layouts to try, with those that communicate least first.

    Data parallelism communicates once a step, sequence parallelism in every attention layer, and tensor parallelism
    most. Unless the user has set --gradient_accumulation_steps, a step has 16 rows, so a layout may have at most 16
    data-parallel groups.
    """
    choices: dict[str, list[Any]] = {
        "tp_size": [x for x in tensor_sizes(estimator.blueprint.source.config) if x <= GPUS_EACH],
        "sequence_parallel_size": list(range(1, gpus + 1)),
        "offload_optimizer": [False, True],
        "shard": ["none", "optimizer", "full"],
    }
    choices |= {name: [getattr(asked, name)] for name in choices.keys() & asked.model_fields_set}
    layouts = [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]
    layouts = [x for x in layouts if gpus % (x["tp_size"] * x["sequence_parallel_size"]) == 0]
    most = gpus if asked.gradient_accumulation_steps else math.ceil(ROWS_PER_STEP / asked.per_device_train_batch_size)
    return [x for x in layouts if gpus // (x["tp_size"] * x["sequence_parallel_size"]) <= most] or layouts


def _on(estimator: Estimator, asked: WorkloadOptions, flags: Flags, gpus: int) -> Estimator:
    blueprint = estimator.blueprint
    options = blueprint.options.updated(**flags, gradient_accumulation_steps=asked.gradient_accumulation_steps)
    groups = gpus // options.ranks_per_row
    options = complete(options, groups, needs_data=False)
    check_division(blueprint.source.config, options)
    heads, sequence = sizes_of(blueprint.source.config).heads, options.sequence_parallel_size
    grid = choose_grid(options.sequence_parallel_mode, sequence, heads, options.tp_size) if sequence > 1 else None
    blueprint = replace(blueprint, options=options, grid=grid)
    machine = estimator.machine.with_nccl(nccl_allowance(options, gpus))
    return replace(estimator, blueprint=blueprint, machine=machine, data_groups=groups)
