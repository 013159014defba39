"""Chooses the parser for a file."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from longspan.batch.row import BadRow
from longspan.dataset.formats import files
from longspan.dataset.formats.arrow import read_arrow
from longspan.dataset.formats.files import File, Record, check_text
from longspan.dataset.formats.json_rows import parse_object, read_json
from longspan.dataset.formats.tables import read_table
from longspan.utils.errors import Refused
from longspan.utils.files import user_path
from longspan.utils.notices import notify

JSON, TABLES, ARROW = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv", ".tab"), (".parquet", ".arrow", ".feather")
DOCUMENTS = (".txt", ".md", ".markdown")
SUFFIXES = JSON + TABLES + ARROW + DOCUMENTS

_FOREIGN = {
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "Save it as CSV in UTF-8"),
    **dict.fromkeys((".pdf", ".doc", ".docx", ".odt", ".rtf", ".epub"), "Save its text as .txt"),
    **dict.fromkeys((".tar", ".tgz", ".7z", ".rar", ".zip"), "Unpack it"),
    **dict.fromkeys((".pkl", ".pickle", ".pt", ".npy", ".npz", ".yaml", ".yml", ".xml"), "Write its rows as JSONL"),
}


def unit_of(file: File) -> str:
    return "row" if file.suffix in ARROW else "line"


def check_format(file: File) -> None:
    if remedy := _FOREIGN.get(file.suffix):
        raise Refused(f"{file.name} is in a format that is not read. {remedy}.")


def read_records(file: File, legacy: str | None, is_known: Callable[[str], bool]) -> Iterator[Record]:
    """Return the file's records.

    `legacy` is the encoding of text that is not Unicode. `is_known` says whether a layout reads a column name.
    """
    check_format(file)
    if file.suffix in ARROW:
        return read_arrow(file)
    kind = file.suffix if file.suffix in JSON + TABLES else _sniff(file, legacy, is_known)
    if kind in TABLES:
        return read_table(file, legacy, is_known)
    if kind in JSON:
        return read_json(file, legacy)
    if file.suffix not in DOCUMENTS:
        notify(f"Each file that ends in {file.suffix or 'no suffix'} is read as one document of plain text.")
    return _read_document(file, legacy)


def _sniff(file: File, legacy: str | None, is_known: Callable[[str], bool]) -> str | None:
    """Detect JSON or TSV rows in a file with another extension, such as Excel's "Unicode Text" (.txt).

    A .txt or .md file counts as rows only if it has known column names, since a document may begin with { too.
    """
    with file.text(legacy) as text:
        first = next(filter(None, map(str.strip, files.lines(file, text))), "")
        start = first[:1000] + text.read(1000)
    if (key := re.match(r'\[\s*\{\s*"(\w+)"\s*:', start)) and (file.suffix not in DOCUMENTS or is_known(key[1])):
        return ".json"
    if sum(is_known(cell.strip('"')) for cell in first[:1000].split("\t")) > 1:
        return ".tsv"
    with suppress(BadRow):
        if first.startswith("{") and (file.suffix not in DOCUMENTS or any(map(is_known, parse_object(first)))):
            return ".jsonl"
    return None


def check_text_file(name: str) -> File:
    file = File(user_path(name), name)
    if file.suffix in _FOREIGN.keys() - {".xml", ".yaml", ".yml"} or file.suffix in ARROW:
        raise Refused(f"{name} is not a text file. Save its text as .txt.")
    if not file.path.is_file():
        raise Refused(f"There is no file {name}. Check the path.")
    return file


def read_text(name: str, legacy: str | None) -> str:
    """Return a file's whole text, without parsing it into rows."""
    try:
        return next(_read_document(check_text_file(name), legacy)).read()["text"]
    except StopIteration:
        raise Refused(f"{name} is empty. Check that it is the right file.") from None
    except BadRow as error:
        raise Refused(f"{name} {error}.") from None


def _read_document(file: File, legacy: str | None) -> Iterator[Record]:
    with file.text(legacy) as text:
        content = text.read(files.LONGEST_ROW + 1)
    if len(content) > files.LONGEST_ROW:
        raise files.too_long(file.name)
    if content.strip():
        yield Record(0, len(content), lambda: {"text": check_text(content)})
