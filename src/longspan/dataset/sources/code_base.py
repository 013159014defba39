"""`--join_files`: joins the files of a folder or pattern into one long document, each headed by its path."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from pathspec import GitIgnoreSpec

from longspan.batch.row import BadRow
from longspan.dataset.formats import files
from longspan.dataset.formats.files import File, Record, check_text
from longspan.options.schema import DataOptions, HubOptions
from longspan.utils.errors import Refused
from longspan.utils.notices import notify
from longspan.utils.text import counted, some

CODE = (
    *(".py", ".ipynb", ".js", ".jsx", ".ts", ".tsx", ".c", ".h", ".cc", ".cpp", ".hpp", ".cu", ".rs", ".go", ".java"),
    *(".kt", ".scala", ".cs", ".swift", ".rb", ".php", ".lua", ".sh", ".sql", ".r", ".jl", ".hs", ".ml", ".vue"),
)
_SNIFFED = 2**13  # a NUL in this many first bytes marks a binary file, as in git


def is_joined(place: str, options: HubOptions) -> bool:
    """Whether `--join_files` applies to this source. Single files and hub data sets are still read as rows."""
    return (
        isinstance(options, DataOptions)
        and options.join_files
        and Path(place).is_absolute()
        and not Path(place).is_file()
    )


def files_to_join(place: str, matches: Sequence[Path]) -> list[File]:
    """List the files in or under `matches`, without links, git-ignored files and hidden files (they may be secret)."""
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
        notify(f"Left out of {place} as hidden, linked or in .gitignore: {some(left_out)}.")
    if not found:
        raise Refused(f"{place} has no files to join that are not hidden or in .gitignore. Check the path.")
    return [File(path, str(path)) for path in found]


def joined_record(place: str, found: Sequence[File], legacy: str | None) -> Record:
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
        notify(
            f"Left out {counted(len(unread), 'file')} of {place} that is not UTF-8 text (see --dataset_encoding): "
            f"{some(unread)}."
        )
    if not texts:
        raise Refused(f"{place} has no text files to join. Check the path.")
    notify(f"Joined {counted(len(texts), 'file')} of {place} into one document.")
    return Record(0, size, lambda: {"text": "\n".join(texts)})


def _text_of(file: File, path: str, legacy: str | None) -> str | None:
    """Return the file's text with its path as the first line, or None if it is not a text file."""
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
    """Return the source's folder. For a pattern, that is the folder before its first wildcard."""
    path = Path(place)
    if path.is_dir():
        return path
    literal = (Path(re.sub(r"\[([*?\[])\]", r"\1", str(parent))) for parent in path.parents)  # undo `glob.escape`
    return next(folder for folder in literal if folder.is_dir())


class _Ignores:
    """The .gitignore rules of every folder up to the repository's top. A deeper folder's rules take precedence."""

    def __init__(self, root: Path) -> None:
        """`root` is the folder that the user named, so it is never ignored itself."""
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
            raise Refused(f"{lists[-1]} has a line that is not a valid pattern ({error}). Mend it.") from error
