"""One data file as bytes or text, however it was compressed or encoded."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from longspan.dataset.formats.encodings import encoding_of
from longspan.utils.errors import Refused, first_line

LONGEST_ROW = 2**28  # characters
COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")


class Record(NamedTuple):
    number: int  # of its line or row; 0 for a whole file
    size: int  # in characters, roughly
    read: Callable[[], dict[str, Any]]  # may raise BadRow


@dataclass(eq=False)
class File:
    path: Path
    name: str  # as messages show it; its ending tells the format
    member: str | None = None  # of a zip archive
    _opened: IO[bytes] | None = None

    @property
    def suffix(self) -> str:
        suffixes = PurePosixPath(self.name.lower()).suffixes
        return next((suffix for suffix in reversed(suffixes) if suffix not in COMPRESSED), "")

    @property
    def share_read(self) -> float:
        with suppress(OSError, ValueError, ZeroDivisionError):
            return self._opened.tell() / self.path.stat().st_size if self._opened else 0
        return 1

    @contextmanager
    def raw(self) -> Iterator[Any]:
        try:
            self._opened = raw = self.path.open("rb")
        except OSError as error:
            raise Refused(f"Cannot read {self.name}: {error.strerror}. Check the file's permissions.") from error
        with raw:
            yield raw

    @contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        """Compression is told by the content, since downloads often lose or keep their ending wrongly."""
        try:
            with self.raw() as stream, ExitStack() as stack:
                if self.member:
                    stream = stack.enter_context(stack.enter_context(zipfile.ZipFile(stream)).open(self.member))
                yield stack.enter_context(_decompressed(stream))
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, NotImplementedError) as error:
            raise Refused(f"{self.name} is damaged or cut short ({first_line(error)}). Copy it again.") from error

    @contextmanager
    def text(self, legacy: str | None) -> Iterator[IO[str]]:
        """With every line ending as \\n. Bytes that are not UTF-8 are left for `check_text` to name."""
        with self.binary() as stream:
            encoding = encoding_of(stream, legacy)
        errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
        try:
            with self.binary() as stream:
                yield io.TextIOWrapper(stream, encoding, errors)
        except UnicodeError as error:
            raise Refused(f"{self.name} is not whole {encoding} text. Save it again as UTF-8.") from error


def lines(file: File, text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(LONGEST_ROW + 1), ""), 1):
        if len(line) > LONGEST_ROW:
            raise too_long(f"{file.name} line {number}")
        yield line


def too_long(place: str) -> Refused:
    return Refused(f"{place} is over the limit of {LONGEST_ROW:,} characters for one row. Divide it.")


def _decompressed(stream: Any) -> Any:
    """pyarrow, fsspec and the standard library choose a codec by name or by ending, and none by the first bytes."""
    start = stream.peek(10)[:10]
    if start.startswith(b"\x1f\x8b"):
        return gzip.open(stream)
    if start.startswith(b"BZh") and start[4:] in (b"1AY&SY", b"\x17rE8P\x90"):
        return bz2.open(stream)
    if start.startswith(b"\xfd7zXZ\0"):
        return lzma.open(stream)
    if start.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow

        return io.BufferedReader(pyarrow.CompressedInputStream(stream, "zstd"))
    return stream
