"""What an image or a video in a row refers to, and the tag that stands for it in a message.

A tag is made from the file's content. So whatever compares or hashes messages tells two images apart, and takes a
renamed copy for the same image. Its characters are from Unicode's private use area, where no template finds a word.
"""

import hashlib
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from longspan.batch.visual import Kind
from longspan.dataset.formats.files import File

IMAGES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
VIDEOS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")
TAG = re.compile("[\ue010\ue011][\ue020-\ue02f]{24}")
_OPENINGS: dict[Kind, str] = {"image": "\ue010", "video": "\ue011"}


class Media(NamedTuple):
    """An image, one page of a PDF or a TIFF file, or a video."""

    kind: Kind
    path: str
    content: str  # the file's SHA-256
    page: int = 0  # counted from 1; 0 if the file has no pages

    @property
    def tag(self) -> str:
        digits = hashlib.sha256(f"{self.content} {self.page}".encode()).hexdigest()[:24]
        return _OPENINGS[self.kind] + "".join(chr(0xE020 + int(digit, 16)) for digit in digits)

    @property
    def is_embedded(self) -> bool:
        """Whether it came inside a data file. `path` is then a copy in the cache, which is named by its hash."""
        return Path(self.path).name == self.content[:32]

    @property
    def name(self) -> str:
        name = f"an embedded {self.kind}" if self.is_embedded else Path(self.path).name
        return f"{name}, page {self.page}" if self.page else name


def media_in(text: str, known: Mapping[str, Media]) -> list[Media]:
    return [known[tag] for tag in TAG.findall(text) if tag in known] if known else []


def as_parts(text: str, known: Mapping[str, Media]) -> list[dict[str, str]]:
    """Return a message's content in the form that a vision model's chat template takes."""
    parts, done = list[dict[str, str]](), 0
    for found in (found for found in TAG.finditer(text) if found[0] in known):
        parts += [{"type": "text", "text": text[done : found.start()]}, {"type": known[found[0]].kind}]
        done = found.end()
    parts.append({"type": "text", "text": text[done:]})
    return [part for part in parts if part.get("text") != ""]


def readable(text: str) -> str:
    """Write each tag as `<image>` or `<video>`."""
    return TAG.sub(lambda tag: "<image>" if tag[0][0] == _OPENINGS["image"] else "<video>", text)


def is_pages(text: str) -> bool:
    """Whether the text ends with a tag, as a document of pages does."""
    return bool(TAG.fullmatch(text[-25:]))


def followed_by(document: str, text: str) -> str:
    """Join a document and what follows it: by a blank line, or after pages directly, as chat templates expect."""
    return document + text if is_pages(document) else f"{document}\n\n{text}"


def content_hash(path: Path) -> str:
    """The file's SHA-256. The file is read again only if it has been touched."""
    found = path.stat()
    return _hash(path, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


@lru_cache(2**16)
def _hash(path: Path, *_: int) -> str:
    with File(path, str(path)).raw() as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
