"""Chooses, creates and locks the folder that a run writes to, so that no run overwrites another."""

import re
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from longspan.launch.world import World
from longspan.options.schema import TrainOptions
from longspan.runs.manifest import MANIFEST, find_damage
from longspan.runs.names import ARGUMENTS, INPUTS, LOG, TRAINING, checkpoints_in, is_saved_rows, step_of, versions_in
from longspan.runs.owner import RUN_FILE, checkpoint_owner, claim, continued_run, read_object
from longspan.train.checkpoints.checkpoint import Checkpoint, set_aside, write_arguments
from longspan.train.checkpoints.space import cannot_write
from longspan.utils.errors import Refused
from longspan.utils.files import check_writable, user_path
from longspan.utils.notices import notify

# The temporary folders that a process leaves behind if it is killed while it saves a checkpoint, deletes one, or checks
# that all ranks can see the run's folder.
_PARTIAL = re.compile(r"\.partial-([0-9]+-[0-9a-f]{8}|checkpoint-[0-9]+|[0-9a-f]{16})")


def output_root(options: TrainOptions) -> Path:
    return user_path(options.output_dir or Path("output", Path(options.model).name)).absolute()


def choose_folder(options: TrainOptions, resumed: Checkpoint | None) -> Path:
    """Return the folder that the run will write to. Nothing is created, so a refused run leaves nothing behind."""
    root = output_root(options)
    if resumed and (options.output_dir is None or root in resumed.folder.parents[:2]):
        folder = resumed.folder.parent
        if options.add_version and not _is_free_to_resume(folder, resumed):
            other, folder = folder, _next_version(root if options.output_dir else folder)
            notify(f"{other} holds files of another run, so this one writes to {folder}.")
    else:
        folder = _next_version(root) if options.add_version else root
    _check_nothing_is_lost(folder, options, resumed)
    check_writable(folder)
    if re.search("[\ud800-\udfff]", str(folder)):  # how Python holds a byte that it could not decode
        raise Refused(
            f"The path {folder} is not UTF-8, and no tokenizer can be saved there. Give another --output_dir."
        )
    return folder


@contextmanager
def open_folder(folder: Path, options: TrainOptions, resumed: Checkpoint | None) -> Iterator[Path]:
    """Create and lock the run's folder, and yield it.

    If another run has just taken the same `v<number>-<time>` folder, the next number is used.
    """
    is_new_version = options.add_version and not (resumed and resumed.folder.parent == folder)
    with ExitStack() as stack:
        while True:
            try:
                folder.mkdir(parents=True, exist_ok=not is_new_version)
                stack.enter_context(_locked(folder))
                _check_nothing_is_lost(folder, options, resumed)  # another run may have written here meanwhile
                if not resumed and _holds_work(folder):
                    set_aside([*checkpoints_in(folder), folder / LOG, folder / ARGUMENTS])
                claim(folder, resumed.folder if resumed else None)
                write_arguments(folder, options.updated(output_dir=str(folder)))
                break
            except OSError as error:
                if not (is_new_version and folder.exists() and isinstance(error, FileExistsError)):
                    raise Refused(f"Cannot write to {folder}: {error.strerror}. Give another --output_dir.") from error
                folder = _next_version(folder.parent)
        for left in folder.glob(".partial-*"):
            if _PARTIAL.fullmatch(left.name):
                shutil.rmtree(left, ignore_errors=True)
        yield folder


def _check_nothing_is_lost(folder: Path, options: TrainOptions, resumed: Checkpoint | None) -> None:
    if resumed and resumed.folder.parent == folder:
        if not _is_free_to_resume(folder, resumed):
            raise Refused(
                f"{folder} holds files that the run of {resumed.folder.name} did not write. Give another --output_dir."
            )
        for later in checkpoints_in(folder):
            if step_of(later) > resumed.step and not _is_damaged(later):
                raise Refused(
                    f"Resuming from {resumed.folder.name} would overwrite {later}. "
                    "Resume from that later checkpoint, or give a new --output_dir."
                )
        return
    is_ours = "longspan_version" in read_object(folder / ARGUMENTS)
    if _has_content(folder / ARGUMENTS) and not is_ours:
        raise Refused(f"{folder} holds an {ARGUMENTS} that longspan did not write. Give another --output_dir.")
    if not _holds_work(folder):
        return
    if options.resume_from_checkpoint != "auto":
        raise Refused(f"{folder} already holds a run. Give another --output_dir, or add --resume_from_checkpoint auto.")
    # With `--resume_from_checkpoint auto`, a longspan run that has no undamaged checkpoint starts again in the same
    # folder. Its old files are moved aside, not deleted.
    found = checkpoints_in(folder)
    if whole := [path for path in found if not find_damage(path)]:
        raise Refused(
            f"Another run has written {whole[0]} while this one was starting. "
            "Start again to resume from it, or give another --output_dir."
        )
    if not (is_ours or found) or not all(map(_is_damaged, found)):
        raise Refused(
            f"{folder} already holds a run, and none of its checkpoints can be resumed. Give another --output_dir."
        )


def _is_free_to_resume(folder: Path, resumed: Checkpoint) -> bool:
    """Whether `folder` belongs to the run that wrote `resumed`, or holds only copies of that run's checkpoints."""
    if continued_run(folder, resumed.folder):
        return True
    owners = {checkpoint_owner(path) for path in checkpoints_in(folder)}
    return len(owners) <= 1 and not any((folder / name).exists() for name in (RUN_FILE, ARGUMENTS, LOG))


def _holds_work(folder: Path) -> bool:
    return bool(checkpoints_in(folder)) or _has_content(folder / LOG)


def _has_content(file: Path) -> bool:
    return file.exists() and file.stat().st_size > 0


def _is_damaged(checkpoint: Path) -> bool:
    """Whether this is a damaged longspan checkpoint. Another program's has no manifest, but is not damaged."""
    is_ours = (checkpoint / MANIFEST).exists() or (checkpoint / TRAINING).is_dir()
    return is_ours and bool(find_damage(checkpoint))


def check_shared(folder: Path, world: World) -> None:
    """Refuse to run unless every rank can see `folder`. Each rank will save its own shards there."""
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
    """Hold a lock on `folder`, which the operating system releases however the process ends.

    Some cluster file systems have no locks. There the run goes on without one.
    """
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


def keep_inputs(run: Path, sources: Iterable[str], scores: Path | None) -> None:
    """Copy what resuming needs into the run's folder, because the cache expires.

    That is any rows given in Python, among the data sets in `sources`, and the reference model's `scores`. The rows may
    be private, so only the user can read the copies.
    """
    paths = [Path(name) for name in sources if is_saved_rows(name)] + ([scores] if scores else [])
    try:
        for path in (path for path in paths if path.is_file() and path.parent != run / INPUTS):
            (run / INPUTS).mkdir(mode=0o700, exist_ok=True)
            shutil.copyfile(path, partial := run / INPUTS / ".partial")
            partial.replace(run / INPUTS / path.name)
    except OSError as error:
        raise cannot_write(str(run / INPUTS), run, error) from error
