"""Reads a PDF's text with PDFium, and marks its headings, lists and tables as Markdown.

A PDF has only characters and their positions. Libraries that rebuild Markdown from them also move or drop words: anydoc
0.2 and pdf_oxide 0.3 both did so on a contract with numbered clauses. So this module keeps PDFium's words in PDFium's
order, and only adds marks between them.
"""

import io
import math
import re
from collections import Counter
from collections.abc import Iterator
from ctypes import c_double
from itertools import groupby, pairwise
from typing import IO, NamedTuple

import pypdfium2
from pypdfium2 import raw

from longspan.batch.row import BadRow
from longspan.dataset.formats.files import ENCRYPTED
from longspan.utils.text import some

_HEADING = 1.08  # a line is a heading if its font is this many times as large as that of most text
_CELL_GAP = 0.9  # a gap of this many times the font's size separates two cells of a table. A space is about 0.25
_PARAGRAPH_GAP = 1.25  # a paragraph begins where two lines are this many times as far apart as is usual on the page
# A scanned page may have some real text: a page number, or on every page a stamp of up to this many characters.
_NUMBER, _STAMP = 20, 300
_LINE_END_HYPHEN = "\x02"  # PDFium puts this in place of a hyphen and the line break after it
_WORD = re.compile(r"[^\s\0]+")
_BULLET = re.compile("^[•◦▪■●○‣\uf0a7\uf0b7] ?")  # the last two are Word's, from its symbol fonts
_ITEM = re.compile(r"\W|\(?(\d{1,3}(\.\d+)*|[a-z]|[ivx]+)[.)]|\d+(\.\d+)+")  # what begins a list's item
_REMEDY = (
    "Show its pages to a vision-language model with --read_pdf pages, "
    "or give it a text layer by OCR, for example with `ocrmypdf --force-ocr`"
)


class _Cell(NamedTuple):
    """A run of words with no wide gap between them."""

    text: str
    left: float
    right: float


class _Line(NamedTuple):
    cells: list[_Cell]
    top: float  # the first character's baseline. The last one's is lower if a divided word continues the line
    bottom: float
    size: int  # the font's size in points

    @property
    def text(self) -> str:
        return " ".join(cell.text for cell in self.cells)


def opened(file: IO[bytes]) -> pypdfium2.PdfDocument:
    file.seek(max(0, file.seek(0, 2) - 2**16))
    if b"%%EOF" not in file.read():  # PDFium would read the pages that are left, and report nothing
        raise BadRow("is damaged or cut short: it has no end mark. Copy it again")
    try:
        document = pypdfium2.PdfDocument(file)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise BadRow(ENCRYPTED) from None
        raise
    document.init_forms()
    return document


def read_pdf(content: bytes) -> str:
    with opened(io.BytesIO(content)) as document:
        pages, pictures = zip(*(_read_page(document, index) for index in range(len(document))), strict=True)
    _check_not_scanned([sum(len(line.text) for line in page) for page in pages], pictures)
    sizes = Counter[int]()
    for line in (line for page in pages for line in page):
        sizes[line.size] += len(line.text)
    body = sizes.most_common(1)[0][0]
    headings = sorted((size for size in sizes if size > _HEADING * body), reverse=True)
    return _rejoined("\n\n".join(block for page in pages for block in _blocks(page, headings)))


