"""Tokenised sources on disk. An entry's name is a hash of all that made it, so it is never out of date.

tokens      each row's ids and then its labels, as int32
index       an INDEX record for each row
about.json  what reading found, and a checksum of the other two
"""

import hashlib
import json
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import BaseFileLock, FileLock, Timeout

from longspan.data.row import Row
from longspan.errors import Refused, first_line
from longspan.files import user_path
from longspan.labels import IGNORE

# `whole` is the length before any cut. Of a row that was split, the first piece has it and the others 0.
INDEX = np.dtype([("offset", "<i8"), *((name, "<i4") for name in ("length", "trained", "whole", "file", "number"))])
_KEPT_DAYS = 30  # since an entry was last used


def cache_folder(named: str | None) -> Path:
    usual = os.environ.get("LONGSPAN_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "longspan")
    return user_path(named or usual).absolute()


class Writer:
    def __init__(self, tokens: IO[bytes], index: IO[bytes]) -> None:
        self._tokens, self._index = tokens, index

    def add(self, ids: np.ndarray, labels: np.ndarray, whole: int, file: int, number: int) -> None:
        record = self._tokens.tell(), len(ids), np.count_nonzero(labels[1:] != IGNORE), whole, file, number
        self._index.write(np.array([record], INDEX).tobytes())
        self._tokens.write(ids.astype("<i4").tobytes() + labels.astype("<i4").tobytes())


class Entry:
    """Its file stays open, so a run outlives the cache being cleared. Rows are read, not mapped: nothing piles up."""

    def __init__(self, folder: Path) -> None:
        self.about: dict[str, Any] = json.loads((folder / "about.json").read_text())
        if self.about.pop("checksum") != _checksum(folder):
            raise ValueError(f"{folder} is damaged")
        self.index = np.fromfile(folder / "index", INDEX)
        self._tokens = (folder / "tokens").open("rb")
        weakref.finalize(self, self._tokens.close)

    def place(self, row: int) -> str:
        (name, unit), number = self.about["files"][self.index["file"][row]], self.index["number"][row]
        return f"{name} {unit} {number}" if number else name

    def row(self, row: int) -> Row:
        self._tokens.seek(int(self.index["offset"][row]))
        both = np.frombuffer(bytearray(self._tokens.read(8 * int(self.index["length"][row]))), "<i4")
        ids, labels = np.split(both, 2)
        return Row(ids, labels, self.place(row))


def cached(
    root: Path, key: str, build: Callable[[Writer], dict[str, Any]], waiting: Callable[[], None], notices: list[str]
) -> Entry:
    """The entry, built by whichever process comes first. `build` returns what goes into about.json."""
    try:
        (folder := root / "tokens").mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / f"{key}.lock")
        while not (held := _try(lock)):
            waiting()
    except (OSError, NotImplementedError) as error:
        notices.append(f"Cannot keep tokens in {root} ({first_line(error)}). Name another --dataset_cache_dir.")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            return _built(Path(scratch, key), build)
    with held:
        with suppress(OSError, ValueError, KeyError):
            os.utime(folder / key)
            return Entry(folder / key)
        _prune(folder)
        return _built(folder / key, build)


def _try(lock: BaseFileLock) -> AbstractContextManager[object] | None:
    try:
        return lock.acquire(timeout=1)
    except Timeout:
        return None


def _built(folder: Path, build: Callable[[Writer], dict[str, Any]]) -> Entry:
    """about.json comes last, so an entry that a kill has cut short is never taken for whole."""
    try:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(mode=0o700)  # tokens are as private as their text
        with (folder / "tokens").open("wb") as tokens, (folder / "index").open("wb") as index:
            about = build(Writer(tokens, index))
        (folder / "about.json").write_text(json.dumps(about | {"checksum": _checksum(folder)}))
        return Entry(folder)
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)
        if isinstance(error, OSError):
            raise Refused(
                f"Cannot write tokens to {folder.parent}: {error.strerror}. Free space, or set --dataset_cache_dir."
            ) from error
        raise


def _checksum(folder: Path) -> list[str]:
    with (folder / "tokens").open("rb") as tokens, (folder / "index").open("rb") as index:
        return [hashlib.file_digest(file, "sha256").hexdigest() for file in (tokens, index)]


def _prune(folder: Path) -> None:
    for lock in folder.glob("*.lock"):
        with suppress(OSError):
            entry = lock.with_suffix("")
            if (entry if entry.exists() else lock).stat().st_mtime < time.time() - _KEPT_DAYS * 86400:
                shutil.rmtree(entry, ignore_errors=True)
                lock.unlink()
