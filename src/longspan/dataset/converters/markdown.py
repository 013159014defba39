"""Converts a word processor's file or a web page to Markdown."""

import io
from string import ascii_lowercase

import anydoc
from bs4 import BeautifulSoup
from bs4.dammit import EncodingDetector
from markdownify import MarkdownConverter

from longspan.batch.row import BadRow
from longspan.dataset.formats.files import ENCRYPTED, check_text, encoding_of

_NOT_SHOWN = "head, script, style, template, noscript, svg, [hidden]"
_ROMAN = [
    f"{'x' * tens}{ones}" for tens in range(4) for ones in ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")
]
_LABELS = {"a": [*ascii_lowercase], "i": _ROMAN[1:]}
_LABELS |= {kind.upper(): [label.upper() for label in labels] for kind, labels in _LABELS.items()}


def read_word(content: bytes, suffix: str) -> str:
    """anydoc writes out Word's automatic numbers, such as "4.2" and "(a)", by which a contract cites its clauses."""
    try:
        kind = anydoc.format_from_bytes(content) or anydoc.format_from_extension(suffix)  # a .doc is often RTF
        return anydoc.to_markdown_bytes(content, kind, ocr="reject")  # any other `ocr` would upload the file
    except anydoc.EncryptedError:
        raise BadRow(ENCRYPTED) from None
    except anydoc.ResourceLimitError as error:
        raise BadRow(f"is too large to read ({error}). Divide it") from None


def read_html(content: bytes, legacy: str | None) -> str:
    """`legacy` is the encoding of a page that is not Unicode and declares no encoding of its own."""
    declared = EncodingDetector.find_declared_encoding(content, is_html=True)
    named = {"iso-8859-1": "cp1252", "gb2312": "gb18030"}.get(declared or "", declared)  # as browsers read these two
    text = content.decode(encoding_of(io.BytesIO(content), named or legacy), "surrogateescape")
    page = BeautifulSoup(check_text(text), "lxml")
    for element in page.select(_NOT_SHOWN):
        element.decompose()
    for numbered in page.select("ol[type]"):  # Markdown would turn the item "b." into "2."
        if labels := _LABELS.get(str(numbered["type"])):
            numbered.name, first = "ul", int(str(numbered.get("start", "1")))
            for item, label in zip(numbered.find_all("li", recursive=False), labels[first - 1 :], strict=False):
                item.insert(0, f"{label}. ")
    converter = MarkdownConverter(
        heading_style="atx",
        bullets="-",
        strip=["a", "img"],  # an address is not on the page, and an image's may hold the whole picture
        table_infer_header=True,
        escape_asterisks=False,
        escape_underscores=False,
    )
    return converter.convert_soup(page)
