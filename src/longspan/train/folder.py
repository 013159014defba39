"""The folder that a run writes to. No run overwrites another."""

import os
import re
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
        folder = root / f"v{max(versions_in(root), default=-1) + 1}-{time.strftime('%Y%m%d-%H%M%S')}"
    else:
        folder = root
        # `auto` has just found nothing to resume here, and starts afresh.
        has_log = (folder / LOG).exists() and (folder / LOG).stat().st_size > 0
        if (has_log or checkpoints_in(folder)) and (resumed or options.resume_from_checkpoint != "auto"):
            raise Refused(
                f"{folder} already holds a run. Give another --output_dir, "
                "or continue it with --resume_from_checkpoint auto."
            )
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise Refused(f"Cannot write to {folder}: {existing} is not a writable folder. Give another --output_dir.")
    return folder


def open_folder(folder: Path, options: SftOptions) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_arguments(folder, options)
    except OSError as error:
        raise Refused(f"Cannot write to {folder}: {error.strerror}. Give another --output_dir.") from error
