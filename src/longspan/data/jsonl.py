"""Read JSON Lines."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from longspan.data.row import BadRow
from longspan.errors import Refused

_OTHER_FORMATS = {".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".md", ".gz", ".zip", ".zst", ".bz2", ".xz"}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def check_file(path: Path) -> None:
    if not path.exists():
        raise Refused(f"The data file {path} does not exist. Give the path of a JSONL file.")
    if not path.is_file() or path.suffix.lower() in _OTHER_FORMATS:
        raise Refused(f"{path} is not a JSONL file, the one format of this version. Write one JSON object to a line.")


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. Bytes that are not UTF-8 are left for `parse_line` to name."""
    try:
        with path.open("rb") as raw:
            start = raw.read(4)
        encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8")
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if line := line.lstrip("\ufeff").strip():  # joined files have a byte-order mark each
                    yield number, line
    except OSError as error:
        raise Refused(f"Cannot read {path}: {error.strerror}. Check the file's permissions.") from error
    except UnicodeError as error:
        raise Refused(f"{path} is not whole {encoding} text. Save it again as UTF-8.") from error


def parse_line(line: str) -> dict[str, Any]:
    if "\0" in line or not _is_text(line):
        raise BadRow("is not UTF-8 text. Save the file as UTF-8")
    try:
        record = json.loads(line, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise BadRow(
            f"is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}). "
            "Write one whole JSON object to a line"
        ) from None
    except BadRow:
        raise
    except (RecursionError, ValueError):
        raise BadRow("is nested too deeply or holds too long a number. Mend the row") from None
    if not isinstance(record, dict):
        raise BadRow(f"is a JSON {type(record).__name__}, not an object. Write one JSON object to a line")
    if ("\\ud" in line or "\\uD" in line) and not _is_text(json.dumps(record, ensure_ascii=False)):
        raise BadRow("holds half of a surrogate pair, as when text is cut inside an emoji. Remove it")
    return record


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if record.setdefault(key, value) is not value:
            raise BadRow(f"has the key {key!r} twice, and one value would be lost. Keep one")
    return record


def _is_text(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
