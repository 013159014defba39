"""Chooses the parser for a file."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple, NoReturn

from longspan.batch.row import BadRow
from longspan.dataset.formats import files
from longspan.dataset.formats.arrow import read_arrow
from longspan.dataset.formats.documents import DOCUMENTS, PRINTED, WEB, document_text, is_shown, under_names
from longspan.dataset.formats.files import File, Record, is_hidden
from longspan.dataset.formats.json_rows import parse_object, read_json
from longspan.dataset.formats.tables import read_table
from longspan.dataset.formats.workbooks import WORKBOOKS, read_sheet
from longspan.dataset.visuals.images import media_of
from longspan.dataset.visuals.media import IMAGES, VIDEOS, Media
from longspan.options.schema import DatasetOptions
from longspan.utils.errors import Refused
from longspan.utils.files import user_path
from longspan.utils.notices import notify
from longspan.utils.text import counted, some

JSON, TABLES, ARROW = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv", ".tab"), (".parquet", ".arrow", ".feather")
SUFFIXES = JSON + TABLES + ARROW + WORKBOOKS + DOCUMENTS

_FOREIGN = {
    **dict.fromkeys((".numbers", ".xlsb"), "Save it as .xlsx"),
    **dict.fromkeys((".pages", ".ppt", ".pptx", ".odp"), "Save it as PDF"),
    **dict.fromkeys((".tar", ".tgz", ".7z", ".rar", ".zip"), "Unpack it"),
    **dict.fromkeys((".pkl", ".pickle", ".pt", ".npy", ".npz", ".yaml", ".yml", ".xml"), "Write its rows as JSONL"),
}


class Document(NamedTuple):
    """What a question is about."""

    text: str = ""
    media: Mapping[str, Media] = MappingProxyType({})  # the image or video that each tag in the text stands for


def unit_of(file: File) -> str:
    """Return the words that come between a file's name and a record's number in a message."""
    if file.sheet:
        return f"sheet {file.sheet} row"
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
    if file.suffix in WORKBOOKS:
        return read_sheet(file, is_known)
    if file.suffix in WEB + PRINTED + IMAGES + VIDEOS:
        return _read_document(file, legacy)
    kind = file.suffix if file.suffix in JSON + TABLES else _sniff(file, legacy, is_known)
    if kind in TABLES:
        return read_table(file, legacy, is_known)
    if kind in JSON:
        return read_json(file, legacy, is_known)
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


def check_is_document(file: File) -> None:
    if file.suffix in (_FOREIGN.keys() - {".xml", ".yaml", ".yml"}) | {*ARROW, *WORKBOOKS}:
        raise BadRow("is not a document. Save it as PDF, Word, HTML, Markdown or text")


def check_inside(found: list[File], folder: Path) -> list[File]:
    """Refuse a document that is a link to a file elsewhere: a stranger's folder must not bring in the user's files.

    The Hugging Face cache is exempt, where every file is a link into its `blobs` folder.
    """
    root = folder.resolve()
    for file in (file for file in found if file.suffix in DOCUMENTS + IMAGES + VIDEOS):
        if not ((real := file.path.resolve()).is_relative_to(root) or real.parent.name == "blobs"):
            raise Refused(
                f"{file.name} is a link to {real}, outside {folder}. Copy the file there, or name it or its folder."
            )
    return found


def find_documents(names: Sequence[str], with_pictures: bool = False) -> list[File]:
    """Return the documents that the user named on the command line. A folder stands for all documents below it.

    Its images and videos count if it has no other documents, or `with_pictures`.
    """
    found = []
    for name in names:
        if (path := user_path(name)).is_dir():
            inside = [
                File(x, str(x)) for x in sorted(path.rglob("*")) if x.is_file() and not is_hidden(x.relative_to(path))
            ]
            documents = [file for file in inside if file.suffix in DOCUMENTS]
            if with_pictures or not documents:
                documents = sorted((x for x in inside if x.suffix in DOCUMENTS + IMAGES + VIDEOS), key=_page_order)
            if not documents:
                raise Refused(f"{name} holds no documents ({', '.join(DOCUMENTS)}). Name the files themselves.")
            taken = set(documents)
            if others := [file.path.name for file in inside if file not in taken]:
                notify(f"Left out {counted(len(others), 'file')} of {name} (not a document): {some(others)}.")
            found += check_inside(documents, path)
        elif path.is_file():
            with _refusing(name):
                check_is_document(file := File(path, name))
            found.append(file)
        else:
            raise Refused(f"There is no file {name}. Check the path.")
    return found


def _page_order(file: File) -> list[str | int]:
    """Sort page2.png before page10.png."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split("([0-9]+)", file.name))]


def read_documents(names: Sequence[str], options: DatasetOptions) -> Document:
    """Return the named files and folders as one document, without parsing it into rows."""
    documents, media = [], dict[str, Media]()
    for file in find_documents(names, options.read_pdf == "pages"):
        with _refusing(file.name):
            found = media_of(file.path.absolute()) if is_shown(file.path, options) else []
            text = "".join(each.tag for each in found) or _text(file, options.dataset_encoding)
        documents.append((file.path.absolute(), text))
        media |= {each.tag: each for each in found}
    return Document(under_names(documents), media)


def read_text(name: str, legacy: str | None) -> str:
    documents = []
    for file in find_documents([name]):
        with _refusing(file.name):
            documents.append((file.path.absolute(), _text(file, legacy)))
    return under_names(documents)


def _text(file: File, legacy: str | None) -> str:
    if not (text := document_text(file, legacy)).strip():
        raise BadRow("is empty. Check that it is the right file")
    return text


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except BadRow as error:
        raise Refused(f"{name} {error}.") from None


def _read_document(file: File, legacy: str | None) -> Iterator[Record]:
    try:
        text = document_text(file, legacy)
    except BadRow as error:
        yield Record(0, 0, partial(_raise, BadRow(*error.args)))
    else:
        yield from [Record(0, len(text), lambda: {"text": text})] if text.strip() else []


def _raise(error: BadRow) -> NoReturn:
    raise error