def _read_page(document: pypdfium2.PdfDocument, index: int) -> tuple[list[_Line], bool]:
    """Return the page's lines, and whether pictures cover most of it."""
    page = document[index]
    if raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY) == raw.FLATTEN_SUCCESS:  # form fields become text
        page.close()
        page = document[index]
    page.set_rotation(0)  # PDFium orders the text as it is shown, so the page is turned until its text is upright
    text = page.get_textpage()
    angles = Counter(
        round(math.degrees(raw.FPDFText_GetCharAngle(text, at)) / 90) % 4 for at in range(0, text.count_chars(), 7)
    )
    if angles and (turns := angles.most_common(1)[0][0]):
        page.set_rotation(-90 * turns % 360)
        text = page.get_textpage()
    lines = list(_lines(text, index + 1))
    bounds = (image.get_bounds() for image in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
    covered = sum((right - left) * (top - bottom) for left, bottom, right, top in bounds)
    is_picture = covered > page.get_width() * page.get_height() / 2
    page.close()
    return lines, is_picture


def _lines(page: pypdfium2.PdfTextPage, number: int) -> Iterator[_Line]:
    text = "".join(chr(raw.FPDFText_GetUnicode(page, at)) for at in range(page.count_chars()))
    sample = range(0, len(text), 7)
    if len(text) > _NUMBER and sum(raw.FPDFText_HasUnicodeMapError(page, at) == 1 for at in sample) > len(sample) / 2:
        raise BadRow(f"has a font on page {number} that does not say which letters it draws. {_REMEDY}")
    for line in re.finditer(r"[^\r\n]+", text):
        if not (words := list(_WORD.finditer(text, *line.span()))):
            continue
        (top, first_size), (bottom, last_size) = _position(page, words[0].start()), _position(page, words[-1].start())
        cells, size = list[_Cell](), max(1, min(first_size, last_size))
        for word in words:
            left, right = page.get_charbox(word.start(), loose=True)[0], page.get_charbox(word.end() - 1, loose=True)[2]
            spelled = _with_superscripts(page, word)
            if cells and left - cells[-1].right < _CELL_GAP * size:
                cells[-1] = _Cell(f"{cells[-1].text} {spelled}", cells[-1].left, right)
            else:
                cells.append(_Cell(spelled, left, right))
        yield _Line(cells, top, bottom, size)


def _with_superscripts(page: pypdfium2.PdfTextPage, word: re.Match[str]) -> str:
    """Write a raised digit after a digit as 10^6. Otherwise an exponent or a footnote's mark would join the number."""

    def marked(digit: re.Match[str]) -> str:
        at = word.start() + digit.start()
        (base, size), (own, own_size) = _position(page, at - 1), _position(page, at)
        return "^" * (own_size < size and own - base > size / 5) + digit[0]

    return re.sub(r"(?<=\d)\d", marked, word[0])


def _position(page: pypdfium2.PdfTextPage, at: int) -> tuple[float, int]:
    """Return a character's baseline and its font size, as printed."""
    x, y, matrix = c_double(), c_double(), raw.FS_MATRIX()
    raw.FPDFText_GetCharOrigin(page, at, x, y)
    raw.FPDFText_GetMatrix(page, at, matrix)
    return y.value, round(raw.FPDFText_GetFontSize(page, at) * math.hypot(matrix.c, matrix.d))


def _check_not_scanned(sizes: list[int], pictures: tuple[bool, ...]) -> None:
    """`sizes` has the number of characters on each page, and `pictures` says which pages are mostly pictures."""
    suspects = [at for at, size in enumerate(sizes) if pictures[at] and size < _STAMP]
    if not any(sizes) or len(suspects) > len(sizes) / 2:
        raise BadRow(f"is a scan: its pages are pictures, and not text. {_REMEDY}")
    if scanned := [str(at + 1) for at in suspects if sizes[at] < _NUMBER]:
        raise BadRow(f"has a scan or a picture with no text as page {some(scanned)}. {_REMEDY}, or remove such pages")


def _blocks(lines: list[_Line], headings: list[int]) -> Iterator[str]:
    """Yield a page's tables, headings and paragraphs. `headings` has the font size of each level of heading."""
    steps = [(above.bottom - line.top) / line.size for above, line in pairwise(lines) if above.bottom > line.top + 1]
    gap = _PARAGRAPH_GAP * sorted(steps or [0])[len(steps) // 5]

    def kind(line: _Line) -> int | str:
        if line.size in headings:
            return min(headings.index(line.size) + 1, 6)
        return "cells" if len(line.cells) > 1 + bool(_ITEM.fullmatch(line.cells[0].text)) else "text"

    for level, group in groupby(lines, kind):
        run = list(group)
        if level == "cells" and (table := _table(run)):
            yield table
        elif isinstance(level, int):
            yield from (f"{'#' * level} {' '.join(line.text for line in each)}" for each in _paragraphs(run, gap))
        else:
            yield from ("\n".join(_BULLET.sub("- ", line.text) for line in each) for each in _paragraphs(run, gap))


def _paragraphs(lines: list[_Line], gap: float) -> list[list[_Line]]:
    found = [lines[:1]]
    for line in lines[1:]:
        if found[-1][-1].bottom - line.top > gap * line.size:
            found.append([])
        found[-1].append(line)
    return found


def _table(lines: list[_Line]) -> str | None:
    """Return the lines as a table, or None unless their cells stand in columns."""
    starts, edge = list[float](), float("-inf")
    for cell in sorted((cell for line in lines for cell in line.cells), key=lambda cell: cell.left):
        starts += [cell.left] if cell.left > edge else []
        edge = max(edge, cell.right)
    rows = []
    for line in lines:
        columns = [sum(start <= cell.left for start in starts) - 1 for cell in line.cells]
        if len(lines) < 2 or columns != sorted(set(columns)):
            return None
        texts = {column: cell.text.replace("|", "\\|") for column, cell in zip(columns, line.cells, strict=True)}
        rows.append([texts.get(column, "") for column in range(len(starts))])
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(starts), *rows[1:]])


def _rejoined(text: str) -> str:
    """Join the words that a line's end divided. The hyphen stays, unless the text also has the word without one."""
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # PDFium gives an emoji in two halves
    words = set(re.findall(r"\w+", text.lower()))
    divided = re.compile(rf"\b(\w+){_LINE_END_HYPHEN}(\w+)")
    text = divided.sub(lambda word: word[1] + word[2] if (word[1] + word[2]).lower() in words else word[0], text)
    return text.replace(_LINE_END_HYPHEN, "-")
