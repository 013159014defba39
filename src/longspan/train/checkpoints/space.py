"""Checks that a run's checkpoints fit on the disk, and explains a write that failed."""

import math
import shutil
from pathlib import Path

import torch

from longspan.options.schema import TrainOptions
from longspan.utils.devices import process_limit
from longspan.utils.errors import Failed, Refused, first_line
from longspan.utils.files import nearest_existing
from longspan.utils.notices import notify
from longspan.utils.text import sized

_MOMENT_BYTES = {"adamw": 8, "adamw_8bit": 2, "sgd": 0}  # for each trained parameter
_FULL = ("no space left", "quota exceeded", "not enough space")  # Rust libraries give this text and no errno


def checkpoint_bytes(options: TrainOptions, trained: int, total: int) -> tuple[int, int]:
    """Lower bounds on the bytes of a checkpoint's weights and of its optimizer state.

    `trained` and `total` are numbers of parameters. `options.torch_dtype` must already be resolved from `auto`.
    """
    is_full = options.tuner_type == "full"
    weights = total * getattr(torch, options.torch_dtype).itemsize if is_full else 4 * trained
    if options.save_only_model:
        return weights, 0
    masters = 0 if is_full and options.torch_dtype == "float32" else 4
    moments = 0 if options.use_galore else _MOMENT_BYTES[options.optim]
    return weights, trained * (masters + moments)


def check_space(folder: Path, options: TrainOptions, parameters: tuple[int, int], saves: int) -> None:
    """Refuse to run if not even one checkpoint fits. Give a note if the disk will fill within `saves` more saves."""
    weights, state = checkpoint_bytes(options, *parameters)
    smaller = "" if options.save_only_model else ", or leave out the optimizer's state with --save_only_model true"
    largest_file = max(0 if options.is_divided else state, 0 if options.tuner_type == "full" else weights)
    if largest_file > (limit := process_limit("RLIMIT_FSIZE")):
        raise Refused(
            f"A checkpoint has a file of {sized(largest_file)}, but this process's file size limit is {sized(limit)}. "
            f"Raise `ulimit -f`{smaller}."
        )
    size, disk = weights + state, shutil.disk_usage(nearest_existing(folder))
    if not disk.total:  # this file system does not report its size
        return
    found = f"A checkpoint takes at least {sized(size)}, and the disk of {folder} has {sized(disk.free)} free."
    if size > disk.free:
        raise Refused(f"{found} Free some disk space or give another --output_dir{smaller}.")
    # An old checkpoint is deleted only after the new one is complete, so the disk briefly holds one more.
    held = min(saves, (options.save_total_limit or math.inf) + 1)
    if held * size > disk.free:
        notify(f"{found} The run will hold {held:,} at once: free more disk space, or lower --save_total_limit.")


def cannot_write(what: str, run: Path, error: Exception) -> Failed:
    if not run.exists():
        remedy = f"The folder {run} was moved, renamed or deleted during the run. Resume from the newest checkpoint"
    elif any(words in str(error).lower() for words in _FULL):
        remedy = "Earlier checkpoints are intact. Free some disk space, then add --resume_from_checkpoint auto"
    else:
        remedy = f"Earlier checkpoints are intact. Check that {run} can be written, then resume from the newest one"
    return Failed(f"Could not write {what}: {first_line(error)}. {remedy}.")
