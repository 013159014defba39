"""Reads CSV and TSV files, as spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from longspan.batch.row import BadRow
from longspan.dataset.formats import files
from longspan.dataset.formats.files import File, Record, check_text
from longspan.utils.errors import Refused
from longspan.utils.notices import notify
from longspan.utils.text import counted

_SEPARATORS = ",;\t|"
ABOVE = 20  # lines that may come before the header
_EXCEL_CELL = 32767


def read_table(file: File, legacy: str | None, is_known: Callable[[str], bool]) -> Iterator[Record]:
    """Yield the table's rows. `is_known` recognises column names, which is how the header line is found."""
    csv.field_size_limit(max(csv.field_size_limit(), files.LONGEST_ROW))  # the module has no setting for one reader
    with file.text(legacy) as text:
        lines = (line.removeprefix("\ufeff") for line in files.lines(file, text))
        top = list(itertools.islice(lines, ABOVE))
        skipped, separator = _find_header(top, "\t" + _SEPARATORS if file.suffix != ".csv" else _SEPARATORS, is_known)
        if titles := [line for line in top[:skipped] if line.strip(f'{_SEPARATORS}" \n') and line[:4] != "sep="]:
            notify(f"Left out {counted(len(titles), 'line')} above the header of {file.name}, line {skipped + 1}.")
        spaced = any(f"{separator} " in line for line in top[skipped : skipped + 1])  # typed as `a, b, c`
        rest = itertools.chain(top[skipped:], lines)
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=spaced, strict=True)
        number, header = skipped + 1, None
        try:
            for cells in reader:
                if header is None:
                    header, names = cells, column_names(cells, f"{file.name} line {number}")
                elif any(map(str.strip, cells)) and cells != header:  # concatenated files repeat the header
                    yield Record(number, sum(map(len, cells)), partial(row_record, names, cells, is_known))
                number = skipped + reader.line_num + 1
        except csv.Error as error:
            raise Refused(
                f"{file.name} line {number} is not a whole row ({error}). "
                "Put a cell with quotes, separators or line breaks in quotes, and double the quotes inside it."
            ) from None


def _find_header(top: list[str], separators: str, is_known: Callable[[str], bool]) -> tuple[int, str]:
    """Return the header's line index and the separator: the first combination that gives the most known names.

    Once a line has one known name, a later line needs at least two to win. So a data cell that says "text" is not taken
    for the header.
    """
    best, found = (0, 0), (0, separators[0])
    if top and (named := re.fullmatch(r'"?sep=(.)"?\s*', top[0])):
        return 1 + _find_header(top[1:], named[1], is_known)[0], named[1]
    for index, line in enumerate(top):
        if best[0] and "".join(top[found[0] : index]).count('"') % 2:  # this line is inside a quoted cell
            break
        for separator in separators:
            with suppress(csv.Error):
                cells = [cell for cell in next(csv.reader([line[:10000]], delimiter=separator), []) if cell.strip()]
                score = sum(map(is_known, cells)), len(cells)
                if score[0] > best[0] or (score > best and (index == found[0] or not best[1])):
                    best, found = score, (index, separator)
        if best[0] > 1 or (best[0] and best[1] > 1):
            break
    return found


def column_names(cells: list[str], place: str) -> list[str]:
    try:
        names = [check_text(cell).strip() or f"column {index}" for index, cell in enumerate(cells, 1)]
    except BadRow as error:
        raise Refused(f"{place} {error}.") from None
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise Refused(f"{place} has two columns called {twice!r}. Rename one.")
    return names


def row_record(names: list[str], cells: list[str], is_known: Callable[[str], bool]) -> dict[str, Any]:
    check_text("\n".join(cells))
    missing = [name for name in names[len(cells) :] if not name.startswith("column ")]
    if missing or any(map(str.strip, cells[len(names) :])):
        raise BadRow(
            f"has {counted(len(cells), 'cell')}, and the header has {len(names)}. "
            "Put cells with separators or line breaks in quotes"
        )
    record = dict(zip(names, cells, strict=False))
    if cut := next((name for name, cell in record.items() if _is_cut_by_excel(cell) and is_known(name)), None):
        raise BadRow(
            f"has exactly {_EXCEL_CELL:,} characters in `{cut}`, which is where Excel cuts a cell, so the text has "
            "lost its end. Save the text as a file, and put that file's name in the cell"
        )
    return record


def _is_cut_by_excel(cell: str) -> bool:
    """Whether the cell is exactly as long as Excel's limit. Excel counts UTF-16 units, so an emoji counts as two."""
    return len(cell) <= _EXCEL_CELL <= 2 * len(cell) and _EXCEL_CELL in (len(cell), len(cell.encode("utf-16-le")) // 2)
