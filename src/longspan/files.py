"""A command's result file or folder."""

import os
from collections.abc import Iterable
from pathlib import Path

from longspan.errors import Failed, Refused


def write_result(name: str, lines: Iterable[str]) -> None:
    """Under another name first, so that nothing half-written is left. A pipe or a terminal is written to directly."""
    path = Path(name).expanduser()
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
    folder = Path(name).expanduser().resolve()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise Refused(f"Cannot write to {folder}: {existing} is not a writable folder. Give another --output_dir.")
    if existing == folder and any(folder.iterdir()):
        raise Refused(f"{folder} is not empty, and its files would be overwritten. Give another --output_dir.")
    return folder
