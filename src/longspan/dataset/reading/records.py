"""The records of one source in its files' order, and the examples in them."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

from longspan.batch.row import BadRow
from longspan.dataset.formats.files import File, Record
from longspan.dataset.formats.read import read_records, unit_of
from longspan.dataset.reading.clues import Clues
from longspan.dataset.reading.columns import Columns, plain_name
from longspan.dataset.reading.keys import KNOWN
from longspan.dataset.reading.layouts import LeftOut, Reading, read_example
from longspan.dataset.reading.nested import Named, each_question
from longspan.dataset.reading.values import is_empty
from longspan.dataset.sources.code_base import is_joined, joined_record
from longspan.dataset.sources.find import Name
from longspan.options.schema import DatasetOptions
from longspan.utils.errors import Refused
from longspan.utils.text import counted

Numbered = tuple[int, Record]  # with the number of its file
Reader = Callable[[dict[str, Any], Mapping[str, str], set[str]], Reading]
Completer = Callable[[dict[str, Any]], dict[str, Any]]

_REPORT_ROWS, _REPORT_SIZE = 64, 2**16  # progress is told after so many records, or one of so many characters


class Origin(NamedTuple):
    file: int
    number: int  # of its line or row in the file
    record: int  # among those that are read, from 0
    question: int = 0  # in a record that has several, from 1


class Found(NamedTuple):
    """One example, or why there is none."""

    origin: Origin
    size: int  # in characters, roughly
    reading: Reading | BadRow | None  # None if it is left out, as a note says
    named: Named
    notes: set[str]


@dataclass
class Records:
    name: Name
    files: Sequence[File]
    options: DatasetOptions
    report: Callable[[float], None]  # given the share that is read
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.columns = Columns(self.options.columns, KNOWN)
        self.is_joined = is_joined(self.name.place, self.options)

    def __iter__(self) -> Iterator[Numbered]:
        """Each at most once, also if the name asks for more than there are."""
        if (count := self.name.sample) is None:
            return self._all()
        if not count:
            raise Refused(f"{self.name} asks for no rows. Change or drop the #0.")
        total = sum(1 for _ in self._all())
        chosen = set(random.Random(self.options.seed_of_data).sample(range(total), min(count, total)))
        return (record for index, record in enumerate(self._all()) if index in chosen)

    def examples(self, completed: Completer = lambda given: given, read: Reader = read_example) -> Iterator[Found]:
        """`completed` may add to a record before `read` tells its layout.

        The source is read once more if a record cannot be judged without the others.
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
            yield found

    def _examples(self, records: Iterator[Numbered], completed: Completer, read: Reader) -> Iterator[Found]:
        for index, (file, record) in enumerate(records):
            origin, named = Origin(file, record.number, index), Named({}, {})
            try:
                named = Named(*self.columns.apply(found := record.read()))
                if found and all(map(is_empty, found.values())):
                    yield Found(origin, 0, None, named, {"are empty, and left out"})
                    continue
                questions = list(each_question(named, self.columns))
            except BadRow as error:
                yield Found(origin, 0, _bare(error), named, set())
                continue
            for number, each in enumerate(questions, 1):
                notes: set[str] = set()
                reading = _reading(each, completed, read, notes)
                own = origin._replace(question=number if len(questions) > 1 else 0)
                yield Found(own, record.size, reading, each, notes)

    def place(self, file: int, number: int, question: int = 0) -> str:
        return place_in(*self.units[file], number, question)

    @cached_property
    def units(self) -> list[tuple[str, str]]:
        """The name of each file, and what its records are counted in."""
        return [(self.name.place, "")] if self.is_joined else [(file.name, unit_of(file)) for file in self.files]

    def _all(self) -> Iterator[Numbered]:
        def is_known(column: str) -> bool:
            return plain_name(column) in KNOWN or plain_name(column) in self.columns.sources

        if self.is_joined:
            yield 0, joined_record(self.name.place, self.files, self.options.dataset_encoding, self.notes)
            return
        empty = []
        for index, file in enumerate(self.files):
            count = 0
            for count, record in enumerate(read_records(file, self.options.dataset_encoding, self.notes, is_known), 1):
                if count % _REPORT_ROWS == 1 or record.size > _REPORT_SIZE:
                    self.report((index + file.share_read) / len(self.files))
                yield index, record
            empty += [] if count else [file.name]
        if empty:
            self.notes.append(f"No rows in {counted(len(empty), 'file')}, first {empty[0]}.")


def place_in(name: str, unit: str, number: int, question: int) -> str:
    return name + (f" {unit} {number}" if number else "") + (f" question {question}" if question else "")


def _clues_of(found: Found) -> Clues:
    return (found.reading.clues if isinstance(found.reading, Reading) else None) or Clues()


def _reading(named: Named, completed: Completer, read: Reader, notes: set[str]) -> Reading | BadRow | None:
    try:
        return read(completed(named.given), named.spelled, notes)
    except LeftOut as why:
        notes.add(str(why))
        return None
    except BadRow as error:
        return _bare(error)


def _bare(error: BadRow) -> BadRow:
    """Without its traceback, which would keep the record in memory."""
    return type(error)(str(error))
