"""Reads the records of one source in file order, and the examples in them."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from longspan.batch.row import BadRow
from longspan.dataset.formats.documents import DOCUMENTS
from longspan.dataset.formats.files import File, Record
from longspan.dataset.formats.read import read_records, unit_of
from longspan.dataset.reading.attached import name_files, with_documents
from longspan.dataset.reading.clues import Clues
from longspan.dataset.reading.columns import Columns
from longspan.dataset.reading.layouts import LeftOut, Reading, read_example
from longspan.dataset.reading.messages import Conversation
from longspan.dataset.reading.nested import Named, each_question
from longspan.dataset.reading.pictures import Pictures
from longspan.dataset.reading.values import is_empty
from longspan.dataset.sources.code_base import CodeBase, is_joined, joined_record
from longspan.dataset.sources.find import Name
from longspan.dataset.sources.named import DocumentFolder, allowed_folder
from longspan.options.schema import DatasetOptions
from longspan.utils.errors import Refused
from longspan.utils.notices import collected, notify
from longspan.utils.text import counted

Numbered = tuple[int, Record]  # a record with the index of its file
Reader = Callable[[dict[str, Any], Mapping[str, str]], Reading]
Completer = Callable[[dict[str, Any]], dict[str, Any]]

# Progress is reported every 64 records, and at each record larger than 2**16 characters.
_REPORT_ROWS, _REPORT_SIZE = 64, 2**16
_IMAGE_SIZE = 2**12  # an image has about as many tokens as this many characters


class Origin(NamedTuple):
    file: int
    number: int  # the line or row number in the file
    record: int  # the record's index among all that are read from the source
    question: int = 0  # the question's number, from 1, if the record has several


class Found(NamedTuple):
    """One example, or the reason why a record gives none."""

    origin: Origin
    size: int  # in characters, roughly
    reading: Reading | BadRow | None  # None if the record is left out; a notice then says why
    named: Named
    notices: Sequence[str] = ()  # collected while this example was read. The caller counts them or drops them


@dataclass
class Records:
    name: Name
    files: Sequence[File]
    options: DatasetOptions
    report: Callable[[float], None]  # is called with the share of the source that has been read

    def __post_init__(self) -> None:
        self.columns = Columns(self.options.columns)
        self._folders: dict[Path | None, DocumentFolder] = {}
        self.is_joined = is_joined(self.name.place, self.options)

    def __iter__(self) -> Iterator[Numbered]:
        """Yield the records, or a random `#N` of them. None is repeated here: `mix.py` does that if N is too large."""
        if (count := self.name.sample) is None:
            return self._all()
        if not count:
            raise Refused(f"{self.name} asks for no rows. Change or drop the #0.")
        total = sum(1 for _ in self._all())
        chosen = set(random.Random(self.options.seed_of_data).sample(range(total), min(count, total)))
        return (record for index, record in enumerate(self._all()) if index in chosen)

    def examples(self, completed: Completer = lambda given: given, read: Reader = read_example) -> Iterator[Found]:
        """Yield the source's examples. `completed` may add keys to a record before `read` recognises its layout.

        If a record cannot be judged without the others (see `clues.py`), the source is scanned a second time. That
        scan's notices about records are dropped, so they are not counted twice.
        """

        @cache
        def shown() -> set[str]:
            everything = self._examples(self._all(), completed, read)
            return {clue for each in everything for clue in _clues_of(each).shown}

        seen: set[str] = set()
        for found in self._examples(iter(self), completed, read):
            seen |= (clues := _clues_of(found)).shown
            for doubt in clues.doubts:
                if (doubt.barred or not doubt.is_met(seen)) and not doubt.is_met(shown()):
                    if doubt.spoils_source:
                        file, number, _, question = found.origin
                        raise Refused(f"{self.place(file, number, question)} {doubt.problem}.")
                    found = found._replace(reading=BadRow(doubt.problem))
            if clues.lost_text and isinstance(found.reading, Reading) and not self.options.ignore_unused_text:
                found = found._replace(reading=BadRow(clues.lost_text))
            yield found

    def _examples(self, records: Iterator[Numbered], completed: Completer, read: Reader) -> Iterator[Found]:
        for index, (file, record) in enumerate(records):
            origin, named = Origin(file, record.number, index), Named({}, {})
            try:
                named = Named(*self.columns.apply(found := record.read()))
                if found and all(map(is_empty, found.values())):
                    yield Found(origin, 0, None, named, ["An empty row is left out."])
                    continue
                questions = list(each_question(named, self.columns))
                if isinstance(code := found.get("text"), CodeBase) and code.held_out:
                    questions = [named._replace(given={"text": part}) for part in (code, code.held_out)]
            except BadRow as error:
                yield Found(origin, 0, _bare(error), named)
                continue
            for number, each in enumerate(questions, 1):
                with collected() as notices:  # never yield inside this block: the caller's notices would land in it
                    reading, size = _reading(each, self._folder_of(file), completed, read)
                own = origin._replace(question=number if len(questions) > 1 else 0)
                yield Found(own, max(size, record.size), reading, each, notices)

    def named_versions(self) -> list[Any]:
        """Return what every file name in the rows so far stood for: its folder, the name, and its file and content."""
        folders = self._folders.values()
        return [[x.root and str(x.root), name, x.version(name)] for x in folders for name in list(x.found)]

    def has_named_versions(self, versions: list[Any]) -> bool:
        """Whether each name in an earlier `named_versions` still stands for the same file with the same content."""
        folder = cache(lambda root: DocumentFolder(root and Path(root), self.options))
        return all(folder(root).version(name) == version for root, name, version in versions)

    def _folder_of(self, file: int) -> DocumentFolder:
        if (root := self.allowed_folders[file]) not in self._folders:
            self._folders[root] = DocumentFolder(root, self.options)
        return self._folders[root]

    @cached_property
    def allowed_folders(self) -> list[Path | None]:
        return [allowed_folder(file, self.options) for file in self.files]

    def place(self, file: int, number: int, question: int = 0) -> str:
        return place_in(*self.units[file], number, question)

    @cached_property
    def units(self) -> list[tuple[str, str]]:
        """Each file's name, and the words for a position in it, such as "line" or "row"."""
        return [(self.name.place, "")] if self.is_joined else [(file.name, unit_of(file)) for file in self.files]

    def _all(self) -> Iterator[Numbered]:
        if self.is_joined:
            yield 0, joined_record(self.name.place, self.files, self.options)
            return
        empty = []
        for index, file in enumerate(self.files):
            count = 0
            # If rows name documents, the time goes into those, so the bytes read of this file say little.
            is_counted = file.sheet or (file.suffix not in DOCUMENTS and name_files([file], self.options, 1))
            total = sum(1 for _ in self._records_of(file)) if is_counted else 0
            for count, record in enumerate(self._records_of(file), 1):
                if total or count % _REPORT_ROWS == 1 or record.size > _REPORT_SIZE:
                    self.report((index + ((count - 1) / total if total else file.share_read)) / len(self.files))
                yield index, record
            empty += [] if count else [file.name]
        if empty:
            notify(f"No rows in {counted(len(empty), 'file')}, first {empty[0]}.")

    def _records_of(self, file: File) -> Iterator[Record]:
        if file.suffix == ".pdf" and self.options.read_pdf == "pages":
            raise Refused(
                f"With --read_pdf pages, {file.name} has no text to train on. Add a sheet with the columns file, "
                "question and answer, and give that as --dataset."
            )
        return read_records(file, self.options.dataset_encoding, self.columns.is_known)


