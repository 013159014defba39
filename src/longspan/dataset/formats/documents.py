"""Reads a file as one document: text as it is, and PDF, Word and HTML as Markdown."""

import gzip
import hashlib
import os
import zlib
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from longspan.batch.row import BadRow
from longspan.dataset.converters import guard
from longspan.dataset.formats import files
from longspan.dataset.formats.files import File, check_text
from longspan.dataset.visuals.media import IMAGES, VIDEOS
from longspan.options.images import ViewOptions

TEXT, WEB = (".txt", ".md", ".markdown"), (".html", ".htm", ".xhtml")
PRINTED = (".pdf", ".docx", ".doc", ".odt", ".rtf", ".epub")
DOCUMENTS = TEXT + WEB + PRINTED

_LIBRARIES = ("pypdfium2", "firecrawl-anydoc", "python-calamine", "markdownify", "beautifulsoup4", "lxml")


def is_shown(path: Path, options: ViewOptions) -> bool:
    """Whether the model sees this file as images or as a video, and not as text."""
    return path.suffix.lower() in (*IMAGES, *VIDEOS, *([".pdf"] if options.read_pdf == "pages" else []))


def document_text(file: File, legacy: str | None, kept_in: Path | None = None) -> str:
    """Return the file's text, or raise `BadRow`. `legacy` is the encoding of text that is not Unicode.

    The Markdown of a converted file is kept in the folder `kept_in`, so that no later command converts it again.
    """
    if file.suffix in IMAGES + VIDEOS:
        raise BadRow("is a picture, and text is needed here. To ask about a picture, name it in a sheet of questions")
    if file.suffix in WEB + PRINTED:
        with file.binary() as stream:
            text = _converted(stream.read(guard.LARGEST_FILE + 1), file.suffix, legacy, kept_in)
    else:
        with file.text(legacy) as opened:
            text = opened.read(files.LONGEST_ROW + 1)
    if len(text) > files.LONGEST_ROW:
        raise BadRow(f"is over the limit of {files.LONGEST_ROW:,} characters for one row. Divide it")
    return check_text(text)


def under_names(documents: Sequence[tuple[Path, str]]) -> str:
    """Join documents into one text, each under its file's name. A single document gets no name, nor do pictures.

    Training and `infer` both use this, so the model sees the same form in both.
    """
    if len(documents) == 1 or all(path.suffix.lower() in IMAGES + VIDEOS for path, _ in documents):
        return "".join(text for _, text in documents)
    names, root = Counter(path.name for path, _ in documents), os.path.commonpath([x.parent for x, _ in documents])
    return "\n\n".join(
        f"# {path.name if names[path.name] == 1 else path.relative_to(root).as_posix()}\n\n{text.strip()}"
        for path, text in documents
    )


@cache
def converters_identity() -> str:
    """Return a hash of the converters' code and their libraries' versions, either of which can change the text."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(guard.__file__).parent.glob("*.py"))))
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            digest.update(version(library).encode())
    return digest.hexdigest()


@lru_cache(maxsize=1)  # a chat asks about the same file again and again
def _converted(content: bytes, suffix: str, legacy: str | None, kept_in: Path | None) -> str:
    if not kept_in:
        return _markdown(content, suffix, legacy)
    kept = kept_in / hashlib.sha256(f"{converters_identity()} {suffix} {legacy}".encode() + content).hexdigest()[:32]
    with suppress(OSError, EOFError, zlib.error):  # gzip's checksum reveals a damaged or half-written copy
        os.utime(kept)
        if text := gzip.decompress(kept.read_bytes()).decode():
            return text
    text = _markdown(content, suffix, legacy)
    with suppress(OSError):
        kept_in.mkdir(mode=0o700, parents=True, exist_ok=True)  # documents may be private
        kept.write_bytes(gzip.compress(text.encode(), 1))
    return text


def _markdown(content: bytes, suffix: str, legacy: str | None) -> str:
    if suffix in WEB:
        return guard.convert("html:read_html", content, legacy).strip()
    if suffix == ".pdf" or b"%PDF-" in content[:1024]:
        return guard.convert("pdf:read_pdf", content)
    if not (text := guard.convert("word:read_word", content, suffix).strip()):
        raise BadRow("has no text. If its pages are pictures, turn them into text by OCR")
    return text
