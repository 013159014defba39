"""Resolves `name[:subset][#N]` to files. The name is a file, a glob, a folder, a zip archive or a hub id."""

import glob
import re
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeVar

from longspan.dataset.formats.documents import DOCUMENTS, TEXT
from longspan.dataset.formats.files import COMPRESSED, File, is_hidden
from longspan.dataset.formats.read import SUFFIXES, check_format, check_inside
from longspan.dataset.formats.workbooks import WORKBOOKS, sheets_of
from longspan.dataset.reading.attached import name_files
from longspan.dataset.reading.columns import Columns
from longspan.dataset.sources.code_base import CODE, files_to_join, is_joined
from longspan.dataset.sources.hub import SPLITS, hub_files, is_described
from longspan.dataset.visuals.media import IMAGES, VIDEOS
from longspan.options.schema import DatasetOptions
from longspan.utils.errors import Refused, first_line
from longspan.utils.files import user_path
from longspan.utils.notices import notify
from longspan.utils.text import counted, some

_HUB_ID = re.compile(r"[\w][\w.-]*(/[\w][\w.-]*)?")
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(chain(*SPLITS.values()))})(?:ing|uation|set|data)?(?![a-z])")
_SPLIT_TITLE = re.compile(rf"{_SPLIT_WORD.pattern}[ _-]*(set|data|rows|questions|[0-9]*)")
_ABOUT = ("readme", "license")
_METADATA = ("state.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")

Part = TypeVar("Part")


class Name(NamedTuple):
    place: str  # an absolute path or pattern, or a hub id
    subset: str | None
    sample: int | None  # the N of `#N`: how many records to take

    def __str__(self) -> str:
        return (
            f"{self.place}{f':{self.subset}' if self.subset else ''}{'' if self.sample is None else f'#{self.sample}'}"
        )


def parse_name(name: str) -> Name:
    """Split `name[:subset][#N]` into its parts. A file's name may contain : or #, so the longest existing path wins."""
    readings = [Name(name, None, None)]
    if sampled := re.fullmatch(r"(.+)#([0-9]{1,18})", name, re.DOTALL):
        readings.append(Name(sampled[1], None, int(sampled[2])))
    if divided := re.fullmatch(r"(.{2,}):([^:/\\]+)", readings[-1].place, re.DOTALL):
        readings.append(Name(divided[1], divided[2], readings[-1].sample))
    for reading in readings:
        if _matches(path := user_path(reading.place)):
            if reading.subset and not (path.is_dir() or path.suffix.lower() in WORKBOOKS):
                raise Refused(f"{path} is not a data set's folder, so it has no subset {reading.subset}. Leave it out.")
            here = glob.escape(str(Path.cwd())) if not path.exists() else Path.cwd()
            return reading._replace(place=str(Path(here, path)))
    last = readings[-1]
    if not _HUB_ID.fullmatch(last.place) or Path(last.place).suffix.lower() in (*SUFFIXES, *COMPRESSED, ".zip"):
        raise Refused(f"The data file {last.place} does not exist. Give a file, a folder, a pattern or a hub id.")
    return last


def locate(name: str) -> str:
    """Return the source's name with any local path made absolute. A missing file is refused."""
    return str(parse_name(name))


def find_files(name: Name, split: str, options: DatasetOptions) -> list[File]:
    """Return a source's files.

    `split` is "train" or "validation". It selects among the files of a folder, an archive or a hub data set. Files that
    the user named are always taken.
    """
    if is_joined(name.place, options):
        return files_to_join(name.place, _matches(Path(name.place)))
    sheet = name.subset if Path(name.place).is_file() else None
    return [each for file in _files(name, split, options) for each in _sheets(file, sheet, split, options)]


def _files(name: Name, split: str, options: DatasetOptions) -> list[File]:
    path = Path(name.place)
    if _is_for_hub_client(name):
        found = hub_files(name.place, name.subset, split, options.use_hf)
        return [file for each in found for file in _unpacked(each, split, options)]
    found = []
    for match in _matches(path):
        if not match.is_dir():
            if not match.is_file():
                raise Refused(f"{match} is not a regular file, and data is read more than once. Save it to a file.")
            found += _unpacked(File(match, str(match)), split, options)
        elif match == path or "**" not in name.place:  # a ** pattern already lists the folder's files
            inside = sorted(_walk(match, frozenset()))
            files = [file for x in inside for file in _members(File(x, str(x)))]
            found += check_inside(_data_among(files, str(match), split, options), match)
    return found


