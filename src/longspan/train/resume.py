"""Find the checkpoint to resume from, and make sure that the run it continues is the same one."""

import json
from contextlib import suppress
from pathlib import Path

from longspan.errors import Refused
from longspan.options.schema import SftOptions, TuningOptions
from longspan.train.checkpoint import Checkpoint, checkpoints_in, find_damage, read_checkpoint
from longspan.train.folder import output_root, versions_in

# These decide what the saved tensors mean, and which rows the finished steps covered.
_FIXED = (
    *TuningOptions.model_fields,
    *("torch_dtype", "rope_scaling", "optim", "seed", "dataset_shuffle"),
)


def find_checkpoint(options: SftOptions, notices: list[str]) -> Checkpoint | None:
    if options.resume_from_checkpoint is None:
        return None
    if options.resume_from_checkpoint != "auto":
        folder = Path(options.resume_from_checkpoint).expanduser().absolute()
        if damage := find_damage(folder) if folder.is_dir() else "there is no such folder":
            raise Refused(f"Cannot resume from {folder}: {damage}. Name a whole checkpoint-N folder, or use auto.")
        return read_checkpoint(folder)
    run = _newest_run(options)
    for folder in checkpoints_in(run):
        if not (damage := find_damage(folder)):
            return read_checkpoint(folder)
        notices.append(f"Passed over {folder}: {damage}.")
    notices.append(f"No whole checkpoint in {run}: starting afresh.")
    return None


def saved_sequence_size(options: SftOptions) -> int:
    """How many ranks to start, without reading whole checkpoints. The ranks find what is wrong with them."""
    with suppress(OSError, ValueError):
        named = str(options.resume_from_checkpoint)
        for folder in checkpoints_in(_newest_run(options)) if named == "auto" else [Path(named).expanduser()]:
            with suppress(OSError, ValueError, TypeError, KeyError):
                return max(1, int(json.loads((folder / "args.json").read_text())["sequence_parallel_size"]))
    return 1


def _newest_run(options: SftOptions) -> Path:
    """An older one is another experiment."""
    root = output_root(options)
    versions = versions_in(root) if options.add_version else {}
    return versions[max(versions)] if versions else root


def with_saved_options(options: SftOptions, checkpoint: Checkpoint) -> SftOptions:
    """The checkpoint's options under those that were given. Its place and its split of a step are worked out anew."""
    anew = ("output_dir", "add_version", "gradient_accumulation_steps")
    saved = {name: value for name, value in checkpoint.arguments.items() if name not in anew}
    if "num_train_epochs" in options.model_fields_set:
        del saved["max_steps"]
    return SftOptions(**saved | options.model_dump(exclude_unset=True))


def check_same_run(
    options: SftOptions, rows_per_step: int, data_fingerprint: str, checkpoint: Checkpoint, notices: list[str]
) -> None:
    """`options` are fully resolved, as the checkpoint's are."""
    saved = SftOptions(**checkpoint.arguments)
    for name in _FIXED:
        if getattr(options, name) != getattr(saved, name):
            raise Refused(
                f"--{name} is {getattr(options, name)}, but {checkpoint.folder} was trained with "
                f"{getattr(saved, name)}. Leave it out, or start a new run."
            )
    if rows_per_step != checkpoint.rows_per_step:
        raise Refused(
            f"A step would have {rows_per_step} rows, but {checkpoint.folder} was trained with "
            f"{checkpoint.rows_per_step}. Leave out --gradient_accumulation_steps."
        )
    if data_fingerprint != checkpoint.data_fingerprint:
        raise Refused(
            f"The training rows differ from those that {checkpoint.folder} was trained on: a file, the template or a "
            "data flag has changed. Restore it, or start a new run."
        )
    if options.model != saved.model:
        notices.append(
            f"{checkpoint.folder.name} was trained from {saved.model}. {options.model} must be the same model."
        )
