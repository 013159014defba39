"""What the page keeps under --ui_dir. Nothing there is overwritten or deleted."""

import hashlib
import re
import secrets
import shutil
from datetime import UTC, datetime
from pathlib import Path

from longspan.utils.errors import paths_checked


def new_folder(parent: Path) -> Path:
    """Create a folder in `parent` that is named after the current time, so that the names sort by age."""
    folder = parent / datetime.now(UTC).strftime("%Y%m%d-%H%M%S-%f")
    with paths_checked():
        folder.mkdir(parents=True)
    return folder


def keep_upload(home: Path, upload: str) -> str:
    """Copy an uploaded file into --ui_dir, and return the copy's path.

    Gradio's copy is deleted when the server ends, but a resumed run must read its data again. The folder is named after
    a hash of the content, so uploading the same file again gives the same path.
    """
    with paths_checked(), Path(upload).open("rb") as file:
        folder = home / "uploads" / hashlib.file_digest(file, "sha256").hexdigest()[:16]
        folder.mkdir(parents=True, exist_ok=True)
        if not (kept := folder / Path(upload).name).exists():
            partial = folder / f".partial-{secrets.token_hex(4)}"
            try:
                shutil.copy(upload, partial)
                partial.replace(kept)
            finally:
                partial.unlink(missing_ok=True)
    return str(kept)


def with_upload(listed: list[str], upload: str) -> list[str]:
    """Return the data sets `listed` with `upload` added.

    An earlier upload with the same name or content is replaced instead. Its #N suffix (the number of rows) is kept.
    """
    new = Path(upload)

    def renewed(line: str) -> str:
        name, count = re.sub("#[0-9]+$", "", line), "".join(re.findall("#[0-9]+$", line))
        old = Path(name)
        is_same = old.parent == new.parent or (old.parent.parent == new.parent.parent and old.name == new.name)
        return upload + count if is_same else line

    lines = list(map(renewed, listed))
    return lines if any(line.startswith(upload) for line in lines) else [*lines, upload]
