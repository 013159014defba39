"""Find the checkpoint to resume from, and make sure that the run it continues is the same one."""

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
    root = output_root(options)
    # Only the newest run: an older one is another experiment.
    versions = versions_in(root) if options.add_version else {}
    run = versions[max(versions)] if versions else root
    for folder in checkpoints_in(run):
        if not (damage := find_damage(folder)):
            return read_checkpoint(folder)
        notices.append(f"Passed over {folder}: {damage}.")
    notices.append(f"No whole checkpoint in {run}: starting afresh.")
    return None


def with_saved_options(options: SftOptions, checkpoint: Checkpoint) -> SftOptions:
    """The checkpoint's options, except for its place, under those that were given."""
    saved = {name: value for name, value in checkpoint.arguments.items() if name not in ("output_dir", "add_version")}
    if "num_train_epochs" in options.model_fields_set:
        del saved["max_steps"]
    return SftOptions(**saved | options.model_dump(exclude_unset=True))


def check_same_run(options: SftOptions, data_fingerprint: str, checkpoint: Checkpoint, notices: list[str]) -> None:
    """`options` are fully resolved, as the checkpoint's are."""
    saved = SftOptions(**checkpoint.arguments)
    for name in _FIXED:
        if getattr(options, name) != getattr(saved, name):
            raise Refused(
                f"--{name} is {getattr(options, name)}, but {checkpoint.folder} was trained with "
                f"{getattr(saved, name)}. Leave it out, or start a new run."
            )
    if options.rows_per_step != saved.rows_per_step:
        raise Refused(
            f"A step would have {options.rows_per_step} rows, but {checkpoint.folder} was trained with "
            f"{saved.rows_per_step}. Keep the product of batch size and --gradient_accumulation_steps."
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
