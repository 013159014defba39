"""The records of one source, in its files' order."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from longspan.data.formats.files import File, Record
from longspan.data.formats.read import read_records, unit_of
from longspan.data.reading.columns import Columns, plain_name
from longspan.data.reading.layouts import KNOWN
from longspan.data.reading.sources import Name
from longspan.errors import Refused
from longspan.options.schema import DatasetOptions
from longspan.text import counted

Numbered = tuple[int, Record]  # with the number of its file

_REPORT_ROWS, _REPORT_SIZE = 64, 2**16  # progress is told after so many records, or one of so many characters


@dataclass
class Records:
    name: Name
    files: Sequence[File]
    options: DatasetOptions
    report: Callable[[float], None]  # given the share that is read
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.columns = Columns(self.options.columns, KNOWN)

    def __iter__(self) -> Iterator[Numbered]:
        if (count := self.name.sample) is None:
            return self._all()
        if not 0 < count <= (total := sum(1 for _ in self._all())):
            raise Refused(f"{self.name} asks for {count} rows, and the file has {total}. Change or drop the #{count}.")
        chosen = set(random.Random(self.options.seed).sample(range(total), count))
        return (record for index, record in enumerate(self._all()) if index in chosen)

    def place(self, file: int, number: int) -> str:
        found = self.files[file]
        return f"{found.name} {unit_of(found)} {number}" if number else found.name

    def _all(self) -> Iterator[Numbered]:
        def is_known(column: str) -> bool:
            return plain_name(column) in KNOWN or plain_name(column) in self.columns.sources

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
