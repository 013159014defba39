"""The token cache: one folder (an entry) on disk for each tokenised source.

An entry's name is a hash of everything that affects its tokens, so it is never out of date. It holds three files:

tokens      each row's ids, labels and any weights, with shared documents stored once (see `token_file.py`)
index       an INDEX record for each row, compressed column by column
about.json  the counts, file names, images and notices from reading the source, and checksums of the other two files
"""

import hashlib
import json
import os
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from filelock import BaseFileLock, FileLock, Timeout

from longspan.batch.row import IGNORE, Row
from longspan.batch.visual import Visual
from longspan.dataset.reading.records import Origin, place_in
from longspan.dataset.token_file import TokenWriter, read_row
from longspan.utils.errors import Failed, Refused, first_line
from longspan.utils.notices import notify

# `whole` is the row's length before truncation. If a row was split, its first piece has that length and the other
# pieces have 0.
# The last four fields are the row's `Origin`.
_COUNTS = ("length", "trained", "whole", "file", "number", "record", "question")
_EXTRAS = [("chosen", "<i4"), ("shared", "<i4"), ("verdict", "i1"), ("preamble", "<i4"), ("prompt", "<i8")]
_PAYLOAD = [("payload_offset", "<i8"), ("payload_position", "<i4")]
_BESIDE = [*_PAYLOAD, ("visuals_offset", "<i8"), ("visuals_position", "<i4")]
INDEX = np.dtype([("offset", "<i8"), ("position", "<i4"), *_BESIDE, *((name, "<i4") for name in _COUNTS), *_EXTRAS])
UNTOKENISED = -1  # the offset of a row that is far over max_length: it has an estimated length and no tokens


class Extras(NamedTuple):
    """The facts that the cache stores about a row besides its tokens and its origin."""

    weights: np.ndarray | None = None
    payload: np.ndarray | None = None  # see `Row.payload`
    payload_document: np.ndarray | None = None  # a part of the payload that other rows' payloads may have too
    chosen: int = 0  # in a preference pair: the length of the chosen sequence, which comes first
    shared: int = 0  # in a preference pair: the tokens of the prefix that is computed once for both replies
    verdict: int = 0  # 1 for a reply that is marked good, -1 for a bad one
    preamble: int = 0  # tokens before the first user message
    prompt: int = 0  # a hash of the row's prompt, which does not depend on the chat template


class Writer:
    def __init__(self, tokens: IO[bytes]) -> None:
        self._tokens, self._index = TokenWriter(tokens), bytearray()
        self.visuals: list[Visual] = []  # each image and video once. A row has their numbers and its tokens' ranges
        self._numbers: dict[int, int] = {}  # by digest

    def add(
        self,
        ids: np.ndarray,
        labels: np.ndarray,
        whole: int,
        origin: Origin,
        extras: Extras,
        document: np.ndarray | None = None,
        visuals: Sequence[Visual] = (),
    ) -> None:
        """`document` has the ids of a document that other rows may have too."""
        weights, payload, payload_document, *marks = extras
        columns = np.stack([ids, labels] if weights is None else [ids, labels, weights.astype("<f4").view("<i4")])
        where = self._tokens.add(columns.astype("<i4", copy=False), document)
        beside = (
            (UNTOKENISED, 0) if payload is None else self._tokens.add(payload.astype("<i4")[None], payload_document)
        )
        for visual in visuals:
            if self._numbers.setdefault(visual.digest, len(self.visuals)) == len(self.visuals):
                self.visuals.append(visual)
        table = np.array([(self._numbers[x.digest], x.tokens.start, x.tokens.stop) for x in visuals], "<i4").T
        shown = self._tokens.add(table, None) if visuals else (UNTOKENISED, 0)
        self._note(*where, *beside, *shown, len(ids), np.count_nonzero(labels[1:] != IGNORE), whole, *origin, *marks)

    def add_untokenised(self, length: int, origin: Origin) -> None:
        self._note(*[UNTOKENISED, 0] * 3, length, 0, length, *origin, *[0] * len(_EXTRAS))

    def finish(self) -> bytes:
        """Write the last rows, and return the content of the index file."""
        self._tokens.finish_block()
        index = np.frombuffer(self._index, INDEX)
        for name in ("offset", "payload_offset", "visuals_offset"):  # these held the blocks' numbers
            index[name] = np.array([*self._tokens.blocks, UNTOKENISED])[index[name]]
        return zlib.compress(index.view(np.uint8).reshape(-1, INDEX.itemsize).T.tobytes())

    def _note(self, *fields: Any) -> None:
        self._index += np.array([fields], INDEX).tobytes()


def _unpacked(content: bytes) -> np.ndarray:
    columns = np.frombuffer(zlib.decompress(content), np.uint8).reshape(INDEX.itemsize, -1)
    return np.ascontiguousarray(columns.T).reshape(-1).view(INDEX)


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
        self.index = _unpacked((folder / "index").read_bytes())
        self.visuals: Sequence[Visual] = ()  # made from `about` by the code that has the model's processor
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
        try:
            with nullcontext(self._tokens) if self._tokens else self._path.open("rb") as tokens:
                columns = read_row(tokens, int(record["offset"]), int(record["position"]))
                beside = int(record["payload_offset"]), int(record["payload_position"])
                payload = None if beside[0] == UNTOKENISED else read_row(tokens, *beside)[0]
                shown = int(record["visuals_offset"]), int(record["visuals_position"])
                table = [] if shown[0] == UNTOKENISED else read_row(tokens, *shown).T.tolist()
        except (OSError, zlib.error):
            raise Failed(
                f"The cached tokens of {self.place(row)} were damaged or deleted while in use ({self._path}). "
                "Run again, with --resume_from_checkpoint auto if it was training. The data is then tokenised again."
            ) from None
        positions = (
            np.concatenate([np.arange(x, dtype=np.int32) for x in (chosen, length - chosen)]) if chosen else None
        )
        weights = columns[2].view("<f4") if len(columns) > 2 else None
        return Row(
            columns[0],
            columns[1],
            self.place(row),
            positions,
            weights,
            verdict > 0 if verdict else None,
            visuals=tuple(replace(self.visuals[number], tokens=range(start, stop)) for number, start, stop in table),
            payload=payload,
        )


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
            about = build(writer := Writer(tokens))
            index.write(writer.finish())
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
