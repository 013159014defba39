"""`--join_files`: joins the files of a folder or pattern into one long document, each headed by its path."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from pathspec import GitIgnoreSpec

from longspan.batch.row import BadRow
from longspan.dataset.formats import files
from longspan.dataset.formats.documents import PRINTED, document_text
from longspan.dataset.formats.files import File, Record, check_text
from longspan.dataset.validation.draw import drawn
from longspan.options.data import DataOptions
from longspan.options.schema import DatasetOptions, HubOptions
from longspan.utils.errors import Refused
from longspan.utils.notices import notify
from longspan.utils.text import counted, some

CODE = (
    *(".py", ".ipynb", ".js", ".jsx", ".ts", ".tsx", ".c", ".h", ".cc", ".cpp", ".hpp", ".cu", ".rs", ".go", ".java"),
    *(".kt", ".scala", ".cs", ".swift", ".rb", ".php", ".lua", ".sh", ".sql", ".r", ".jl", ".hs", ".ml", ".vue"),
)
HELD_OUT = 2  # a code base's training files count as its question 1, and its held-out files as its question 2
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


class CodeBase(str):
    """The files' text, each under its path. It also keeps the files apart, for `code_rows.py` to cut between them."""

    name: str
    files: Sequence[tuple[str, str]]  # each file's path and text
    held_out: "CodeBase | None"  # the files that --split_dataset_ratio holds out. They are not among `files`

    @classmethod
    def of(cls, name: str, files: Sequence[tuple[str, str]], held_out: "CodeBase | None" = None) -> "CodeBase":
        code = cls("\n".join(f"{path}\n{text}" for path, text in files))
        code.name, code.files, code.held_out = name, files, held_out
        return code


def joined_record(place: str, found: Sequence[File], options: DatasetOptions) -> Record:
    root, texts, size, unread = _root(place), [], 0, []
    for file in found:
        path = file.path.relative_to(root).as_posix()
        if (text := _text_of(file, path, options.dataset_encoding)) is None:
            unread.append(path)
            continue
        texts.append((path, text))
        if (size := size + len(path) + len(text)) > files.LONGEST_ROW:
            raise files.too_long(place)
    if unread:
        notify(
            f"Left out {counted(len(unread), 'file')} of {place} that is not readable text (see --dataset_encoding): "
            f"{some(unread)}."
        )
    if not texts:
        raise Refused(f"{place} has no text files to join. Check the path.")
    notify(f"Joined {counted(len(texts), 'file')} of {place} into one document.")
    name, held = root.resolve().name, _held_out(texts, options)
    held_out = CodeBase.of(name, [texts[at] for at in sorted(held)]) if held else None
    code = CodeBase.of(name, [each for at, each in enumerate(texts) if at not in held], held_out)
    return Record(0, size, lambda: {"text": code})


def _held_out(texts: Sequence[tuple[str, str]], options: DatasetOptions) -> set[int]:
    """Choose whole files for validation, with about `split_dataset_ratio` of the text. Equal files stay together."""
    numbers = {text: at for at, text in enumerate(dict.fromkeys(text for _, text in texts))}
    if not options.split_dataset_ratio or len(numbers) < 2:
        return set()
    sizes = [len(text) for text in numbers]
    chosen = set(drawn(sizes, max(1, int(sum(sizes) * options.split_dataset_ratio)), options.seed_of_data))
    return {at for at, (_, text) in enumerate(texts) if numbers[text] in chosen}


def _text_of(file: File, path: str, legacy: str | None) -> str | None:
    """Return the file's text, ending in one line break, or None if it is not a text file."""
    if file.suffix in PRINTED:
        with suppress(BadRow):
            return document_text(file, legacy) + "\n"
        return None
    with file.raw() as stream:
        start = stream.read(_SNIFFED)
    if b"\0" in start and not start.startswith((b"\xff\xfe", b"\xfe\xff")):
        return None
    try:
        with file.text(legacy) as text:
            check_text(path)
            return check_text(text.read(files.LONGEST_ROW + 1).rstrip("\n") + "\n")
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
