"""Converts a web page to Markdown, with the text that a browser shows."""

import io
import re
from string import ascii_lowercase

from bs4 import BeautifulSoup, Tag
from bs4.dammit import EncodingDetector
from markdownify import MarkdownConverter

from longspan.dataset.formats.files import check_text, encoding_of

_NOT_SHOWN = 'head, script, style, template, noscript, svg, [hidden]:not([hidden="until-found"])'
_BLOCKS = "header, nav, main, footer, aside, center, summary, details, address, form, fieldset, legend, figure"
_ROMAN = [
    f"{'x' * tens}{ones}" for tens in range(4) for ones in ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")
]


def read_html(content: bytes, legacy: str | None) -> str:
    """`legacy` is the encoding of a page that is not Unicode and declares no encoding of its own."""
    declared = EncodingDetector.find_declared_encoding(content, is_html=True)
    named = {"iso-8859-1": "cp1252", "gb2312": "gb18030"}.get(declared or "", declared)  # as browsers read these two
    text = content.decode(encoding_of(io.BytesIO(content), named or legacy), "surrogateescape")
    page = BeautifulSoup(check_text(text), "lxml")
    _simplify(page)
    converter = MarkdownConverter(
        heading_style="atx",
        bullets="-",
        strip=["a", "img"],  # an address is not on the page, and an image's may hold the whole picture
        table_infer_header=True,
        escape_asterisks=False,
        escape_underscores=False,
    )
    return converter.convert_soup(page)


def _simplify(page: BeautifulSoup) -> None:
    """Rewrite what markdownify 1.2 would show wrongly, or would run together."""
    for element in [*page.select(_NOT_SHOWN), *page.find_all(style=re.compile(r"display\s*:\s*none"))]:
        element.extract()
    for element in page.select(_BLOCKS):
        element.name = "div"
    for field in page.select("select"):
        field.string = f" {chosen.get_text()} " if (chosen := field.select_one("[selected]") or field.option) else ""
    for field in page.select("input[value]:not([type=hidden], [type=password], [type=checkbox], [type=radio])"):
        field.replace_with(f" {field['value']} ")
    for raised in page.select("sup"):  # or an exponent or a footnote's mark would join the number before it
        raised.insert(0, "^" * raised.get_text()[:1].isdigit())
    for numbered in page.select("ol[type], ol:has(> li[value])"):
        _label_items(numbered)
    for table in page.select("table"):
        _square(table, page)


def _label_items(numbered: Tag) -> None:
    """Markdown would call the item "b." "2.", so each item gets its label as text."""
    kind, number = str(numbered.get("type", "1")), _number(numbered, "start", 1) - 1
    labels = {"a": ["", *ascii_lowercase], "i": _ROMAN}.get(kind.lower(), [])
    numbered.name = "ul"
    for item in numbered.find_all("li", recursive=False):
        number = _number(item, "value", number + 1)
        label = labels[number] if 0 < number < len(labels) else str(number)
        item.insert(0, f"{label.upper() if kind.isupper() else label}. ")


def _square(table: Tag, page: BeautifulSoup) -> None:
    """Put an empty cell below each cell that spans rows, so that the others stay in their columns."""
    covered: dict[int, int] = {}  # by column: the number of further rows that a cell above spans
    for row in (row for row in table.find_all("tr") if row.find_parent("table") is table):
        column, above = 0, {at for at, rows in covered.items() if rows}
        covered = {at: covered[at] - 1 for at in above}
        for cell in row.find_all(["td", "th"], recursive=False):
            while column in above:
                cell.insert_before(page.new_tag("td"))
                column += 1
            width = min(_number(cell, "colspan", 1), 1000)
            covered |= dict.fromkeys(range(column, column + width), max(_number(cell, "rowspan", 1) - 1, 0))
            column += width
            for text in cell.find_all(string=re.compile(r"(?<!\\)\|")):
                text.replace_with(text.replace("|", "\\|"))


def _number(element: Tag, name: str, default: int) -> int:
    return int(value) if re.fullmatch("[0-9]{1,9}", value := str(element.get(name, "")).strip()) else default
