"""What the page keeps under --ui_dir. Nothing there is overwritten or deleted."""

import shutil
from datetime import UTC, datetime
from pathlib import Path

from longspan.errors import paths_checked


def new_folder(parent: Path) -> Path:
    """Names sort by age."""
    folder = parent / datetime.now(UTC).strftime("%Y%m%d-%H%M%S-%f")
    with paths_checked():
        folder.mkdir(parents=True)
    return folder


def keep_upload(home: Path, upload: str) -> str:
    """Gradio's copy goes with the server, and a run that resumes reads its data again."""
    with paths_checked():
        return str(shutil.copy(upload, new_folder(home / "uploads")))
