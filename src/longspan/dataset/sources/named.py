"""Finds and reads the documents that rows name, and never a file outside the allowed folder.

A data set may come from a stranger. If its rows could name any path, they could put the user's keys or private letters
into a model that is later published.
"""

import hashlib
import os
import re
import tempfile
import unicodedata
from collections import defaultdict
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath

from longspan.batch.row import BadRow
from longspan.dataset.cache_folder import CONVERTED, EMBEDDED, cache_folder
from longspan.dataset.formats.documents import document_text, is_shown
from longspan.dataset.formats.files import File, is_hidden
from longspan.dataset.formats.read import check_is_document
from longspan.dataset.visuals.images import media_of
from longspan.dataset.visuals.media import Media
from longspan.options.data import DataOptions
from longspan.options.schema import DatasetOptions
from longspan.utils.errors import Refused
from longspan.utils.files import user_path
from longspan.utils.text import did_you_mean, some

_HELD = 16  # the texts of this many documents stay in RAM. Others are read again, from the cache if they were converted
_ELSEWHERE = "name the folder that holds the documents with --media_dir"


class Missing(BadRow):
    """No file has the name."""


def allowed_folder(data: File, options: DataOptions) -> Path | None:
    """Return the folder in which the rows of `data` may name files, or None if there is no safe one."""
    if options.media_dir:
        return user_path(options.media_dir).resolve()
    folder = data.path.parent.resolve()
    return None if data.member or Path.home().resolve().is_relative_to(folder) else folder


class DocumentFolder:
    """The documents below one folder. Every `BadRow` from here continues the words "names X, which"."""

    def __init__(self, root: Path | None, options: DatasetOptions) -> None:
        self.root, self.options = root, options
        self.found: dict[str, Path | None] = {}  # each name that was looked up, and its file if it has one
        self.media: dict[str, Media] = {}  # what each tag that was given out stands for
        self._tags: dict[tuple[Path, bool], str] = {}
        self._digests: dict[Path, str] = {}
        self._unreadable: dict[Path, str] = {}  # so that a bad file with 1,000 questions is tried once
        self._text = lru_cache(_HELD)(self._read)

    def find(self, name: str) -> Path:
        if not (path := self.found.setdefault(name, None)):
            self.found[name] = path = self._look_up(name)
        return path

    def has(self, name: str) -> bool:
        return self.version(name) is not None

    def tags(self, path: Path, is_video: bool = False) -> str:
        """Return the tag of an image or a video, or the tags of all pages of a PDF or a TIFF file."""
        if (path, is_video) not in self._tags:
            found = media_of(path, is_video)
            self.media |= {media.tag: media for media in found}
            self._digests[path], self._tags[path, is_video] = found[0].content, "".join(media.tag for media in found)
        return self._tags[path, is_video]

    def keep(self, content: bytes) -> Path:
        """Save an image or a video that is embedded in a data file, so that a step can read it by itself."""
        folder = cache_folder(self.options.dataset_cache_dir) / EMBEDDED
        path = folder / (digest := hashlib.sha256(content).hexdigest())[:32]
        try:
            if not (path.exists() and _digest(path) == digest):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # images may be private
                with tempfile.TemporaryDirectory(dir=folder) as scratch:
                    (partial := Path(scratch, "image")).write_bytes(content)
                    partial.replace(path)
            path.touch()  # it expires 30 days after its last use
        except OSError as error:
            raise Refused(
                f"Cannot save images in {folder}: {error.strerror}. Name another --dataset_cache_dir."
            ) from error
        return path

    def text(self, path: Path) -> str:
        """Return a document's text, or its tags if the model sees it as images."""
        if path not in self._unreadable:
            try:
                return self._text(path)
            except BadRow as error:
                self._unreadable[path] = str(error)
        raise BadRow(self._unreadable[path])

    def version(self, name: str) -> list[str] | None:
        """Return the path and the content's hash of the file with this name, or None if there is no such file."""
        try:
            path = self.find(name)
        except BadRow:
            return None
        return [str(path), self._digests.get(path) or _digest(path)]

    def _look_up(self, name: str) -> Path:
        if not (root := self.root):
            raise Missing(
                "is not looked for, because the data file is in a zip archive or directly in your home folder. "
                f"Unpack or move it, or {_ELSEWHERE}"
            )
        if re.match(r"\w{2,}://", name):
            raise BadRow("is a web address. Nothing is downloaded: save the file, and give its name")
        written = name.replace("\\", "/")  # as a path is typed on Windows
        if "\0" in name or not (path := Path(os.path.realpath(root / written))).is_relative_to(root):
            raise BadRow(
                f"leads out of {root}. Rows may name only files below that folder: copy it there, or {_ELSEWHERE}"
            )
        if not os.path.isfile(path):  # noqa: PTH113
            path = Path(os.path.realpath(self._by_name(PurePosixPath(_folded(written)))))
        if not path.is_relative_to(root):
            raise BadRow(f"is a link that leads out of {root}. Copy the file there, or {_ELSEWHERE}")
        if is_hidden(path.relative_to(root)):
            raise BadRow("is hidden or in a hidden folder, where secrets are kept. Copy it to a visible name")
        check_is_document(File(path, path.name))
        return path

    def _by_name(self, wanted: PurePosixPath) -> Path:
        """Return the one file whose path ends in `wanted`. The name may lack its extension, and case is ignored."""
        assert self.root
        found = [
            x for x in self._listing.get(wanted.name, ()) if _folded(x.parent.as_posix()).endswith(_folders(wanted))
        ]
        if len(found) > 1:
            paths = some([path.relative_to(self.root).as_posix() for path in found])
            raise BadRow(f"could be any of {paths}. Give the path from {self.root}")
        if not found:
            hint = did_you_mean(wanted.name, [name for name in self._listing if "." in name][:1000], "{}")
            raise Missing(f"is not in {self.root}.{hint} Mend the name, or {_ELSEWHERE}")
        return found[0]

    @cached_property
    def _listing(self) -> dict[str, list[Path]]:
        """The visible files below the folder, by their names with and without extension. No link is followed."""
        listing = defaultdict(list)
        for folder, folders, names in os.walk(str(self.root)):
            folders[:] = sorted(name for name in folders if not is_hidden(Path(name)))
            for path in (Path(folder, name) for name in sorted(names) if not is_hidden(Path(name))):
                for name in {path.name, path.stem} if path.is_file() else ():
                    listing[_folded(name)].append(path)
        return listing

    def _read(self, path: Path) -> str:
        if is_shown(path, self.options):
            return self.tags(path)
        options, before = self.options, self._digests.get(path) or _digest(path)
        self._digests[path], kept_in = before, cache_folder(options.dataset_cache_dir) / CONVERTED
        text = document_text(File(path, str(path)), options.dataset_encoding, kept_in)
        if _digest(path) != before:
            raise Refused(f"{path} changed while it was being read. Run again when it is complete.")
        if not text.strip():
            raise BadRow("is empty. Check that it is the right file")
        return text


def _folders(name: PurePosixPath) -> str:
    return "".join(f"/{part}" for part in name.parent.parts)


def _folded(name: str) -> str:
    """macOS stores é as two characters, and neither it nor Windows tells upper from lower case."""
    return unicodedata.normalize("NFC", name).casefold()


def _digest(path: Path) -> str:
    with File(path, str(path)).raw() as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
