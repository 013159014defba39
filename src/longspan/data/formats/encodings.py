"""Which encoding a file's text has, and what to say when it is not UTF-8."""

import codecs
import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from longspan.data.row import BadRow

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


def encoding_of(stream: IO[bytes], legacy: str | None) -> str:
    """`legacy` is what the user has named for text that is not Unicode."""
    start = stream.read(4096)
    if marked := next((name for mark, name in _MARKS.items() if start.startswith(mark)), None):
        return marked
    for name, zeros, others in (("utf-16-le", start[1::2], start[::2]), ("utf-16-be", start[::2], start[1::2])):
        if start and zeros[:8].count(0) > 3 and not others[:8].count(0):  # it begins in ASCII, with no mark
            return name
    if legacy and not start.startswith(codecs.BOM_UTF8):
        # UTF-8 with a few damaged bytes is still UTF-8: as a legacy encoding all of it would be garbled.
        decoder, good, bad = codecs.getincrementaldecoder("utf-8")("replace"), 0, 0
        for text in map(decoder.decode, itertools.chain([start], iter(lambda: stream.read(2**20), b""), [b"\n"])):
            bad += text.count("\ufffd")
            good += len(text) - len(text.encode("ascii", "ignore")) - text.count("\ufffd")
        if bad > good / 2:
            return legacy
    return "utf-8-sig"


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
