"""Which encoding a file's text has. A legacy one is never guessed: a wrong guess garbles text without an error."""

import codecs
import itertools
import json
from typing import IO

from longspan.batch.row import BadRow


def encoding_of(stream: IO[bytes], legacy: str | None) -> str:
    """`legacy` is what the user has named for text that is not Unicode."""
    start = stream.read(16)
    if (marked := json.detect_encoding(start)) in ("utf-8-sig", "utf-16", "utf-32"):
        return marked
    # With no byte-order mark `json` goes by the first character, which it takes for ASCII. A table's need not be.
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
    """UTF-8 with a few damaged bytes is still UTF-8: as a legacy encoding all of it would be garbled."""
    chunks = itertools.chain([start], iter(lambda: rest.read(2**20), b""))
    foreign = damaged = 0
    for text in codecs.iterdecode(chunks, "utf-8", "replace"):
        foreign += len(text) - len(text.encode("ascii", "ignore"))
        damaged += text.count("\ufffd")
    return 3 * damaged <= foreign
