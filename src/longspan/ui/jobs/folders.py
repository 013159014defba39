"""The folders for runs and results under --ui_dir. Nothing there is overwritten or deleted."""

from datetime import UTC, datetime
from pathlib import Path

from longspan.utils.errors import paths_checked


def new_folder(parent: Path) -> Path:
    """Create a folder in `parent` that is named after the current time, so that the names sort by age."""
    folder = parent / datetime.now(UTC).strftime("%Y%m%d-%H%M%S-%f")
    with paths_checked():
        folder.mkdir(parents=True)
    return folder
