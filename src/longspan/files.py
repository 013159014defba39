"""A command's result file."""

import os
from collections.abc import Iterable
from pathlib import Path

from longspan.errors import Failed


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
