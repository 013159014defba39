"""Opens a data file as bytes or text, whatever its compression or encoding.

A legacy encoding, such as cp1252, is never guessed, because a wrong guess garbles the text without any error.
"""

import bz2
import codecs
import gzip
import io
import itertools
import json
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Any, NamedTuple

from longspan.batch.row import BadRow
from longspan.utils.errors import Refused, first_line

LONGEST_ROW = 2**28  # characters
COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
ENCRYPTED = "is encrypted. Save a copy without a password"


class Record(NamedTuple):
    number: int  # the record's line or row number; 0 if the record is a whole file
    size: int  # in characters, roughly
    read: Callable[[], dict[str, Any]]  # may raise BadRow


@dataclass(eq=False)
class File:
    path: Path
    name: str  # the name that messages show; its extension gives the format
    member: str | None = None  # the file's name inside a zip archive, if `path` is one
    sheet: str | None = None  # the title of the sheet to read, if the file is a workbook
    _opened: IO[bytes] | None = None

    @property
    def suffix(self) -> str:
        suffixes = PurePosixPath(self.name.lower()).suffixes
        return next((suffix for suffix in reversed(suffixes) if suffix not in COMPRESSED), "")

    @property
    def share_read(self) -> float:
        with suppress(OSError, ValueError, ZeroDivisionError):
            return self._opened.tell() / self.path.stat().st_size if self._opened else 0
        return 0  # the file was read whole and closed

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
        """Open the file decompressed. The first bytes tell the compression, since downloads are often misnamed."""
        try:
            with self.raw() as stream, ExitStack() as stack:
                if self.member:
                    stream = stack.enter_context(stack.enter_context(zipfile.ZipFile(stream)).open(self.member))
                yield stack.enter_context(_decompressed(stream))
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, NotImplementedError) as error:
            raise Refused(f"{self.name} is damaged or cut short ({first_line(error)}). Copy it again.") from error

    @contextmanager
    def text(self, legacy: str | None) -> Iterator[IO[str]]:
        """Open the file as text, with \\n for every line ending.

        `check_text` later reports bytes that are not UTF-8.
        """
        with self.binary() as stream:
            encoding = encoding_of(stream, legacy)
        errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
        try:
            with self.binary() as stream:
                yield io.TextIOWrapper(stream, encoding, errors)
        except UnicodeError as error:
            raise Refused(f"{self.name} is not valid {encoding} text. Save it again as UTF-8.") from error


def is_hidden(relative: PurePath) -> bool:
    """Whether a file is hidden or in a hidden folder. Word and Excel keep a hidden ~$ file beside each open file."""
    return any(part.startswith((".", "~$", "__MACOSX")) for part in relative.parts)


def lines(file: File, text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(LONGEST_ROW + 1), ""), 1):
        if len(line) > LONGEST_ROW:
            raise too_long(f"{file.name} line {number}")
        yield line


def too_long(place: str) -> Refused:
    return Refused(f"{place} is over the limit of {LONGEST_ROW:,} characters for one row. Divide it.")


def _decompressed(stream: Any) -> Any:
    """Choose a decompressor by the stream's first bytes. pyarrow, fsspec and the standard library go by name only."""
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


def encoding_of(stream: IO[bytes], legacy: str | None) -> str:
    """Return the stream's encoding. `legacy` is `--dataset_encoding`, used only if the text is not Unicode."""
    start = stream.read(16)
    if (marked := json.detect_encoding(start)) in ("utf-8-sig", "utf-16", "utf-32"):
        return marked
    # Without a byte-order mark, `json` detects UTF-16 only if the first character is ASCII. A table may start with any
    # character, so look at several.
    for name in ("utf-16-le", "utf-16-be"):
        if sum("\0" < character < "\u0100" for character in start.decode(name, "ignore")) > 3:
            return name
    return legacy if legacy and not _is_mostly_utf_8(start, stream) else "utf-8-sig"


def check_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRow(
            "is not UTF-8 text. Name its encoding with --dataset_encoding, such as gb18030 or cp1252, "
            "or save it as UTF-8"
        ) from None
    if "\0" in text:
        raise BadRow("is not UTF-8 text: it has NUL bytes. Save the file as UTF-8")
    return text


def _is_mostly_utf_8(start: bytes, rest: IO[bytes]) -> bool:
    """Whether the text is UTF-8 but for a few damaged bytes. A legacy encoding would garble all of such a file."""
    chunks = itertools.chain([start], iter(lambda: rest.read(2**20), b""))
    foreign = damaged = 0
    for text in codecs.iterdecode(chunks, "utf-8", "replace"):
        foreign += len(text) - len(text.encode("ascii", "ignore"))
        damaged += text.count("\ufffd")
    return 3 * damaged <= foreign
