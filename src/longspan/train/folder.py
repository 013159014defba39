"""The folder that a run writes to. No run overwrites another."""

import os
import re
import shutil
import time
from pathlib import Path

from longspan.errors import Refused
from longspan.options.schema import SftOptions
from longspan.train.checkpoint import Checkpoint, checkpoints_in, find_damage, step_of, write_arguments
from longspan.train.logs import LOG


def output_root(options: SftOptions) -> Path:
    return Path(options.output_dir or Path("output", Path(options.model).name)).expanduser().absolute()


def versions_in(root: Path) -> dict[int, Path]:
    """The `v<number>-<time>` subfolders, by number."""
    matches = ((re.fullmatch(r"v([0-9]+)-[0-9-]+", path.name), path) for path in root.glob("v*"))
    return {int(match[1]): path for match, path in matches if match}


def choose_folder(options: SftOptions, resumed: Checkpoint | None) -> Path:
    """Creates nothing, so a run that is refused later leaves nothing behind."""
    root = output_root(options)
    if resumed and (options.output_dir is None or root in resumed.folder.parents[:2]):
        folder = resumed.folder.parent
        later = (path for path in checkpoints_in(folder) if step_of(path) > resumed.step and not find_damage(path))
        if newest := next(later, None):
            raise Refused(
                f"Resuming from {resumed.folder.name} would overwrite {newest}. "
                "Resume from that one, or give a new --output_dir."
            )
    elif options.add_version:
        folder = _next_version(root)
    else:
        folder = root
        # The log of a run that was killed before its first checkpoint does not stop `auto` from starting afresh.
        restarts = options.resume_from_checkpoint == "auto"
        if checkpoints_in(folder) or (not restarts and (folder / LOG).exists() and (folder / LOG).stat().st_size):
            resuming = ": none of its checkpoints is whole" if restarts else ", or add --resume_from_checkpoint auto"
            raise Refused(f"{folder} already holds a run. Give another --output_dir{resuming}.")
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise Refused(f"Cannot write to {folder}: {existing} is not a writable folder. Give another --output_dir.")
    return folder


def open_folder(folder: Path, options: SftOptions, resumed: Checkpoint | None) -> Path:
    """Create the folder. If it is a new version that a run started beside this one has taken, take the next."""
    is_new_version = options.add_version and not (resumed and resumed.folder.parent == folder)
    while True:
        try:
            folder.mkdir(parents=True, exist_ok=not is_new_version)
            write_arguments(folder, options.model_copy(update={"output_dir": str(folder)}))
        except OSError as error:
            if not (is_new_version and folder.exists() and isinstance(error, FileExistsError)):
                raise Refused(f"Cannot write to {folder}: {error.strerror}. Give another --output_dir.") from error
            folder = _next_version(folder.parent)
        else:
            for left in folder.glob(".partial-*"):  # by a process that was killed while it saved
                shutil.rmtree(left, ignore_errors=True)
            return folder


def _next_version(root: Path) -> Path:
    return root / f"v{max(versions_in(root), default=-1) + 1}-{time.strftime('%Y%m%d-%H%M%S')}"
