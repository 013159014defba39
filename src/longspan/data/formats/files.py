"""One data file as bytes or text, however it was compressed or encoded."""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from longspan.data.row import BadRow
from longspan.errors import Refused, first_line

LONGEST_ROW = 2**28  # characters
COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Each with the characters that most of its text falls in, once ASCII is taken out.
_LEGACY = {
    "shift_jis": ("\u3040", "\u30ff", 0.2),
    "gb18030": ("\u3000", "\u9fff", 0.6),
    "big5": ("\u3000", "\u9fff", 0.6),
    "euc_kr": ("\uac00", "\ud7af", 0.6),
    "cp1252": ("\u00a0", "\u20ac", 0.9),
    "cp1251": ("\u0400", "\u04ff", 0.9),
}


class Record(NamedTuple):
    number: int  # of its line or row; 0 for a whole file
    size: int  # in characters, roughly
    read: Callable[[], dict[str, Any]]  # may raise BadRow


@dataclass(eq=False)
class File:
    path: Path
    name: str  # as messages show it; its ending tells the format
    member: str | None = None  # of a zip archive
    _raw: IO[bytes] | None = None

    @property
    def suffix(self) -> str:
        suffixes = PurePosixPath(self.name.lower()).suffixes
        return next((suffix for suffix in reversed(suffixes) if suffix not in COMPRESSED), "")

    @property
    def share_read(self) -> float:
        with suppress(OSError, ValueError, ZeroDivisionError):
            return self._raw.tell() / self.path.stat().st_size if self._raw else 0
        return 1

    @contextmanager
    def unchanged(self) -> Iterator[Any]:
        try:
            self._raw = raw = self.path.open("rb")
        except OSError as error:
            raise Refused(f"Cannot read {self.name}: {error.strerror}. Check the file's permissions.") from error
        with raw:
            yield raw

    @contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        """Compression is told by the content, since downloads often lose or keep their ending wrongly."""
        try:
            with self.unchanged() as stream, ExitStack() as stack:
                if self.member:
                    stream = stack.enter_context(stack.enter_context(zipfile.ZipFile(stream)).open(self.member))
                yield stack.enter_context(_decompressed(stream))
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, NotImplementedError) as error:
            raise Refused(f"{self.name} is damaged or cut short ({first_line(error)}). Copy it again.") from error

    @contextmanager
    def text(self, legacy: str | None) -> Iterator[IO[str]]:
        """With every line ending as \\n. Bytes that are not UTF-8 are left for `check_text` to name."""
        encoding = self._encoding(legacy)
        errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
        try:
            with self.binary() as stream:
                yield io.TextIOWrapper(stream, encoding, errors)
        except UnicodeError as error:
            raise Refused(f"{self.name} is not whole {encoding} text. Save it again as UTF-8.") from error

    def _encoding(self, legacy: str | None) -> str:
        with self.binary() as stream:
            start = stream.read(4096)
            if marked := next((name for mark, name in _MARKS.items() if start.startswith(mark)), None):
                return marked
            for name, zeros, others in (("utf-16-le", start[1::2], start[::2]), ("utf-16-be", start[::2], start[1::2])):
                if start and zeros[:8].count(0) > 3 and not others[:8].count(0):  # it begins in ASCII, with no mark
                    return name
            if legacy and not start.startswith(codecs.BOM_UTF8):
                # UTF-8 with a few damaged bytes is still UTF-8: as a legacy encoding all of it would be garbled.
                decoder, good, bad = codecs.getincrementaldecoder("utf-8")("replace"), 0, 0
                for text in map(
                    decoder.decode, itertools.chain([start], iter(lambda: stream.read(2**20), b""), [b"\n"])
                ):
                    bad += text.count("\ufffd")
                    good += len(text) - len(text.encode("ascii", "ignore")) - text.count("\ufffd")
                if bad > good / 2:
                    return legacy
        return "utf-8-sig"


def lines(file: File, text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(LONGEST_ROW + 1), ""), 1):
        if len(line) > LONGEST_ROW:
            raise too_long(f"{file.name} line {number}")
        yield line


def too_long(place: str) -> Refused:
    return Refused(f"{place} is over the limit of {LONGEST_ROW:,} characters for one row. Divide it.")


def check_text(text: str) -> str:
    """Never a guess at the encoding: a wrong one garbles the text without an error."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        names = " or ".join(_likely_encodings(text, error.start)) or "a legacy encoding"
        raise BadRow(
            f"is not UTF-8 text; it may be {names}. Name it with --dataset_encoding, or save it as UTF-8"
        ) from None
    if "\0" in text:
        raise BadRow("is not UTF-8 text: it has NUL bytes. Save the file as UTF-8")
    return text


def _likely_encodings(text: str, start: int) -> Iterator[str]:
    sample = text[max(0, start - 2000) : start + 2000].encode(errors="surrogateescape")
    sample = sample[next((at for at, byte in enumerate(sample) if byte < 64), 0) :] if start > 2000 else sample
    for name, (low, high, share) in _LEGACY.items():
        with suppress(UnicodeError):
            foreign = [x for x in codecs.getincrementaldecoder(name)().decode(sample) if not x.isascii()]
            if sum(low <= x <= high for x in foreign) >= share * len(foreign) > 0:
                yield {"gb18030": "gb18030 (GBK)"}.get(name, name)


def _decompressed(stream: Any) -> Any:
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
