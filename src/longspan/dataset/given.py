"""Converts two kinds of input into option values: a system prompt given as a file, and rows given in Python."""

import base64
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Mapping, Sized
from datetime import date, time
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image

from longspan.dataset.cache_folder import ROWS, cache_folder
from longspan.dataset.formats.read import read_text
from longspan.dataset.reading import keys
from longspan.dataset.reading.values import plain_name
from longspan.dataset.visuals.images import as_data_url
from longspan.options.data import DataOptions
from longspan.utils.errors import Refused, first_line
from longspan.utils.files import user_path

Options = TypeVar("Options", bound=DataOptions)

_WITH_IMAGES = {*keys.IMAGES, *keys.VIDEOS, *keys.TURNS, *keys.PAIRED, "prompt"}


def with_system_text(options: Options) -> Options:
    """If `system` names a .txt file, replace it by the file's text, so that checkpoints record the text."""
    name = options.system or ""
    if not name.lower().endswith(".txt") or (len(name.split()) > 1 and not os.path.isfile(user_path(name))):  # noqa: PTH113
        return options
    return options.updated(system=read_text(name, options.dataset_encoding).rstrip("\n"))


def with_rows_saved(given: dict[str, Any]) -> dict[str, Any]:
    """Save any `datasets.Dataset` or list of rows in the options as a file in the cache, and put in its path.

    Other ranks and resumed runs can read a file, but not this process's Python objects.
    """
    saved = dict(given)
    for flag in given.keys() & {"dataset", "val_dataset"}:
        value = given[flag]
        if value is None or isinstance(value, str | os.PathLike):
            continue
        is_several = isinstance(value, list | tuple) and not any(isinstance(each, Mapping) for each in value)
        saved[flag] = [
            each if isinstance(each, str | os.PathLike) else _save(each, flag, given.get("dataset_cache_dir"))
            for each in (value if is_several else [value])
        ]
    return saved


def _save(rows: Any, flag: str, cache: str | None) -> Path:
    """Write the rows to a JSONL file that is named by a hash of its content, and return its path."""
    if isinstance(rows, Mapping):
        raise Refused(
            f"`{flag}` is a dictionary of {', '.join(map(str, rows))[:80]}. Give one split, or a list of rows."
        )
    if not (isinstance(rows, Iterable) and isinstance(rows, Sized)):
        raise Refused(f"`{flag}` cannot be a {type(rows).__name__}. Give paths, a datasets.Dataset or a list of rows.")
    folder, digest, is_table = cache_folder(cache) / ROWS, hashlib.sha256(), not isinstance(rows, list | tuple)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # rows may be private
        with tempfile.TemporaryDirectory(dir=folder) as scratch, (partial := Path(scratch, "rows")).open("wb") as file:
            for number, row in enumerate(rows, 1):
                line = _line(_without_nulls(row) if is_table else row, f"Row {number} of `{flag}`")
                digest.update(line)
                file.write(line)
            file.close()
            if not (path := folder / f"{digest.hexdigest()[:32]}.jsonl").exists():  # a run may be reading it
                partial.replace(path)
        path.touch()  # it expires 30 days after its last use
    except OSError as error:
        raise Refused(f"Cannot save the rows in {folder}: {error.strerror}. Name another dataset_cache_dir.") from error
    return path


def _line(row: Any, place: str) -> bytes:
    if not isinstance(row, Mapping):
        raise Refused(f'{place} is a {type(row).__name__}. Give dictionaries, such as {{"text": ...}}.')
    try:
        shown = {key: _with_images(x) for key, x in row.items() if plain_name(str(key)) in _WITH_IMAGES}
        return json.dumps(dict(row) | shown, default=_as_json).encode() + b"\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise Refused(
            f"{place} holds something other than text, numbers and lists ({first_line(error)}). "
            "Remove that column, or if it has images call it `images`."
        ) from error


def _with_images(value: Any) -> Any:
    """Write each image in the value as a `data:` URL. `datasets` gives a PIL image, or else the bytes of its file."""
    if isinstance(value, Image.Image):
        return {"url": as_data_url(value)}
    if isinstance(value, dict) and isinstance(content := value.get("bytes"), bytes):
        return {"url": f"data:;base64,{base64.b64encode(content).decode()}"}
    if isinstance(value, dict):
        return {key: _with_images(each) for key, each in value.items()}
    return list(map(_with_images, value)) if isinstance(value, list) else value


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, date | time | Decimal):
        return str(value)
    raise TypeError(f"it has a {type(value).__name__}")


def _without_nulls(row: Any) -> Any:
    """Remove null keys from nested objects. A table adds them, to give all objects in a column the same keys."""

    def inner(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: inner(each) for key, each in value.items() if each is not None}
        return [inner(each) for each in value] if isinstance(value, list) else value

    return {key: inner(value) for key, value in row.items()} if isinstance(row, Mapping) else row
