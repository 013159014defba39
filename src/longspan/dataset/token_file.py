"""The file in which the token cache keeps rows. A document that many rows have is stored once.

The file is a sequence of checksummed zlib blocks. A block holds either one passage (a run of a document's tokens), or
several rows. A row is a list of parts, and each part is a passage's offset or the row's own tokens. Tokens are stored
as int32 columns: ids, labels, and for a weighted row the bits of float32 weights.
"""

import zlib
from collections.abc import Iterator
from typing import IO

import numpy as np
import xxhash
from numpy.typing import NDArray

from longspan.batch.prefix_tree import common_length

Columns = NDArray[np.int32]  # [2 or 3, tokens]

_BLOCK = 2**16  # a block of rows ends once it has this many bytes
_OWN = -1  # in place of a passage's offset
_STEP = 256  # what truncation leaves of a document is shared in multiples of this many tokens
_ANCHOR = 32  # a document is found in a row by this many tokens
_MOST_PASSAGES = 2**18  # the writer remembers this many, in about 40 MB


class TokenWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._rows, self._has_passages = file, bytearray(), False
        self._passages: dict[bytes, int] = {}
        self.blocks: list[int] = []  # the offset of each finished block of rows

    def add(self, columns: Columns, document: NDArray[np.int32] | None) -> tuple[int, int]:
        """Store a row, and return its block's number and its position there. `document` may be among its ids."""
        where, parts, own, done = (len(self.blocks), len(self._rows)), [], [], 0
        for start, stop in [] if document is None else _passages_of(columns[0], document):
            parts += [(_OWN, start - done), (self._passage(columns[:, start:stop]), stop - start)]
            own.append(columns[:, done:start])
            done, self._has_passages = stop, True
        parts.append((_OWN, columns.shape[1] - done))
        self._rows += np.array([(len(parts), len(columns)), *parts], "<i8").tobytes()
        self._rows += b"".join(each.tobytes() for each in (*own, columns[:, done:]))
        if len(self._rows) >= _BLOCK:
            self.finish_block()
        return where

    def finish_block(self) -> None:
        # What remains of rows without their document is mostly the chat template, which compresses about twentyfold.
        # Other rows and passages are not compressed, because reading them must be fast.
        self.blocks.append(self._write(self._rows, level=9 if self._has_passages else 0))
        self._rows, self._has_passages = bytearray(), False

    def _passage(self, columns: Columns) -> int:
        if (key := xxhash.xxh3_128_digest(content := columns.tobytes())) not in self._passages:
            if len(self._passages) == _MOST_PASSAGES:
                self._passages.clear()
            self._passages[key] = self._write(content, level=0)
        return self._passages[key]

    def _write(self, content: bytes | bytearray, level: int) -> int:
        offset, packed = self._file.tell(), zlib.compress(content, level)
        self._file.write(len(packed).to_bytes(8, "little") + packed)
        return offset


def read_row(file: IO[bytes], offset: int, position: int) -> Columns:
    """Return the row at `position` of the block at `offset`. Raises `zlib.error` if the file is damaged."""
    block = _read_block(file, offset)
    count, height = np.frombuffer(block, "<i8", 2, position).tolist()
    at, pieces = position + 16 * (count + 1), []
    for source, length in np.frombuffer(block, "<i8", 2 * count, position + 16).reshape(-1, 2).tolist():
        content, start = (block, at) if source == _OWN else (_read_block(file, source), 0)
        pieces.append(np.frombuffer(content, "<i4", height * length, start).reshape(height, length))
        at += 4 * height * length * (source == _OWN)
    return np.concatenate(pieces, axis=1)


def _read_block(file: IO[bytes], offset: int) -> bytes:
    size = file.seek(0, 2)
    file.seek(offset)
    return zlib.decompress(file.read(min(int.from_bytes(file.read(8), "little"), size)))


def _passages_of(ids: NDArray[np.int32], document: NDArray[np.int32]) -> Iterator[tuple[int, int]]:
    """Yield where `ids` has the document, or the beginning or the end that truncation has left of it.

    A preference pair has the document twice.
    """
    done = 0
    for start, stop in [*_beginnings(ids, document), (len(ids), len(ids))]:
        endings = _beginnings(ids[done:start][::-1], document[::-1])
        yield from sorted((start - last, start - first) for first, last in endings)
        yield from [(start, stop)] if start < stop else []
        done = stop


def _beginnings(ids: NDArray[np.int32], document: NDArray[np.int32]) -> Iterator[tuple[int, int]]:
    content, anchor, at = ids.tobytes(), document[:_ANCHOR].tobytes(), 0
    while len(document) >= _ANCHOR and (found := content.find(anchor, 4 * at)) >= 0:
        start = -(-found // 4)
        length = common_length(ids[start:], document)
        if shared := (length if length == len(document) else length - length % _STEP):
            yield start, start + shared
        at = start + max(length, 1)
