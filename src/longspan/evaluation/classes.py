"""The answers of a classifier or a reward model, and how good they are."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longspan.batch.row import Row
from longspan.dataset.batches import in_parts
from longspan.dataset.load import load_data
from longspan.dataset.questions import asked_sources
from longspan.dataset.rows import Stored
from longspan.evaluation.loaded import load
from longspan.evaluation.tables import Table
from longspan.evaluation.trained import Trained
from longspan.launch.world import World
from longspan.models.runner import holds_tree
from longspan.objectives.base import objective_for
from longspan.objectives.classification import Classification, Unlabelled
from longspan.objectives.frozen_head import FrozenHead
from longspan.objectives.reward_pairs import Replies, RewardPairs
from longspan.options.heads import REGRESSION, SINGLE, is_reward_model
from longspan.options.schema import WorkloadOptions

Result = dict[str, Any]

_TITLES = {
    "rows": "rows",
    "rows_trained_on": "rows that it was trained on",
    "loss": "loss",
    "accuracy": "accuracy",
    "majority_accuracy": "accuracy of always giving the commonest label",
    "macro_f1": "F1, mean over the classes",
    "mae": "mean absolute error",
    "r2": "share of the variance explained (R²)",
    "rewards/accuracies": "pairs in the right order",
    "rewards/margins": "mean margin",
}


def load_head(trained: Trained, world: World) -> FrozenHead:
    loaded = load(trained, world, generates=False)
    return FrozenHead(loaded.model, loaded.trained.blueprint, partial(holds_tree, loaded.model, loaded.ranks))


def read_rows(trained: Trained, is_labelled: bool, only: set[int] | None = None) -> Stored:
    """Read the data that the flags name. If `only` is given, only the rows with those prompt hashes are kept."""
    sources, split = asked_sources(options := trained.blueprint.options)
    options = options.updated(dataset=sources, val_dataset=[], split_dataset_ratio=0)
    form = objective_for(options) if is_labelled else (Replies if is_reward_model(options) else Unlabelled)(options)
    rows = load_data(form, trained.encoder, quiet=True, split=split).documents
    return rows if only is None else rows.where(np.isin(rows.column("prompt"), list(only))).once_each()


def all_logits(head: FrozenHead, rows: Stored, report: Callable[[int], None]) -> list[Tensor]:
    """Return each row's logits, [sequences, outputs]. Rows run in an order that keeps shared prefixes together."""
    found, done = dict[int, Tensor](), 0

    def advance(tokens: int) -> None:
        nonlocal done
        report(done := done + tokens)

    for numbers in in_parts(rows, 1):
        part = [rows[at] for at in numbers]
        found.update(zip(numbers, head.logits(part, advance).split([len(x.documents()) for x in part]), strict=True))
    return [found[at] for at in range(len(rows))]


def answer_of(logits: Tensor, options: WorkloadOptions) -> Result:
    """Put one row's logits in words."""
    if is_reward_model(options):
        return dict(zip(["reward"] if len(logits) == 1 else ["chosen", "rejected"], logits[:, 0].tolist(), strict=True))
    if options.problem_type == REGRESSION:
        return {"label": logits.squeeze().tolist()}
    names, is_single = options.class_names, options.problem_type == SINGLE
    chosen = [names[at] for at in Classification(options).predicted(logits)[0].nonzero().flatten().tolist()]
    probabilities = logits[0].softmax(0) if is_single else logits[0].sigmoid()
    return {
        "label": chosen[0] if is_single else chosen,
        "probabilities": dict(zip(names, probabilities.tolist(), strict=True)),
    }


def measured(rows: Stored, logits: Sequence[Tensor], options: WorkloadOptions) -> Result:
    """Return the figures of `eval`, and each row's answer beside its label."""
    # Only the labels are kept, since all rows' tokens together may not fit in memory.
    bare = [Row(row.ids[:0].copy(), row.labels[:0].copy(), row.place, payload=row.payload) for row in rows]
    objective = RewardPairs(options) if is_reward_model(options) else Classification(options)
    by_row = [
        {"source": row.place}
        | answer_of(own, options)
        | {"expected" if key == "label" else key: x for key, x in objective.columns_of(row).items()}
        for row, own in zip(bare, logits, strict=True)
    ]
    whole = torch.cat([*logits])
    if isinstance(objective, RewardPairs):
        figures = _of_pairs(objective, bare, whole.view(-1, 2))
    else:
        figures = _of_labels(objective, bare, whole)
    return {"rows": len(rows)} | figures | {"by_row": by_row}


def tables(result: Result) -> Iterator[Table]:
    figures = [[title, _figure(result[key])] for key, title in _TITLES.items() if result.get(key) is not None]
    yield Table("Results", ["", "value"], figures)
    if classes := result.get("by_class"):
        lines = [[name, *map(_figure, each.values())] for name, each in classes.items()]
        yield Table("By class", ["class", "rows", "precision", "recall", "F1"], lines)


def _of_pairs(objective: RewardPairs, rows: Sequence[Row], rewards: Tensor) -> Result:
    margins = rewards[:, 0] - rewards[:, 1]
    found = {"loss": objective.losses(rows, rewards), "rewards/accuracies": margins > 0, "rewards/margins": margins}
    return {name: each.double().mean().item() for name, each in found.items()}


def _of_labels(objective: Classification, rows: Sequence[Row], logits: Tensor) -> Result:
    wanted, predicted = objective.wanted(rows, logits), objective.predicted(logits)
    losses, hits = objective.losses_and_hits(logits, wanted)
    found: Result = {"loss": losses.mean().item()}
    if objective.options.problem_type == REGRESSION:
        variance = wanted.var(0, correction=0).mean().item()
        return found | {
            "mae": (logits - wanted).abs().mean().item(),
            "r2": 1 - found["loss"] / variance if variance else None,
        }
    counts = (x.sum(0).int().tolist() for x in (wanted * predicted, wanted, predicted))
    by_class = {
        name: {
            "rows": has,
            "precision": _share(right, said),
            "recall": _share(right, has),
            "f1": _share(2 * right, has + said),
        }
        for name, right, has, said in zip(objective.options.class_names, *counts, strict=True)
    }
    scores = [each["f1"] for each in by_class.values() if each["f1"] is not None]
    return found | {
        "accuracy": hits.double().mean().item(),
        "majority_accuracy": max(Counter(map(tuple, wanted.tolist())).values()) / len(rows),
        "macro_f1": _share(sum(scores), len(scores)),
        "by_class": by_class,
    }


def _share(part: float, whole: int) -> float | None:
    return part / whole if whole else None


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4f}"
