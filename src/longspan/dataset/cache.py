"""The token cache: one folder (an entry) on disk for each tokenised source.

An entry's name is a hash of everything that affects its tokens, so it is never out of date. It holds three files:

tokens      each row's ids and then its labels, as int32, and any weights, as float32
index       an INDEX record for each row
about.json  the counts, file names and notices from reading the source, and checksums of the other two files
"""

import hashlib
import json
import os
import re
import shutil
import tempfile
import time
import weakref
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from filelock import BaseFileLock, FileLock, Timeout

from longspan.batch.row import IGNORE, Row
from longspan.dataset.reading.records import Origin, place_in
from longspan.utils.errors import Failed, Refused, first_line
from longspan.utils.files import user_path
from longspan.utils.notices import notify

# `whole` is the row's length before truncation. If a row was split, its first piece has that length and the other
# pieces have 0.
# The last four fields are the row's `Origin`.
_COUNTS = ("length", "trained", "whole", "file", "number", "record", "question")
_EXTRAS = [("chosen", "<i4"), ("shared", "<i4"), ("verdict", "i1"), ("preamble", "<i4"), ("prompt", "<i8")]
_EXTRAS += [("is_weighted", "i1")]  # see `Extras`
INDEX = np.dtype([("offset", "<i8"), *((name, "<i4") for name in _COUNTS), *_EXTRAS, ("crc", "<u4")])
UNTOKENISED = -1  # the offset of a row that is far over max_length: it has an estimated length and no tokens
_KEPT_DAYS = 30  # an entry is deleted after this many days without use
ROWS, REFERENCES = "rows", "references"  # folders for rows given in Python, and for the reference's scores
_OURS = re.compile(r"[0-9a-f]{32}(\.jsonl|\.lock)?")  # --dataset_cache_dir may name a folder with the user's own files


def cache_folder(named: str | None) -> Path:
    usual = os.environ.get("LONGSPAN_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "longspan")
    return user_path(named or usual).absolute()


class Extras(NamedTuple):
    """The facts that the cache stores about a row besides its tokens and its origin."""

    weights: np.ndarray | None = None
    chosen: int = 0  # in a preference pair: the length of the chosen sequence, which comes first
    shared: int = 0  # in a preference pair: the tokens of the prefix that is computed once for both replies
    verdict: int = 0  # 1 for a reply that is marked good, -1 for a bad one
    preamble: int = 0  # tokens before the first user message
    prompt: int = 0  # a hash of the row's prompt, which does not depend on the chat template


class Writer:
    def __init__(self, tokens: IO[bytes], index: IO[bytes]) -> None:
        self._tokens, self._index = tokens, index

    def add(
        self,
        ids: np.ndarray,
        labels: np.ndarray,
        whole: int,
        file: int,
        number: int,
        record: int = 0,
        question: int = 0,
        extras: Extras = Extras(),  # noqa: B008
    ) -> None:
        weights, *marks = extras
        content = ids.astype("<i4").tobytes() + labels.astype("<i4").tobytes()
        content += b"" if weights is None else weights.astype("<f4").tobytes()
        trained = np.count_nonzero(labels[1:] != IGNORE)
        counts = len(ids), trained, whole, file, number, record, question
        entry = self._tokens.tell(), *counts, *marks, weights is not None, zlib.crc32(content)
        self._index.write(np.array([entry], INDEX).tobytes())
        self._tokens.write(content)

    def add_untokenised(self, length: int, origin: Origin) -> None:
        self._index.write(
            np.array([(UNTOKENISED, length, 0, length, *origin, *[0] * len(_EXTRAS), 0)], INDEX).tobytes()
        )


class Entry:
    """One tokenised source in the cache.

    Rows are read from the file and not memory-mapped, so RAM use does not grow. Each read verifies the row's checksum,
    because the file may be damaged during a run that lasts weeks.
    """

    def __init__(self, folder: Path, stays_open: bool = True) -> None:
        """With `stays_open`, the tokens file stays open: it can still be read after the cache is cleared.

        That costs one of the process's file descriptors.
        """
        self.about: dict[str, Any] = json.loads((folder / "about.json").read_text())
        if self.about.pop("checksum") != _checksum(folder):
            raise ValueError(f"{folder} is damaged")
        self.index = np.fromfile(folder / "index", INDEX)
        self._path = folder / "tokens"
        self._tokens = self._path.open("rb", buffering=0) if stays_open else None
        if self._tokens:
            weakref.finalize(self, self._tokens.close)

    def place(self, row: int) -> str:
        record = self.index[row]
        name, unit = self.about["files"][record["file"]]
        return place_in(name, unit, record["number"], record["question"])

    def row(self, row: int) -> Row:
        record = self.index[row]
        length, chosen, verdict = (int(record[name]) for name in ("length", "chosen", "verdict"))
        columns = np.zeros((3 if record["is_weighted"] else 2, length), "<i4")
        try:
            with nullcontext(self._tokens) if self._tokens else self._path.open("rb") as tokens:
                tokens.seek(int(record["offset"]))
                is_whole = tokens.readinto(columns.data) == columns.nbytes and zlib.crc32(columns.data) == record["crc"]
        except OSError:
            is_whole = False
        if not is_whole:
            raise Failed(
                f"The cached tokens of {self.place(row)} were damaged or deleted while in use ({self._path}). "
                "Run again, with --resume_from_checkpoint auto if it was training. The data is then tokenised again."
            )
        positions = (
            np.concatenate([np.arange(x, dtype=np.int32) for x in (chosen, length - chosen)]) if chosen else None
        )
        weights = columns[2].view("<f4") if record["is_weighted"] else None
        return Row(columns[0], columns[1], self.place(row), positions, weights, verdict > 0 if verdict else None)


def cached(
    root: Path,
    key: str,
    build: Callable[[Writer], dict[str, Any]],
    waiting: Callable[[], None],
    is_usable: Callable[[Entry], bool] = lambda _: True,
    stays_open: bool = True,
) -> Entry:
    """Return the cache entry for `key`, and build it first if it is missing, damaged or not usable.

    `build` writes the rows and returns the content of about.json. Only one process builds an entry. The others call
    `waiting` once a second until it is done.
    """
    try:
        (folder := root / "tokens").mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / f"{key}.lock")
        while not (held := _try(lock)):
            waiting()
    except (OSError, NotImplementedError) as error:
        notify(f"Cannot keep tokens in {root} ({first_line(error)}). Name another --dataset_cache_dir.")
        return _built_in_scratch(build, stays_open)
    with held:
        with suppress(OSError, ValueError, KeyError):
            os.utime(folder / key)
            if is_usable(entry := Entry(folder / key, stays_open)):
                return entry
        return _built(folder / key, build, stays_open)


