"""Finds the checkpoint to resume from, and checks that the flags and the data still match it."""

import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from longspan.dataset.load import Data
from longspan.dataset.validation.split import prompts_hash
from longspan.launch.world import World
from longspan.options.objectives import command_for
from longspan.options.schema import ClassifierOptions, PreferenceOptions, TrainOptions
from longspan.options.tuning import TuningOptions
from longspan.runs.best import Metric, logged_scores
from longspan.runs.manifest import find_damage
from longspan.runs.names import STATE, TRAINING, checkpoints_in, step_of, versions_in
from longspan.train.checkpoints.checkpoint import Checkpoint, read_checkpoint
from longspan.train.checkpoints.folder import output_root
from longspan.utils.errors import Refused
from longspan.utils.files import user_path
from longspan.utils.notices import notify
from longspan.utils.text import some

# Options that cannot change on resuming: they decide what the saved tensors mean, and which rows were trained on.
_FIXED = (
    *(name for name in TuningOptions.model_fields if name != "adapters"),
    *("freeze_vit", "freeze_aligner"),
    *("rlhf_type", "ref_model", "ref_adapters", "num_generations", *ClassifierOptions.model_fields),
    *("torch_dtype", "rope_scaling", "optim", "seed", "data_seed", "dataset_shuffle", "group_by_prefix"),
)
_OF_LOSS = [name for name in PreferenceOptions.model_fields if not name.startswith("ref_")]
_COMMIT = re.compile("[0-9a-f]{40}")


def find_checkpoint(options: TrainOptions, world: World | None = None) -> Checkpoint | None:
    """Return the undamaged checkpoint to resume from, or None to start at step 0.

    Every rank must call this. The ranks of each machine divide the work of checking that machine's copy.
    """
    world = world or World()
    if len(set(world.everyone.gather(options.resume_from_checkpoint is None))) > 1:
        raise Refused("The ranks differ in the step to resume from. Give every machine the same flags.")
    if options.resume_from_checkpoint is None:
        return None

    def damage_of(folder: Path) -> str | None:
        rank_info = world.rank_info
        own = (
            find_damage(folder, rank_info.local_rank, rank_info.local_ranks)
            if folder.is_dir()
            else "there is no such folder"
        )
        found = world.everyone.gather((rank_info.first_local, own))
        damaged = {machine for machine, damage in found if damage}
        if damaged and (sound := {machine for machine, _ in found} - damaged):
            raise Refused(
                f"The ranks differ in the step to resume from: {folder.name} is intact on the machine of rank "
                f"{min(sound)}, but damaged or missing on the machine of rank {min(damaged)}. "
                "Give every machine the same checkpoints."
            )
        return next((damage for _, damage in found if damage), None)

    if options.resume_from_checkpoint != "auto":
        folder = user_path(options.resume_from_checkpoint).absolute()
        if damage := damage_of(folder):
            remedy = "Name an intact checkpoint-N folder, or use --resume_from_checkpoint auto"
            if (folder / "adapter_config.json").is_file() and not (folder / TRAINING).exists():
                remedy = "To train this adapter further with a new optimizer, give it as --adapters"
            raise Refused(f"Cannot resume from {folder}: {damage}. {remedy}.")
        return read_checkpoint(folder)
    run = _newest_run(options)
    names = {name for seen in world.everyone.gather([x.name for x in checkpoints_in(run)]) for name in seen}
    for folder in sorted((run / name for name in names), key=step_of, reverse=True):
        if not (damage := damage_of(folder)):
            return read_checkpoint(folder)
        notify(f"Passed over {folder}: {damage}.")
    notify(f"No intact checkpoint in {run}: starting afresh.")
    return None


def restart_warning(options: TrainOptions, resumed: Checkpoint | None) -> str | None:
    """The warning to give if `--resume_from_checkpoint auto` found only damaged checkpoints, or else None."""
    if resumed or options.resume_from_checkpoint != "auto":
        return None
    if not (found := checkpoints_in(_newest_run(options))):
        return None
    return (
        f"No checkpoint in {found[0].parent} is intact ({some([path.name for path in found])}), so this run starts "
        "again from step 0. None of them is deleted."
    )


def saved_layout(options: TrainOptions) -> tuple[TrainOptions, int]:
    """Return `options` with the checkpoint's parallel sizes filled in, and the number of ranks to start.

    Sizes that the user gave are kept. Only two JSON files are read, and errors are ignored: the ranks check the
    checkpoint properly once they have started.
    """
    sizes = ("sequence_parallel_size", "tp_size")
    named = str(options.resume_from_checkpoint)
    with suppress(OSError, ValueError):
        folders = checkpoints_in(_newest_run(options)) if named == "auto" else [user_path(named)]
        for folder in folders:
            with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
                saved = json.loads((folder / "args.json").read_text())
                unset = [name for name in sizes if name not in options.model_fields_set]
                found = options.updated(**{name: max(1, int(saved.get(name, 1))) for name in unset})
                # A sharded model may not fit on fewer ranks.
                is_as_saved = options.model_fields_set.isdisjoint({*sizes, "shard"}) and not os.environ.get("NNODES")
                writers = int(json.loads((folder / STATE).read_text()).get("writers", 1)) if is_as_saved else 1
                return found, max(found.ranks_per_row, writers)
    return options, options.ranks_per_row


