"""The layout to use on a given number of GPUs."""

import itertools
import math
from dataclasses import replace
from typing import Any

from longspan.engine.hf.structure import sizes_of
from longspan.errors import Refused
from longspan.models.divisible import check_division
from longspan.options.resolve import ROWS_PER_STEP, complete
from longspan.options.schema import WorkloadOptions
from longspan.parallel.grid import choose_grid
from longspan.parallel.tensor import tensor_sizes
from longspan.plan.estimate import Estimator

GPUS_EACH = 8  # taken to be in one machine

Flags = dict[str, Any]


def recommend(estimator: Estimator, asked: WorkloadOptions, gpus: int, tokens: int) -> tuple[Estimator, Flags]:
    """The first layout that fits without the disk; else the first that fits; else the one that comes nearest."""
    tried = []
    for flags in _layouts(estimator, asked, gpus):
        try:
            other = _on(estimator, asked, flags, gpus)
        except Refused:
            continue
        if other.budget.device <= 0:  # no need to trace: the weights alone are too much
            tried.append(((2, -other.budget.device), other, flags))
            continue
        estimate = other.at(tokens, exact=False)
        if not (estimate.shortage or estimate.disk):
            return other, flags
        tried.append(((1, estimate.device + estimate.disk) if estimate.shortage else (0, estimate.disk), other, flags))
    _, other, flags = min(tried, key=lambda each: each[0])
    return other, flags


def _layouts(estimator: Estimator, asked: WorkloadOptions, gpus: int) -> list[Flags]:
    """Those that send least come first: data ranks talk once a step, sequence ranks in attention, tensor ranks most.

    A step has 16 rows unless the user has set it, so no more groups than that are formed.
    """
    choices: dict[str, list[Any]] = {
        "offload_optimizer": [False, True],
        "tp_size": [x for x in tensor_sizes(estimator.blueprint.source.config) if x <= GPUS_EACH],
        "sequence_parallel_size": list(range(1, gpus + 1)),
        "shard": ["none", "optimizer", "full"],
    }
    choices |= {name: [getattr(asked, name)] for name in choices.keys() & asked.model_fields_set}
    layouts = [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]
    layouts = [x for x in layouts if gpus % (x["tp_size"] * x["sequence_parallel_size"]) == 0]
    most = gpus if asked.gradient_accumulation_steps else math.ceil(ROWS_PER_STEP / asked.per_device_train_batch_size)
    return sorted(layouts, key=lambda x: gpus // (x["tp_size"] * x["sequence_parallel_size"]) > most)


def _on(estimator: Estimator, asked: WorkloadOptions, flags: Flags, gpus: int) -> Estimator:
    blueprint = estimator.blueprint
    options = blueprint.options.updated(**flags, gradient_accumulation_steps=asked.gradient_accumulation_steps)
    groups = gpus // options.ranks_per_row
    options = complete(options, groups, needs_data=False)
    check_division(blueprint.source.config, options)
    heads, sequence = sizes_of(blueprint.source.config).heads, options.sequence_parallel_size
    grid = choose_grid(options.sequence_parallel_mode, sequence, heads, options.tp_size) if sequence > 1 else None
    return replace(estimator, blueprint=replace(blueprint, options=options, grid=grid), data_groups=groups)