def place_in(name: str, unit: str, number: int, question: int) -> str:
    return name + (f" {unit} {number}" if number else "") + (f" question {question}" if question and unit else "")


def _clues_of(found: Found) -> Clues:
    return (found.reading.clues if isinstance(found.reading, Reading) else None) or Clues()


def _reading(
    named: Named, folder: DocumentFolder, completed: Completer, read: Reader
) -> tuple[Reading | BadRow | None, int]:
    """Return what `Found.reading` holds, and the size in characters of the documents and images that it names."""
    try:
        pictures = Pictures(named, folder)
        (given, spelled), document = with_documents(pictures.named, folder)
        reading = read(completed(given), spelled)
        examples = [pictures.placed(each) for each in (reading.example, *reading.replies)]
        example, *replies = (
            x._replace(document=document) if document and isinstance(x, Conversation) else x for x in examples
        )
        size = len(document) + _IMAGE_SIZE * len(getattr(example, "media", ()))
        layout = " + ".join([*pictures.keys, reading.layout])
        return reading._replace(example=example, replies=replies, layout=layout), size
    except LeftOut as why:
        notify(str(why))
        return None, 0
    except BadRow as error:
        return _bare(error), 0


def _bare(error: BadRow) -> BadRow:
    """Copy the error without its traceback, which would keep the record in memory."""
    return type(error)(str(error))
