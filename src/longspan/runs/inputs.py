"""A run's copies of what it needs from the cache, which expires: rows given in Python, and a reference's scores."""

import shutil
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import Any

from longspan.runs.names import INPUTS, is_saved_rows
from longspan.train.checkpoints.space import cannot_write

_DATA = ("dataset", "val_dataset")


def keep_inputs(run: Path, sources: Iterable[str], scores: Path | None) -> None:
    """`sources` are the run's data sets. The rows may be private, so only their owner can read the copies."""
    paths = [Path(name) for name in sources if is_saved_rows(name)] + ([scores] if scores else [])
    try:
        for path in (path for path in paths if path.is_file() and path.parent != run / INPUTS):
            (run / INPUTS).mkdir(mode=0o700, exist_ok=True)
            shutil.copyfile(path, partial := run / INPUTS / ".partial")
            partial.replace(run / INPUTS / path.name)
    except OSError as error:
        raise cannot_write(str(run / INPUTS), run, error) from error


def with_kept_rows(arguments: dict[str, Any], checkpoint: Path) -> dict[str, Any]:
    """A checkpoint's arguments, with its run's copies in place of the cache's files."""

    def kept(name: str) -> str:
        copy = checkpoint.parent / INPUTS / PureWindowsPath(name).name
        return str(copy) if is_saved_rows(name) and copy.is_file() else name

    return arguments | {flag: list(map(kept, arguments[flag])) for flag in _DATA if arguments.get(flag)}
