"""The fastest layout on a given number of GPUs."""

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

_MARGIN = 1.02  # a later layout, which sends more, must be faster by this factor. The estimates are no finer
_UNCHECKED = 1.1  # the same for one that needs a host or a disk whose size is not known

Flags = dict[str, Any]


class _Tried(NamedTuple):
    estimator: Estimator
    flags: Flags
    shortfall: tuple[int, float]  # (0, 0) if it fits. Otherwise the less, the nearer it comes
    cost: float = math.inf  # seconds for a row
    is_roomy: bool = False  # it shards nothing, offloads nothing and keeps attention's outputs


def recommend(
    estimator: Estimator, asked: WorkloadOptions, gpus: int, tokens: int, data: Data | None
) -> tuple[Estimator, Flags]:
    """Of the layouts that fit, the one that takes least time for a row. If none fits, the one that comes nearest.

    Each size of group has to be traced, so the search ends where larger groups have stopped paying.
    """
    best: _Tried | None = None
    for tensor, of_tensor in itertools.groupby(_layouts(estimator, asked, gpus), itemgetter("tp_size")):
        for sequence, layouts in itertools.groupby(of_tensor, itemgetter("sequence_parallel_size")):
            for flags in layouts:
                with suppress(Refused):  # the model cannot be divided in this way
                    tried = _try(_on(estimator, asked, flags, gpus), asked, flags, tokens, data)
                    if not best or (tried.shortfall, _MARGIN * tried.cost) < (best.shortfall, best.cost):
                        best = tried
            # Real rows may be too few or too unequal for the groups, whatever memory they have.
            if best and best.is_roomy and not data and best.flags["sequence_parallel_size"] < sequence:
                break
        if best and (best.is_roomy or (best.cost < math.inf and best.flags["tp_size"] < tensor)):
            break
    if not best:
        raise Refused(f"This model cannot be laid out on {gpus} GPUs with these flags. Leave out the ranks' flags.")
    return best.estimator, best.flags


def _try(estimator: Estimator, asked: WorkloadOptions, flags: Flags, tokens: int, data: Data | None) -> _Tried:
    if estimator.budget.device <= 0:  # no need to trace: the weights alone are too much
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
    """Those that send least come first: data ranks talk once a step, sequence ranks in attention, tensor ranks most.

    A step has 16 rows unless the user has set it, so no more groups than that are formed.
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
