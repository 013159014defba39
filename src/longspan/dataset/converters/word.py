"""Converts a word processor's file to Markdown."""

import io
import zipfile

import anydoc
from lxml import etree

from longspan.batch.row import BadRow
from longspan.dataset.formats.files import ENCRYPTED

_W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_WITH_TEXT = ("word/document.xml", "word/footnotes.xml", "word/endnotes.xml")
# The characters that Insert Symbol takes from the fonts Symbol and Wingdings, by their codes there.
_SYMBOLS = {
    "Symbol": dict(zip("A3 B3 B1 B4 B0 B9 BB 6D 2D".split(), "≤≥±\u00d7°≠≈μ-", strict=True)),  # noqa: SIM905
    "Wingdings": {"FE": "☑", "FD": "☒", "78": "☒", "A8": "☐", "6F": "☐", "FC": "✓"},
}


def read_word(content: bytes, suffix: str) -> str:
    """anydoc writes out Word's automatic numbers, such as "4.2" and "(a)", by which a contract cites its clauses."""
    found = anydoc.format_from_bytes(content)  # a .doc is often RTF
    try:
        content = _spelled_out(content) if found == "docx" else content
        # Any other value of `ocr` would upload the file.
        return anydoc.to_markdown_bytes(content, found or anydoc.format_from_extension(suffix), ocr="reject")
    except anydoc.EncryptedError:
        raise BadRow(ENCRYPTED) from None
    except anydoc.ResourceLimitError as error:
        raise BadRow(f"is too large to read ({error}). Divide it") from None


def _spelled_out(content: bytes) -> bytes:
    """anydoc 0.2 drops no-break hyphens and symbols, joins a superscript to its number, and shows hidden text."""
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(changed := io.BytesIO(), "w") as target:
        for name in source.namelist():
            part = source.read(name)
            target.writestr(name, _as_shown(part) if name in _WITH_TEXT else part)
    return changed.getvalue()


def _as_shown(part: bytes) -> bytes:
    root = etree.fromstring(part, etree.XMLParser(resolve_entities=False))
    for mark in list(root.iter(f"{_W}noBreakHyphen", f"{_W}sym")):
        symbol = _SYMBOLS.get(mark.get(f"{_W}font"), {}).get(mark.get(f"{_W}char", "")[-2:].upper(), "\ufffd")
        mark.text, mark.tag = symbol if mark.tag == f"{_W}sym" else "-", f"{_W}t"
    for run in root.iter(f"{_W}r"):
        hidden, texts = run.find(f"{_W}rPr/{_W}vanish"), run.findall(f"{_W}t")
        if hidden is not None and hidden.get(f"{_W}val") not in ("0", "false"):
            for text in texts:
                text.text = ""
        elif texts and (texts[0].text or "")[:1].isdigit():
            is_raised = run.find(f"{_W}rPr/{_W}vertAlign[@{_W}val='superscript']") is not None
            texts[0].text = "^" * is_raised + texts[0].text
    return etree.tostring(root)