def _built_in_scratch(build: Callable[[Writer], dict[str, Any]], stays_open: bool) -> Entry:
    scratch = Path(tempfile.mkdtemp(prefix="longspan-tokens-"))
    entry = _built(scratch, build, stays_open)
    remove = weakref.finalize(entry, shutil.rmtree, scratch, ignore_errors=True)
    if stays_open:  # the open file stays readable, so delete the folder now: a killed process then leaves nothing
        remove()
    return entry


def _try(lock: BaseFileLock) -> AbstractContextManager[object] | None:
    try:
        return lock.acquire(timeout=1)
    except Timeout:
        return None


def _built(folder: Path, build: Callable[[Writer], dict[str, Any]], stays_open: bool) -> Entry:
    """Build an entry in `folder`. about.json is written last, so an interrupted build never looks complete."""
    try:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(mode=0o700)  # for the owner only, because tokens reveal the text
        with (folder / "tokens").open("wb") as tokens, (folder / "index").open("wb") as index:
            about = build(Writer(tokens, index))
        (folder / "about.json").write_text(json.dumps(about | {"checksum": _checksum(folder)}))
        return Entry(folder, stays_open)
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


def prune(root: Path) -> None:
    """Delete what has been unused for 30 days: tokens, rows given in Python, and scores of reference models."""
    oldest = time.time() - _KEPT_DAYS * 86400
    for lock in root.glob("tokens/*.lock"):
        with suppress(OSError):
            entry = lock.with_suffix("")
            if (entry if entry.exists() else lock).stat().st_mtime < oldest:
                shutil.rmtree(entry, ignore_errors=True)
                lock.unlink()
    for path in [*root.glob(f"{ROWS}/*"), *root.glob(f"{REFERENCES}/*")]:
        with suppress(OSError):
            if _OURS.fullmatch(path.name) and path.stat().st_mtime < oldest:
                path.unlink()
