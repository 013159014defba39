"""The differences between two models' scores, each with a 95% interval.

Both models get the same rows, so the rows are compared in pairs. Questions on one document are not independent, so the
variance comes from leaving out one document at a time (the cluster jackknife).
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from longspan.evaluation.answers import JUDGE, MIXED
from longspan.scores.metrics import BUILT_IN

FEWEST = 5  # documents for a verdict. By chance alone, one model wins on all of four documents one time in eight
_ROUNDING = 5e-5

Result = dict[str, Any]


class Pair(NamedTuple):
    first: float
    second: float
    document: int
    weight: int = 1


def compare(first: Result, second: Result) -> Result:
    """Return `differences` by score, and `agreement`: the share of prompts to which both models gave the same reply.

    A row that either model skipped does not count.
    """
    found = {name: difference(pairs, name) for name, pairs in _scores(first, second) if pairs}
    same = [x["response"] == y["response"] for task in ("answers", "needle") for x, y in _replies(first, second, task)]
    return {"differences": found} | ({"agreement": statistics.fmean(same)} if same else {})


def is_share(name: str) -> bool:
    """Whether the score lies between 0 and 1. The loss and the user's own scores need not."""
    return name in (*BUILT_IN, JUDGE, MIXED, "needle")


def difference(pairs: Sequence[Pair], name: str) -> Result:
    """The first model's mean score minus the second's. With a single row there is no interval."""
    first, second, documents, weights = np.array(pairs, float).T
    gains, rows = (first - second) * weights, np.arange(len(pairs))
    groups = np.unique(documents, return_inverse=True)[1]
    mean, count = float(gains.sum() / weights.sum()), int(groups.max()) + 1
    found = {"difference": mean, "low": None, "high": None, "rows": len(pairs), "documents": count}
    if count == 1:  # all that can vary is the questions
        groups, count = rows, len(pairs)
    if count == 1:
        return found | {"verdict": "too few"}
    # A few documents can agree by chance, so the variance is at least that of independent rows. Right-or-wrong scores
    # also count half a win and half a loss more (Agresti and Min), or models that never differ would get no width.
    least = _variance(gains, weights, rows) + np.isin([first, second], (0, 1)).all() / len(pairs) ** 2
    half = _t_quantile(count - 1) * math.sqrt(max(_variance(gains, weights, groups), least))
    most = 1.0 if is_share(name) else math.inf
    verdict = "better" if (mean < 0) == (name == "loss") else "worse"
    verdict = "too few" if count < FEWEST else verdict if abs(mean) > max(half, _ROUNDING) else "within noise"
    return found | {"low": max(mean - half, -most), "high": min(mean + half, most), "verdict": verdict}


def paired(first: Sequence[Result], second: Sequence[Result]) -> list[tuple[Result, Result]]:
    def prompt(row: Result) -> Any:
        return row.get("source") or (row["length"], row["depth"], row["code"])

    others = {prompt(row): row for row in second}
    return [(row, others[prompt(row)]) for row in first if prompt(row) in others]


def _replies(first: Result, second: Result, task: str) -> list[tuple[Result, Result]]:
    return paired(*(each.get(task, {}).get("replies", ()) for each in (first, second)))


def _scores(first: Result, second: Result) -> Iterator[tuple[str, list[Pair]]]:
    """Yield each score's name and rows, the main score first."""
    if answers := first.get("answers"):
        replies = _replies(first, second, "answers")
        for name in filter(None, dict.fromkeys([answers["main_metric"], *answers["metrics"]])):
            key = "main_score" if name == MIXED else name
            yield (
                name,
                [Pair(x[key], y[key], x["document"]) for x, y in replies if None not in (x.get(key), y.get(key))],
            )
    rows = paired(first.get("by_row", ()), second.get("by_row", ()))
    if all(x["tokens"] == y["tokens"] for x, y in rows):  # with another tokenizer, the losses are not comparable
        yield "loss", [Pair(x["loss"], y["loss"], x["document"], x["tokens"]) for x, y in rows]
    yield "needle", [Pair(x["found"], y["found"], at) for at, (x, y) in enumerate(_replies(first, second, "needle"))]


def _variance(gains: NDArray[Any], weights: NDArray[Any], groups: NDArray[Any]) -> float:
    without = (gains.sum() - np.bincount(groups, gains)) / (weights.sum() - np.bincount(groups, weights))
    return float((len(without) - 1) * without.var())


def _t_quantile(freedom: int) -> float:
    """The 97.5% quantile of Student's t. With t = sqrt(freedom) tan(a), the angle's density is cos(a)^(freedom - 1)."""
    edges = np.linspace(0, np.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))
