"""What a step or a pass of the training loop returns, and how those results are averaged."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from longspan.objectives.base import Objective

Metrics = Mapping[str, tuple[float, float]]  # metric name -> (sum, the count to divide the sum by)


class StepResult(NamedTuple):
    """The result of one training step, over all ranks. A step without labelled tokens has no loss."""

    loss: float
    correct: int
    labelled: int
    tokens: int
    grad_norm: float
    seconds: float
    comm_share: float  # fraction of the step's time spent in collectives, averaged over the ranks
    memory: float  # peak memory in bytes, on the rank that used the most
    stop: bool  # some rank was asked to stop
    is_overdue: bool = False  # `save_minutes` have passed since the last checkpoint, by some rank's clock
    computed: int = 0  # tokens computed; a prefix that several rows share counts once
    metrics: Metrics = MappingProxyType({})


class PassResult(NamedTuple):
    """The result of one pass over a list of rows, over all ranks."""

    loss: float  # the mean over the rows
    weight: float  # the weight of `loss` when several passes are averaged
    metrics: Metrics
    computed: int  # tokens computed; a prefix that several rows share counts once


def mean_loss(results: Sequence[PassResult]) -> float:
    return sum(each.loss * each.weight for each in results) / sum(each.weight for each in results)


def mean_metrics(parts: Sequence[Metrics], objective: Objective) -> dict[str, float]:
    """Average each metric over `parts`. A metric with a count of zero is left out, except `token_acc`, which is 0."""
    totals = {name: [sum(x) for x in zip(*(part[name] for part in parts), strict=True)] for name in parts[0]}
    means = {name: total / (count or 1) for name, (total, count) in totals.items() if count or name == "token_acc"}
    return means | objective.derived_metrics(means)
