"""Reads a sheet of a workbook (.xlsx, .xls or .ods) as a table."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import zip_longest
from typing import Any, NamedTuple

from longspan.batch.row import BadRow
from longspan.dataset.converters.guard import LARGEST_FILE, convert
from longspan.dataset.formats.files import File, Record
from longspan.dataset.formats.tables import ABOVE, column_names, row_record
from longspan.utils.errors import Refused
from longspan.utils.notices import notify
from longspan.utils.text import counted

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")


class Sheet(NamedTuple):
    first: int  # the number of its first row, as a spreadsheet program shows it
    rows: list[list[str | None]]  # None is a number or a date whose format could not be read

    def header(self, is_known: Callable[[str], bool]) -> tuple[int, int]:
        """Return the index of the header row, and how many known column names it has.

        The header is the first row with two known names, or else with one beside other cells, or else the widest row.
        """

        def score(at: int) -> tuple[int, int]:
            cells = [cell for cell in self.rows[at] if cell and cell.strip()]
            return min(sum(map(is_known, cells)), 2), min(len(cells), 2)

        best = max(range(min(ABOVE, len(self.rows))), key=score)
        return best, score(best)[0]

    def has_questions(self) -> bool:
        """Whether some column is mostly questions, whatever its heading."""
        columns = ([cell.strip() for cell in column if cell and cell.strip()] for column in zip_longest(*self.rows))
        return any(sum(cell.endswith(("?", "\uff1f")) for cell in cells) >= max(len(cells) / 2, 1) for cells in columns)


def sheets_of(file: File) -> dict[str, Sheet]:
    with file.binary() as stream:
        content = stream.read(LARGEST_FILE + 1)
    try:
        return _sheets(content)
    except BadRow as error:
        raise Refused(f"{file.name} {error}.") from None


@lru_cache(maxsize=2)  # a run reads its training and its validation workbook several times
def _sheets(content: bytes) -> dict[str, Sheet]:
    return convert("sheets:read_sheets", content)


def read_sheet(file: File, is_known: Callable[[str], bool]) -> Iterator[Record]:
    """Yield the rows of the sheet `file.sheet`. `is_known` recognises column names, to find the header."""
    if not (sheet := sheets_of(file).get(str(file.sheet))):
        return
    at, _ = sheet.header(is_known)
    if titles := sum(any(row) for row in sheet.rows[:at]):
        notify(f"Left out {counted(titles, 'row')} above the header of {file.name}, row {sheet.first + at}.")
    header = sheet.rows[at]
    names = column_names([cell or "" for cell in header], f"{file.name} row {sheet.first + at}")
    for number, cells in enumerate(sheet.rows[at + 1 :], sheet.first + at + 1):
        if any(cell is None or cell.strip() for cell in cells) and cells != header:
            yield Record(number, sum(len(cell or "") for cell in cells), partial(_record, names, cells, is_known))


def _record(names: list[str], cells: list[str | None], is_known: Callable[[str], bool]) -> dict[str, Any]:
    for name, cell in zip(names, cells, strict=True):
        if cell is None and is_known(name):
            raise BadRow(
                f"has a number or a date in `{name}`, and its format (such as 15% for 0.15) cannot be read. That "
                "happens in a sheet with hidden rows or columns, or a huge one. Unhide them, or save the sheet as CSV"
            )
    return row_record(names, [cell or "" for cell in cells], is_known)
