"""The search for flags that would make a run fit in memory."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from longspan.models.divisible import check_division
from longspan.sizing.estimate import Estimator
from longspan.sizing.machine import GPUS_EACH
from longspan.utils.errors import Refused


def remedies(estimator: Estimator, tokens: int) -> list[str]:
    """Return flags with which the run is estimated to fit.

    Each change is tried alone. If no single change is enough, the result is a combination of as few as will do.
    """
    steps = list(_steps(estimator))
    found = [changes for changes in steps if _fits(estimator, tokens, changes)]
    if not found and (together := _fewest_together(estimator, tokens, steps)):
        found.append(together)
    # Sequence parallelism divides the activations but not the weights, so it helps only if the weights fit.
    if estimator.blueprint.options.is_tiled and estimator.machine.host and estimator.budget.device > 0:
        more = ({"sequence_parallel_size": x} for x in _larger_sequence_sizes(estimator))
        if fewest := next((changes for changes in more if _fits(estimator, tokens, changes)), None):
            found.append(fewest)
    return [" ".join(f"--{name} {str(value).lower()}" for name, value in changes.items()) for changes in found]


def _larger_sequence_sizes(estimator: Estimator) -> list[int]:
    """Return the larger values of --sequence_parallel_size that the job could start with.

    If the number of ranks is fixed, a value must divide it. Otherwise one machine must have enough GPUs for the value.
    """
    options = estimator.blueprint.options
    if estimator.has_fixed_ranks or estimator.data_groups > 1:
        most = estimator.ranks // options.tp_size
        sizes = [size for size in range(1, most + 1) if most % size == 0]
    else:
        gpus = torch.cuda.device_count() if estimator.machine.is_here else GPUS_EACH
        sizes = [size for size in (2, 4, 8) if size * options.tp_size <= gpus]
    return [size for size in sizes if size > options.sequence_parallel_size]


def _fewest_together(estimator: Estimator, tokens: int, steps: list[dict[str, Any]]) -> dict[str, Any] | None:
    together: dict[str, Any] = {}
    for changes in steps:
        together |= changes
        if _fits(estimator, tokens, together):
            break
    else:
        return None
    for each in steps:  # drop any earlier change that the last change has made unnecessary
        without = {name: value for name, value in together.items() if name not in each}
        if _fits(estimator, tokens, without):
            together = without
    return together


def _fits(estimator: Estimator, tokens: int, changes: dict[str, Any]) -> bool:
    if "per_device_train_batch_size" in changes:
        tokens = math.ceil(tokens / estimator.blueprint.options.per_device_train_batch_size)
    try:
        check_division(estimator.blueprint.source.config, estimator.blueprint.options.updated(**changes))
        return estimator.with_options(**changes).fits(tokens)
    except Refused:
        return False


def _steps(estimator: Estimator) -> Iterator[dict[str, Any]]:
    """Yield option changes that save memory. The changes that do not alter the training result come first."""
    options, on_gpu = estimator.blueprint.options, bool(estimator.machine.host)
    exact = {"engine": "tiled", "per_device_train_batch_size": 1, "tile_size": "auto"}
    for name, value in exact.items():
        if getattr(options, name) != value:
            yield {name: value}
    if options.offload in ("none", "disk"):
        yield {"offload": "auto"}
    for name in ("keep_attention", "stream_kv", "keep_layers", "keep_inputs"):
        if getattr(options, name) != "auto":
            yield {name: "auto"}
    if on_gpu and estimator.weights.host > estimator.machine.host:
        yield from ({name: False} for name in ("offload_weights", "offload_optimizer") if getattr(options, name))
    if options.shard != "full" and estimator.data_groups * options.sequence_parallel_size > 1:
        yield {"shard": "full"}
    if on_gpu and not options.offload_optimizer and (options.tuner_type == "full" or options.shard == "full"):
        yield {"offload_optimizer": True}
    if options.tuner_type == "full":
        if options.optim == "adamw":
            yield {"optim": "adamw_8bit"}
        if not options.use_galore:
            yield {"use_galore": True}
        return
    if on_gpu and not options.offload_weights and options.quant_bits != 8:
        yield {"offload_weights": True}
    if not options.quant_bits:
        yield {"quant_bits": 4}
