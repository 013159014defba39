"""Finds the validation rows of a training run again, so that `eval` can measure them without a --val_dataset."""

from typing import Any, NamedTuple

from longspan.dataset.load import load_data
from longspan.dataset.validation.split import prompts_hash
from longspan.evaluation.trained import Trained, find_trained
from longspan.objectives.base import objective_for
from longspan.options.objectives import objective_of
from longspan.options.schema import ObjectiveOptions, SftOptions, TrainOptions
from longspan.runs.names import ARGUMENTS, STATE
from longspan.runs.stored import migrated, read_checkpoint_json
from longspan.utils.errors import Refused
from longspan.utils.notices import collected

_SIDES = ("dataset", "val_dataset", "split_dataset_ratio")
_READING = (
    *("columns", "strict", "dataset_encoding", "join_files", "use_hf", "truncation_strategy", "loss_scale"),
    *("split_turns", "split_by", "seed", "data_seed", "media_dir", "ignore_unused_text"),
)
_LOADING = ("model", "model_revision", "trust_remote_code", "dataset_cache_dir")


class HeldOut(NamedTuple):
    flags: dict[str, Any]  # the data flags with which to read the rows
    prompts: set[int] | None  # the prompt hashes of the rows to measure; None means every row


def is_of_preferences(trained: Trained) -> bool:
    """Whether the model is a language model from a run on pairs, or on replies that are marked good or bad."""
    objective = objective_of(_options_of_run(trained))
    return objective.compares and not (objective.samples or objective.has_head)


def find_held_out(trained: Trained, asked: TrainOptions) -> HeldOut | None:
    """Return the validation rows that `eval` should measure, or None if `asked` names them directly.

    If `asked` names no data, they are the run's own validation rows (None if it had none). If `asked` has --dataset and
    --split_dataset_ratio, they are the rows that this split holds out.
    """
    if asked.val_dataset or (asked.dataset and not asked.split_dataset_ratio):
        return None
    checkpoint, saved = trained.checkpoint, _options_of_run(trained)
    names = [*_READING, *(() if asked.dataset else _SIDES)]
    names += [] if saved.get("truncation_strategy", "error") == "error" else ["max_length"]
    flags = {name: saved[name] for name in names if saved.get(name) is not None}
    flags |= {name: value for name, value in asked.given.items() if name in ("dataset", "split_dataset_ratio")}
    if flags.get("val_dataset"):
        return HeldOut(flags | {"dataset": []}, None)
    if not (flags.get("dataset") and flags.get("split_dataset_ratio")):
        return None
    # The split depends on how the run tokenised its rows, so repeat it with the run's own flags.
    own = asked.given if asked.dataset else {name: x for name, x in asked.given.items() if name in _LOADING}
    as_run = find_trained("eval", str(checkpoint) if checkpoint else None, SftOptions(**flags | own))
    options = as_run.blueprint.options
    if is_of_preferences(trained):
        options = options.updated(**{name: saved[name] for name in ObjectiveOptions.model_fields})
    try:
        with collected():  # drop the notes: the task reads the rows again and gives them then
            rows = load_data(objective_for(options), as_run.encoder, quiet=True).held_out
        recorded = checkpoint and not asked.dataset and read_checkpoint_json(checkpoint / STATE).get("held_out")
        if recorded and recorded != prompts_hash(rows):
            raise Refused(f"{', '.join(flags['dataset'])} has changed since the run.")
    except Refused as error:
        if asked.dataset:
            raise
        raise Refused(f"Cannot find the run's held-out rows. {error} Give --val_dataset, or --tasks needle.") from error
    return HeldOut(flags, set(rows.column("prompt").tolist()))


def _options_of_run(trained: Trained) -> dict[str, Any]:
    if not trained.checkpoint:
        return {}
    saved = read_checkpoint_json(trained.checkpoint / ARGUMENTS)
    return migrated(saved, trained.checkpoint) if "longspan_version" in saved else {}
