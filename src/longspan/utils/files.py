"""The paths that a user names, and the results that are written to them."""

import os
from collections.abc import Iterable
from pathlib import Path

from longspan.utils.errors import Failed, Refused


def user_path(name: str | os.PathLike[str]) -> Path:
    """With ~ expanded. `Path.expanduser` would raise for ~name, which is more often a slip than a user."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def write_result(name: str, lines: Iterable[str]) -> None:
    """Under another name first, so that nothing half-written is left. A pipe or a terminal is written to directly."""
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
    """An --output_dir that holds nothing yet and can be written. It is not created."""
    folder = user_path(name).resolve()
    check_writable(folder)
    if folder.exists() and any(folder.iterdir()):
        raise Refused(f"{folder} is not empty, and its files would be overwritten. Give another --output_dir.")
    return folder


def check_writable(folder: Path, doing: str = "write", flag: str = "--output_dir") -> None:
    """It need not exist yet."""
    if not (existing := nearest_existing(folder)).is_dir() or not os.access(existing, os.W_OK):
        raise Refused(f"Cannot {doing} to {folder}: {existing} is not a writable folder. Give another {flag}.")


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if os.path.lexists(path))
