"""Reads a workbook's sheets as rows of text.

calamine gives every cell's value, and its text exactly as it was typed. But a cell that shows 15% or $3,700 has the
value 0.15 or 3700, and the user means what is shown. anydoc applies the number formats, so numbers come from there.
"""

import io
import re
from contextlib import suppress
from typing import Any

import anydoc
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    PasswordError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from longspan.batch.row import BadRow
from longspan.dataset.formats.files import ENCRYPTED
from longspan.dataset.formats.workbooks import Sheet


def read_sheets(content: bytes) -> dict[str, Sheet]:
    """Return the visible sheets that have any cells, by title."""
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
    except PasswordError:
        raise BadRow(ENCRYPTED) from None
    has_merged_cells = anydoc.format_from_bytes(content) != "ods"  # calamine cannot find them in .ods
    try:
        sheets = [
            workbook.get_sheet_by_name(about.name, load_merged_cells=has_merged_cells)
            for about in workbook.sheets_metadata
            if about.typ == SheetTypeEnum.WorkSheet and about.visible == SheetVisibleEnum.Visible
        ]
    except CalamineError as error:
        raise BadRow(
            f"has a sheet that is damaged or far too large ({error}). "
            "Delete any stray cell far from the table, or save the table as CSV"
        ) from None
    values = {sheet: rows for sheet in sheets if (rows := sheet.to_python())}
    has_numbers = any(not isinstance(cell, str) for rows in values.values() for row in rows for cell in row)
    shown = _as_shown(content) if has_numbers else {}
    return {
        sheet.name: _sheet(sheet, rows, shown.get(sheet.name) or shown.get(None, []), has_merged_cells)
        for sheet, rows in values.items()
    }


def _as_shown(content: bytes) -> dict[str | None, list[list[str]]]:
    """Return each sheet's cells as they are shown. An only sheet has no title here, and hidden cells are missing."""
    tables, title = dict[str | None, list[list[str]]](), None
    with suppress(anydoc.ResourceLimitError):
        for block in anydoc.to_document(content).blocks:
            if block.table:
                tables[title] = [[_text(slot.cell.blocks) if slot.cell else "" for slot in x] for x in block.table.grid]
            else:
                title = _text([block])
    return tables


def _text(blocks: list[Any]) -> str:
    return "".join(inline.text or "" for block in blocks for inline in block.content or ())


def _sheet(sheet: CalamineSheet, values: list[list[Any]], shown: list[list[str]], has_merged_cells: bool) -> Sheet:
    rows: list[list[str | None]] = [
        [_tidied(cell) if isinstance(cell, str) else None for cell in row] for row in values
    ]
    # The two libraries differ in which empty rows and columns they keep, so only the filled cells are paired.
    own = [(row, places) for row in rows if (places := [at for at, x in enumerate(row) if x is None or _is_filled(x)])]
    theirs = [texts for row in shown if (texts := list(filter(_is_filled, row)))]
    for (row, places), texts in zip(own, theirs, strict=True) if len(own) == len(theirs) else ():
        if len(places) == len(texts):
            for at, text in zip(places, texts, strict=True):
                row[at] = text.strip() if row[at] is None else row[at]
    merged = (has_merged_cells and sheet.merged_cell_ranges) or []
    top, left = sheet.start or (0, 0)
    for (first, column), (last, _) in merged:  # as when one file's name spans all its questions
        if 0 <= first - top < len(rows) and 0 <= column - left < len(rows[0]):
            for row in rows[first - top + 1 : last - top + 1]:
                row[column - left] = rows[first - top][column - left]
    return Sheet(top + 1, rows)


def _tidied(cell: str) -> str:
    """Remove what nobody sees in a cell: spaces around one line of text, and no-break spaces from pasting."""
    return (cell if "\n" in cell.strip() else cell.strip()).replace("\xa0", " ")


def _is_filled(cell: str) -> bool:
    """calamine gives a formula's error, such as #N/A, as an empty cell."""
    return bool(cell.strip()) and not re.fullmatch(r"#[A-Z/0]+[!?]?", cell)
