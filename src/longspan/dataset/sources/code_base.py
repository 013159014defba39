"""`--join_files`: a folder or a pattern as one long document, each file under its path."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from pathspec import GitIgnoreSpec

from longspan.batch.row import BadRow
from longspan.dataset.formats import files
from longspan.dataset.formats.encodings import check_text
from longspan.dataset.formats.files import File, Record
from longspan.options.schema import DataOptions, HubOptions
from longspan.utils.errors import Refused
from longspan.utils.text import counted, some

CODE = (
    *(".py", ".ipynb", ".js", ".jsx", ".ts", ".tsx", ".c", ".h", ".cc", ".cpp", ".hpp", ".cu", ".rs", ".go", ".java"),
    *(".kt", ".scala", ".cs", ".swift", ".rb", ".php", ".lua", ".sh", ".sql", ".r", ".jl", ".hs", ".ml", ".vue"),
)
_SNIFFED = 2**13  # bytes in which git too looks for a NUL


def is_joined(place: str, options: HubOptions) -> bool:
    """A single file and a data set on a hub are read as they always are, so that they can be mixed in."""
    return (
        isinstance(options, DataOptions)
        and options.join_files
        and Path(place).is_absolute()
        and not Path(place).is_file()
    )


def files_to_join(place: str, matches: Sequence[Path], notes: list[str]) -> list[File]:
    """Those of `matches`, or in them, that git would not ignore. Hidden files may hold secrets, and stay out too."""
    root, left_out = _root(place), []
    ignores = _Ignores(root)

    def walk(path: Path) -> Iterator[Path]:
        if path != root and (path.name.startswith(".") or path.is_symlink() or ignores.has(path)):
            left_out.append(path.relative_to(root).as_posix())
        elif path.is_dir():
            for inner in path.iterdir():
                yield from walk(inner)
        elif path.is_file():
            yield path

    found = sorted({path for match in matches for path in walk(match)})
    if left_out := sorted(set(left_out) - {".git", ".gitignore"}):
        notes.append(f"Left out of {place} as hidden, linked or in .gitignore: {some(left_out)}.")
    if not found:
        raise Refused(f"{place} has no files to join that are not hidden or in .gitignore. Check the path.")
    return [File(path, str(path)) for path in found]


def joined_record(place: str, found: Sequence[File], legacy: str | None, notes: list[str]) -> Record:
    root, texts, size, unread = _root(place), [], 0, []
    for file in found:
        path = file.path.relative_to(root).as_posix()
        if (text := _text_of(file, path, legacy)) is None:
            unread.append(path)
            continue
        texts.append(text)
        if (size := size + len(text)) > files.LONGEST_ROW:
            raise files.too_long(place)
    if unread:
        notes.append(
            f"Left out {counted(len(unread), 'file')} of {place} that is not UTF-8 text (see --dataset_encoding): "
            f"{some(unread)}."
        )
    if not texts:
        raise Refused(f"{place} has no text files to join. Check the path.")
    notes.append(f"Joined {counted(len(texts), 'file')} of {place} into one document.")
    return Record(0, size, lambda: {"text": "\n".join(texts)})


def _text_of(file: File, path: str, legacy: str | None) -> str | None:
    """Under its path. None if it is no text."""
    with file.raw() as stream:
        start = stream.read(_SNIFFED)
    if b"\0" in start and not start.startswith((b"\xff\xfe", b"\xfe\xff")):
        return None
    try:
        with file.text(legacy) as text:
            return check_text(f"{path}\n{text.read(files.LONGEST_ROW + 1).rstrip(chr(10))}\n")
    except (BadRow, Refused):
        return None


def _root(place: str) -> Path:
    """The folder, or the part of a pattern before its first wildcard."""
    path = Path(place)
    if path.is_dir():
        return path
    literal = (Path(re.sub(r"\[([*?\[])\]", r"\1", str(parent))) for parent in path.parents)  # undo `glob.escape`
    return next(folder for folder in literal if folder.is_dir())


class _Ignores:
    """The rules of each folder's .gitignore, up to the repository's top. A deeper one outranks a higher one."""

    def __init__(self, root: Path) -> None:
        """`root` was asked for, so it is never ignored itself."""
        self._root = root
        self._top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
        self._rules, self.has = cache(self._read), cache(self._has)

    def _has(self, path: Path) -> bool:
        if path == self._root:
            return False
        if self.has(path.parent):
            return True
        for folder in (folder for folder in path.parents if folder.is_relative_to(self._top)):
            relative = path.relative_to(folder).as_posix() + ("/" if path.is_dir() else "")
            if (verdict := self._rules(folder).check_file(relative).include) is not None:
                return verdict
        return False

    def _read(self, folder: Path) -> GitIgnoreSpec:
        lists = [path for path in (folder / ".git/info/exclude", folder / ".gitignore") if path.is_file()]
        lines = [line for path in lists for line in path.read_text("utf-8-sig", "replace").splitlines()]
        try:
            return GitIgnoreSpec.from_lines(lines)
        except ValueError as error:
            raise Refused(f"{lists[-1]} has a line that is no pattern ({error}). Mend it.") from error