def _newest_run(options: TrainOptions) -> Path:
    """The folder of the latest run in the output folder. Earlier runs are other experiments, so `auto` skips them."""
    root = output_root(options)
    versions = versions_in(root) if options.add_version else {}
    return versions[max(versions)] if versions else root


def with_saved_options(options: TrainOptions, checkpoint: Checkpoint) -> TrainOptions:
    """Return the checkpoint's options, overridden by the flags that the user gave.

    A few are not restored but worked out again, such as the output folder and the gradient accumulation steps.
    """
    anew = ("output_dir", "add_version", "gradient_accumulation_steps", "allow_changed_data")
    saved, given = {name: value for name, value in checkpoint.arguments.items() if name not in anew}, options.given
    if given.get("model") not in (None, saved["model"]):
        saved.pop("model_revision", None)
    elif saved.get("model_revision") and not _COMMIT.fullmatch(options.model_revision or ""):
        given.pop("model_revision", None)  # keep the saved commit: the branch may have moved since
    if saved.get("chat_template") != "plain":  # use the checkpoint's copy, as the template's file may have changed
        saved.pop("chat_template", None)
    if given.get("group_by_prefix") == "auto":
        del given["group_by_prefix"]
    if "num_train_epochs" in options.model_fields_set:
        del saved["max_steps"]
    if (command := command_for(saved)) != command_for(dict(options)):
        raise Refused(
            f"{checkpoint.folder} was written by `longspan {command}`, so resume it with that command. "
            "To start another kind of training from it, give it as --adapters (or as --model, if it is a full model)."
        )
    if saved.get("adapters") or given.get("adapters"):
        # The adapter that the run started from may be gone. The checkpoint's adapter has the same shape.
        given["adapters"] = str(checkpoint.folder)
    return type(options)(**saved | given)


def check_same_run(options: TrainOptions, rows_per_step: int, data_fingerprint: str, checkpoint: Checkpoint) -> None:
    """Refuse to resume if a fixed option, the rows per step or the training data differ from the checkpoint's.

    `options` must be fully resolved, as the checkpoint's options are.
    """
    saved = type(options)(**checkpoint.arguments)
    for name in _FIXED:
        if getattr(options, name) != getattr(saved, name):
            raise Refused(
                f"--{name} is {getattr(options, name)}, but {checkpoint.folder} was trained with "
                f"{getattr(saved, name)}. Leave out that flag, or start a new run."
            )
    if rows_per_step != checkpoint.rows_per_step:
        raise Refused(
            f"A step would have {rows_per_step} rows, but {checkpoint.folder} was trained with "
            f"{checkpoint.rows_per_step}. Leave out --gradient_accumulation_steps."
        )
    if data_fingerprint != checkpoint.data_fingerprint:
        _changed_data(options, checkpoint)


def _changed_data(options: TrainOptions, checkpoint: Checkpoint) -> None:
    problem = f"The training rows differ from those that {checkpoint.folder} was trained on"
    flag = "--model" if options.tuner_type == "full" else "--adapters"
    way_on = (
        f"To train the checkpoint further on other data, give it as {flag} in place of --resume_from_checkpoint. "
        "To resume on the changed rows, keeping the optimizer state and step, add --allow_changed_data true."
    )
    if options.allow_changed_data:
        notify(f"{problem}. The run goes on with the new rows, so it may train on some rows twice or skip some.")
        return
    raise Refused(
        f"{problem}: a file, the template, a data flag or the version of longspan has changed. "
        f"Undo that change to resume. {way_on}"
    )


def validation_facts(options: TrainOptions, data: Data, resumed: Checkpoint | None) -> dict[str, Any]:
    """Return what state.json records about the validation.

    Validations up to the step `compared_after` used other rows or another loss, so they cannot be the best.
    """
    settings = [getattr(options, name) for name in _OF_LOSS]
    identity = hashlib.sha256(json.dumps([data.validation.fingerprint(), settings]).encode()).hexdigest()
    since = resumed.state.get("compared_after", 0) if resumed else 0
    if resumed and _is_validated_otherwise(options, identity, data, resumed):
        since = resumed.step
        if logged_scores(resumed.folder.parent, Metric("eval_loss", False)):
            notify(
                f"The validation rows or the loss have changed, so the best checkpoint is chosen among those after "
                f"step {since}. The best checkpoint up to that step is kept too."
            )
    return {"validation": identity, "compared_after": since, "held_out": prompts_hash(data.held_out)}


def _is_validated_otherwise(options: TrainOptions, identity: str, data: Data, resumed: Checkpoint) -> bool:
    if recorded := resumed.state.get("validation"):
        return recorded != identity
    saved = type(options)(**resumed.arguments)  # longspan 0.1 recorded only the options
    is_resplit = bool(options.split_dataset_ratio) and data.fingerprint() != resumed.data_fingerprint
    return is_resplit or any(getattr(options, name) != getattr(saved, name) for name in (*_OF_LOSS, "val_dataset"))
