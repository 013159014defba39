"""The paths that a user names, and the results that are written to them."""

import os
from collections.abc import Iterable
from pathlib import Path

from longspan.utils.errors import Failed, Refused


def user_path(name: str | os.PathLike[str]) -> Path:
    """The path with ~ expanded. `Path.expanduser` would raise for an unknown ~name, which is usually just a typo."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def write_result(name: str, lines: Iterable[str]) -> None:
    """Write `lines` to a temporary file and rename it to `name`, so that no half-written file is left.

    A symlink, a pipe or a terminal is written to directly.
    """
    path = user_path(name)
    partial = (
        path
        if path.is_symlink() or (path.exists() and not path.is_file())
        else path.with_name(f".{path.name}.{os.getpid()}")
    )
    try:
        with partial.open("w") as file:
            file.writelines(lines)
        if partial != path:
            partial.replace(path)
    except OSError as error:
        raise Failed(f"Cannot write {path}: {error.strerror}. Name another file.") from error
    finally:
        if partial != path:
            partial.unlink(missing_ok=True)


def check_new_folder(name: str) -> Path:
    """Return the path of an --output_dir, or refuse it if it has files or is not writable. It is not created."""
    folder = user_path(name).resolve()
    check_writable(folder)
    if folder.exists() and any(folder.iterdir()):
        raise Refused(f"{folder} is not empty, and its files would be overwritten. Give another --output_dir.")
    return folder


def check_writable(folder: Path, doing: str = "write", flag: str = "--output_dir") -> None:
    """Refuse `folder` unless it is writable or could be created."""
    if not (existing := nearest_existing(folder)).is_dir() or not os.access(existing, os.W_OK):
        raise Refused(f"Cannot {doing} to {folder}: {existing} is not a writable folder. Give another {flag}.")


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if os.path.lexists(path))