def check_files(names: Sequence[str], split: str, options: DatasetOptions) -> None:
    """Refuse a local file that is missing or in a format that is not read. It downloads and tokenises nothing."""
    for name in map(parse_name, names):
        if not (is_joined(name.place, options) or _is_for_hub_client(name)):
            for file in find_files(name, split, options):
                check_format(file)


def _is_for_hub_client(name: Name) -> bool:
    """Whether `hub.py` finds the files: for a hub id, or a folder with a subset or a card that lists its files."""
    path = Path(name.place)
    return not path.is_absolute() or (path.is_dir() and bool(name.subset or is_described(path)))


def _matches(path: Path) -> list[Path]:
    if path.exists():
        return [path]
    is_pattern = re.search(r"[*?\[]", str(path))
    return sorted(map(Path, glob.glob(str(path), recursive=True))) if is_pattern else []  # noqa: PTH207


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Yield the folder's files, following links but not link cycles. Broken links are yielded too, to be reported."""
    if (real := folder.resolve()) not in above:
        for path in (x for x in folder.iterdir() if not is_hidden(PurePosixPath(x.name))):
            if path.is_dir():
                yield from _walk(path, above | {real})
            elif path.is_file() or not path.exists():
                yield path


def _unpacked(file: File, split: str, options: DatasetOptions) -> list[File]:
    return _data_among(_members(file), file.name, split, options) if file.suffix == ".zip" else [file]


def _sheets(file: File, named: str | None, split: str, options: DatasetOptions) -> list[File]:
    """Return a workbook's sheets that have rows of `split`, each as a file. Any other file is returned alone."""
    if file.suffix not in WORKBOOKS:
        return [file]
    sheets, is_known = sheets_of(file), Columns(options.columns).is_known
    if named and named not in sheets:
        raise Refused(f"{file.name} has no visible sheet {named} with rows. It has {some([*sheets], 20) or 'none'}.")
    known = {title: sheet.header(is_known)[1] for title, sheet in sheets.items()}
    titles = [title for title in sheets if known[title] == max(known.values())]
    if not named and (unread := [x for x in sheets if x not in titles and sheets[x].has_questions()]):
        raise Refused(
            f"The sheet {unread[0]} of {file.name} has questions, but not the column names of the sheet {titles[0]}, "
            "so they would not be trained on. Give both the same headings, or name the sheets to read: "
            f"'{file.name}:{titles[0]}'."
        )
    labels = [x.lower() if _SPLIT_TITLE.fullmatch(x.lower()) else "" for x in titles]
    labels = labels if all(labels) else [""] * len(labels)  # sheets called "Leases" and "Test" are not splits
    titles = [named] if named else _of_split(titles, labels, split, file.name) if len(titles) > 1 else titles
    if not named and (left := [title for title in sheets if title not in titles]):
        notify(f"Left out {counted(len(left), 'sheet')} of {file.name} (no {split} rows): {some(left)}.")
    return [replace(file, sheet=title) for title in titles] or [file]


def _members(file: File) -> list[File]:
    if file.suffix != ".zip":
        return [file]
    try:
        with zipfile.ZipFile(file.path) as archive:
            entries = [x for x in archive.infolist() if not x.is_dir() and not is_hidden(PurePosixPath(x.filename))]
    except zipfile.BadZipFile as error:
        raise Refused(f"{file.name} is damaged or cut short ({first_line(error)}). Copy it again.") from error
    if any(entry.flag_bits & 1 for entry in entries):
        raise Refused(f"{file.name} is encrypted. Unpack it.")
    return [File(file.path, f"{file.name}/{name}", name) for name in sorted(entry.filename for entry in entries)]


