"""Keeps uploaded files and folders under --ui_dir, and finds their place among the form's data sets."""

import filecmp
import hashlib
import re
import secrets
import shutil
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from longspan.dataset.formats.documents import DOCUMENTS
from longspan.dataset.formats.files import is_hidden
from longspan.dataset.formats.read import SUFFIXES
from longspan.dataset.reading.attached import name_files
from longspan.dataset.sources.find import find_files, parse_name
from longspan.dataset.visuals.media import IMAGES, VIDEOS
from longspan.options.schema import DatasetOptions
from longspan.utils.errors import Refused, paths_checked
from longspan.utils.files import user_path
from longspan.utils.notices import collected

_COUNT = re.compile("#[0-9]+$")  # the number of rows to take from a data set


class Upload(NamedTuple):
    name: PurePosixPath  # its name on the user's computer. If a folder was chosen, it begins with that folder's name
    path: Path  # Gradio's copy

    @property
    def is_document(self) -> bool:
        return self.name.suffix.lower() in DOCUMENTS + IMAGES + VIDEOS


@dataclass(frozen=True)
class Uploads:
    folder: Path

    def keep(self, files: Sequence[Upload]) -> str:
        """Copy one file, or several as one folder, and return the copy's path.

        Gradio's copies are deleted when the server ends, but a resumed run must read its data again. The copy is in a
        folder that is named after a hash of the content, so uploading the same again gives the same path.
        """
        if len(files) > 1 and len(files[0].name.parts) == 1:
            first = min(files, key=lambda file: (file.is_document, file.name))  # the sheet, if there is one
            files = [file._replace(name=f"{first.name.stem}-and-others" / file.name) for file in files]
        if len({file.name.parts[:1] for file in files}) != 1 or not all(map(_has_plain_name, files)):
            raise Refused("Nothing was uploaded. Choose a file, or a folder that has files.")
        with paths_checked():
            folder, top = self.folder / _digest(files)[:16], files[0].name.parts[0]
            if not (folder / top).exists():
                partial = folder / f".partial-{secrets.token_hex(4)}"
                try:
                    for file in files:
                        (partial / file.name).parent.mkdir(parents=True, exist_ok=True)
                        shutil.copy(file.path, partial / file.name)
                    (partial / top).replace(folder / top)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
        return str(folder / top)

    def holds(self, name: str) -> bool:
        return Path(name).parent.parent == self.folder

    def added(self, listed: list[str], upload: str) -> list[str]:
        """Return the data sets `listed` with `upload` added.

        An earlier upload with the same name or content is replaced instead. Its #N suffix is kept.
        """
        new = Path(upload)

        def renewed(line: str) -> str:
            old = Path(_COUNT.sub("", line))
            is_same = self.holds(line) and (old.parent == new.parent or old.name == new.name)
            return upload + "".join(_COUNT.findall(line)) if is_same else line

        lines = list(map(renewed, listed))
        return lines if upload in (_COUNT.sub("", line) for line in lines) or upload in lines else [*lines, upload]

    def once_each(self, listed: Sequence[str]) -> tuple[list[str], list[str]]:
        """Return the data sets to use, and those that only repeat one of them. A typed path wins over its upload."""
        alike, repeats = defaultdict[object, list[str]](list), set[int]()
        for at, line in sorted(enumerate(listed), key=lambda each: self.holds(each[1])):
            with suppress(OSError, ValueError):  # a hub id, a pattern or a mistyped path
                path = _path(line)
                earlier = alike[path.resolve().name if path.is_dir() else path.stat().st_size]
                if any(self._repeats(line, other) for other in earlier):
                    repeats.add(at)
                else:
                    earlier.append(line)
        return [x for at, x in enumerate(listed) if at not in repeats], [listed[at] for at in sorted(repeats)]

    def _repeats(self, line: str, earlier: str) -> bool:
        new, old = _path(line), _path(earlier)
        if not self.holds(line):  # two equal sheets in different folders may name different documents
            return new.samefile(old) and _COUNT.findall(line) == _COUNT.findall(earlier)
        if not new.is_dir():
            return filecmp.cmp(new, old, shallow=False)
        return (names := _listing(new)) == _listing(old) and not any(filecmp.cmpfiles(new, old, names, False)[1:])

    def documents_among(self, listed: Sequence[str]) -> str | None:
        """The uploaded folder in `listed` that has only documents, if the rows of another data set name documents."""
        folders = [x for x in listed if self.holds(x) and Path(x).is_dir() and _has_only_documents(Path(x))]
        if len(folders) != 1:
            return None
        options = DatasetOptions(media_dir=folders[0])
        for line in listed:
            with suppress(Refused, OSError), collected():  # Check reports what is wrong with a file
                if _path(line).is_file() and name_files(find_files(parse_name(line), "train", options), options):
                    return folders[0]
        return None


def _has_plain_name(file: Upload) -> bool:
    name = file.name
    return bool(name.parts) and not name.is_absolute() and ".." not in name.parts and "\0" not in str(name)


def _digest(files: Sequence[Upload]) -> str:
    """A hash of a file's content, or of a folder's content and of the names inside it."""
    found = []
    for file in sorted(files):
        with file.path.open("rb") as stream:
            found.append((file.name.parts[1:], hashlib.file_digest(stream, "sha256").hexdigest()))
    return hashlib.sha256(ascii(found).encode()).hexdigest() if found[0][0] else found[0][1]


def _path(line: str) -> Path:
    return user_path(_COUNT.sub("", line))


def _listing(folder: Path) -> dict[Path, int]:
    sizes = ((path.relative_to(folder), path.stat().st_size) for path in folder.rglob("*") if path.is_file())
    return {name: size for name, size in sizes if not is_hidden(name)}


def _has_only_documents(folder: Path) -> bool:
    """Whether the folder has no file of rows. Stray files, such as Windows' Thumbs.db, do not count."""
    return (set(SUFFIXES) - set(DOCUMENTS)).isdisjoint(name.suffix.lower() for name in _listing(folder))
