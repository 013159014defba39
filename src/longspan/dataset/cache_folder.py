"""Where the cache is, and how it is kept small."""

import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

from longspan.utils.files import user_path

_KEPT_DAYS = 30  # an entry is deleted after this many days without use
# Beside the tokens, there are folders for rows given in Python, a reference model's scores, converted documents, and
# the images that are embedded in a data file.
ROWS, REFERENCES, CONVERTED, EMBEDDED = "rows", "references", "documents", "images"
_OURS = re.compile(r"[0-9a-f]{32}(\.jsonl|\.lock)?")  # --dataset_cache_dir may name a folder with the user's own files


def cache_folder(named: str | None) -> Path:
    usual = os.environ.get("LONGSPAN_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "longspan")
    return user_path(named or usual).absolute()


def prune(root: Path) -> None:
    """Delete what has been unused for 30 days."""
    oldest = time.time() - _KEPT_DAYS * 86400
    for lock in root.glob("tokens/*.lock"):
        with suppress(OSError):
            entry = lock.with_suffix("")
            if (entry if entry.exists() else lock).stat().st_mtime < oldest:
                shutil.rmtree(entry, ignore_errors=True)
                lock.unlink()
    for path in (path for folder in (ROWS, REFERENCES, CONVERTED, EMBEDDED) for path in root.glob(f"{folder}/*")):
        with suppress(OSError):
            if _OURS.fullmatch(path.name) and path.stat().st_mtime < oldest:
                path.unlink()