def _data_among(files: Sequence[File], folder: str, split: str, options: DatasetOptions) -> list[File]:
    """Select the data files of `split` among the files of a folder or archive. Notices name the files left out."""

    def leave_out(among: Sequence[File], kept: list[File], why: str) -> list[File]:
        staying = set(kept)
        if left := [file.name.removeprefix(folder).lstrip("/\\") for file in among if file not in staying]:
            notify(f"Left out {counted(len(left), 'file')} of {folder} ({why}): {some(left)}.")
        return kept

    if any(Path(file.name).name == "state.json" for file in files):  # `datasets` saves its `map` caches here
        files = leave_out(files, [x for x in files if not Path(x.name).match("cache-*.arrow")], "a cache")
    files = [file for file in files if Path(file.name).name not in _METADATA]
    if any(file.suffix in SUFFIXES and file.suffix not in DOCUMENTS for file in files):
        files = [file for file in files if file.suffix not in IMAGES + VIDEOS]  # they are read where rows name them
    readable = leave_out(files, [file for file in files if file.suffix in SUFFIXES], "not a data format")
    are_documents = all(file.suffix in DOCUMENTS for file in readable)
    about = {x for x in readable if Path(x.name).stem.lower() in _ABOUT and x.suffix in TEXT}
    # A code base has .md and .json files too. So a folder counts as one only if its source files outnumber its readable
    # files, and no file looks like rows of data.
    code = sum(file.suffix in CODE for file in files)
    has_rows = any(
        file.suffix not in (*DOCUMENTS, ".json") or _SPLIT_WORD.search(Path(file.name).stem) for file in readable
    )
    if code > sum(x.suffix in (*TEXT, ".json") for x in readable) - len(about) and not has_rows:
        raise Refused(
            f"{folder} is a code base ({counted(code, 'source file')}). Make it one document with --join_files true, "
            "or name files by a pattern: '**/*.py'."
        )
    if not readable:
        raise Refused(
            f"{folder} holds no data files ({', '.join(SUFFIXES)}). Name other files by a pattern: '**/*.py'."
        )
    if are_documents:  # a text file with the name of a PDF or Word file is that document, already converted
        texts = {PurePosixPath(file.name).with_suffix("") for file in readable if file.suffix in TEXT}
        kept = [x for x in readable if x.suffix in TEXT or PurePosixPath(x.name).with_suffix("") not in texts]
        readable = leave_out(readable, kept, "also there as text")
    else:
        readable = leave_out(readable, [file for file in readable if file not in about], "about the data")
        rows = [file for file in readable if file.suffix not in DOCUMENTS]
        if rows != readable and name_files([y for x in rows for y in _sheets(x, None, split, options)], options):
            readable = rows  # the documents are read where the rows name them
        kept = [file for file in readable if file.suffix in TEXT or file.suffix not in DOCUMENTS]
        readable = leave_out(readable, kept, "documents that no row names")
    # The word "test" in a document's file name, or in a code base's folder name, need not mean a split.
    paths = [PurePosixPath(file.name.removeprefix(folder).lower().lstrip("/")) for file in readable]
    labels = [str(path.parent if are_documents else path) for path in paths]
    return leave_out(readable, _of_split(readable, labels, split, folder, are_documents), f"not its {split} split")


def _of_split(parts: list[Part], labels: list[str], split: str, whole: str, are_documents: bool = False) -> list[Part]:
    """Return the files or sheets of `whole` that belong to `split`, going by words such as "test" in their `labels`."""
    words = [set(_SPLIT_WORD.findall(label)) for label in labels]
    has_train = any("train" in each for each in words)
    if split != "train" and has_train and all(each <= {"train"} for each in words):
        raise Refused(f"{whole} has no validation or test files. Name a file, or use --split_dataset_ratio.")
    if all(each == words[0] for each in words) or (are_documents and not has_train):
        return parts
    if split == "train":
        # If there are both train and test files, skip a file such as all.jsonl, which may hold the test rows too.
        is_divided = has_train and any(each - {"train"} for each in words)
        return [x for x, each in zip(parts, words, strict=True) if "train" in each or not (each or is_divided)]
    word = next((word for word in SPLITS[split] if any(word in each for each in words)), "")
    return [x for x, each in zip(parts, words, strict=True) if word in each]
