"""The folder that a run writes to. No run overwrites another."""

import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from longspan.errors import Refused
from longspan.files import check_writable, user_path
from longspan.launch.world import World
from longspan.options.schema import TrainOptions
from longspan.train.checkpoints.checkpoint import Checkpoint, set_aside, write_arguments
from longspan.train.checkpoints.manifest import MANIFEST, find_damage
from longspan.train.checkpoints.names import LOG, checkpoints_in, step_of


def output_root(options: TrainOptions) -> Path:
    return user_path(options.output_dir or Path("output", Path(options.model).name)).absolute()


def versions_in(root: Path) -> dict[int, Path]:
    """The `v<number>-<time>` subfolders, by number."""
    matches = ((re.fullmatch(r"v([0-9]+)-[0-9-]+", path.name), path) for path in root.glob("v*"))
    return {int(match[1]): path for match, path in matches if match}


def choose_folder(options: TrainOptions, resumed: Checkpoint | None) -> Path:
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
        found, has_log = checkpoints_in(folder), (folder / LOG).exists() and (folder / LOG).stat().st_size
        # `auto` starts afresh beside a run of ours that has no whole checkpoint, and keeps what is left of it.
        is_ours = all((path / MANIFEST).exists() or (path / "training").is_dir() for path in found)
        restarts = options.resume_from_checkpoint == "auto"
        if (found or has_log) and not (restarts and is_ours):
            resuming = ": none of its checkpoints is whole" if restarts else ", or add --resume_from_checkpoint auto"
            raise Refused(f"{folder} already holds a run. Give another --output_dir{resuming}.")
    check_writable(folder)
    return folder


@contextmanager
def open_folder(folder: Path, options: TrainOptions, resumed: Checkpoint | None) -> Iterator[Path]:
    """Create and lock the folder. If it is a new version that a run beside this one has taken, take the next."""
    is_new_version = options.add_version and not (resumed and resumed.folder.parent == folder)
    with ExitStack() as stack:
        while True:
            try:
                folder.mkdir(parents=True, exist_ok=not is_new_version)
                stack.enter_context(_locked(folder))
                if not resumed and (damaged := checkpoints_in(folder)):
                    set_aside([*damaged, folder / LOG])
                write_arguments(folder, options.updated(output_dir=str(folder)))
                break
            except OSError as error:
                if not (is_new_version and folder.exists() and isinstance(error, FileExistsError)):
                    raise Refused(f"Cannot write to {folder}: {error.strerror}. Give another --output_dir.") from error
                folder = _next_version(folder.parent)
        for left in folder.glob(".partial-*"):  # by a process that was killed while it saved
            shutil.rmtree(left, ignore_errors=True)
        yield folder


def check_shared(folder: Path, world: World) -> None:
    """Where each rank writes its own shards, all must write to the same folder."""
    mark = folder / f".partial-{world.everyone.gather(secrets.token_hex(8))[0]}"
    if world.leads:
        mark.mkdir()
    world.everyone.gather(None)
    seen = world.everyone.gather(mark.exists())
    if world.leads:
        mark.rmdir()
    if not all(seen):
        raise Refused(
            f"Rank {seen.index(False)} does not see {folder}, where every rank saves its shards. "
            "Give an --output_dir that all machines share."
        )


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The system drops the lock however the process ends. Some cluster file systems have no locks."""
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise Refused(f"Another run is writing to {folder}. Stop it, or give another --output_dir.") from None
    except NotImplementedError:
        pass
    try:
        yield
    finally:
        lock.release()


def _next_version(root: Path) -> Path:
    return root / f"v{max(versions_in(root), default=-1) + 1}-{time.strftime('%Y%m%d-%H%M%S')}"
