"""Tells what a cell holds, however the file format stored it: text, a list, or the name of a picture or file."""

import ast
import json
import re
import reprlib
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from longspan.batch.row import BadRow
from longspan.dataset.formats.json_rows import Number, check_value, parse
from longspan.dataset.visuals.media import IMAGES, VIDEOS

_PREVIEW = 24  # characters
_LONGEST_LITERAL = 2**24  # characters: Python's parser needs far more memory than JSON's
# pandas and `datasets` print a list as NumPy does: without commas, and one inside it as array([...], dtype=object).
_NUMPY = re.compile(
    r"""\barray(?=\(\[)|,\s*+dtype=[^)]{1,20}(?=\))"""
    r"""|(?P<value>'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|[\w.]++|[])}])(?P<gap>\s++(?=[\w'"[{-]))?""",
    re.DOTALL,
)
_OF_EXAMPLES = re.compile(r"""\s*\[\s*\{.{0,200}?['"](role|from|content|question|answer|q)['"]\s*:""", re.DOTALL)
_PARSING = threading.Lock()  # `ast.literal_eval` is not thread-safe in Python 3.11
_MEDIA_KEY = re.compile(
    r"(^|_)(images?|imgs?|pictures?|photos?|screenshots?|videos?|audios?|pixel_values|input_features)"
    r"_?([0-9]*|urls?|uris?|paths?|files?|names?|filenames?|bytes|data|base64|b64|grid_thw|embeds|features)$"
)
_MEDIA_FILE = "png|jpe?g|gif|webp|bmp|tiff?|heic|mp[34]|mov|avi|mkv|webm|wav|flac|ogg|m4a"
_TEXT_FILE = "pdf|docx?|odt|rtf|txt|md|markdown|html?|epub|pptx?|xlsx?|eml"
_SHOWN_FILE = "|".join(suffix[1:] for suffix in IMAGES + VIDEOS)
_MOST_WORDS = 10  # in a file name. A longer text is a sentence that happens to end in a file name
_MOST_WORDS_OF_DOCUMENT = 40  # a contract's file may be named after its date, its kind and both parties


def is_empty(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str | list | dict) and not value)


def is_blank(value: Any) -> bool:
    return is_empty(value) or (isinstance(value, str) and value.isspace())


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value):
        return "".join(part_text(part, what) for part in value)
    if isinstance(value, Number):
        return value.text
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return str(value)
    raise BadRow(f"has no text in {what}. Give a string")


def part_text(part: dict[str, Any], what: str) -> str:
    if (kind := part.get("type", "text")) not in (
        "text",
        "input_text",
        "output_text",
        "summary_text",
        "reasoning_text",
    ):
        raise BadRow(f"has a part of type {kind!r} in {what}. Only text, images and videos are read: remove it")
    return as_text(next((part[key] for key in ("text", "value", "content") if key in part), None), what)


def preview(value: Any) -> str:
    """Return the first few characters of a value, so that a user can recognise the column in a message."""
    if isinstance(value, bool | int | float):
        return json.dumps(value)[:_PREVIEW]
    text = value[:_PREVIEW] if isinstance(value, str) else reprlib.repr(value)[:_PREVIEW]
    return f'"{" ".join(text.split())}{"…" if len(text) == _PREVIEW else ""}"'


def as_structure(value: Any) -> Any:
    """Parse text that spells a list or an object, in JSON or as Python prints it. Return other values unchanged."""
    if not isinstance(value, str) or value.lstrip()[:1] not in ("[", "{"):
        return value
    with suppress(BadRow):
        return parse(value)
    if len(value) < _LONGEST_LITERAL:
        source = _NUMPY.sub(_as_python, value.strip())
        with _PARSING, suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            check_value(literal := ast.literal_eval(source))
            return literal if isinstance(literal, list | dict) else value
    return value


def is_broken_list(value: Any) -> bool:
    """Whether the value is text that starts like a list of messages or questions, but cannot be parsed."""
    return isinstance(value, str) and bool(_OF_EXAMPLES.match(value)) and isinstance(as_structure(value), str)


def _as_python(found: re.Match[str]) -> str:
    if found["value"] == "...":  # NumPy has left out the middle of a long list, so the text must not parse
        return "?"
    return (found["value"] or "") + ("," if found["gap"] else "")


def is_media(key: str, value: Any) -> bool:
    """Whether the key's name or its value refers to a picture, video or sound. A flag like `has_image` does not."""
    if isinstance(value, bool | int | float) or (isinstance(value, str) and _is_number_or_switch(value)):
        return False
    return (bool(_MEDIA_KEY.search(key)) and not is_blank(as_structure(value))) or _names_file(value, _MEDIA_FILE)


def names_file(value: Any) -> bool:
    """Whether the value is only the name of a document's or a picture's file, or a list of such names."""
    return _names_file(value, f"{_TEXT_FILE}|{_SHOWN_FILE}", _MOST_WORDS_OF_DOCUMENT)


def file_names(cell: str, exists: Callable[[str], bool]) -> list[str]:
    """Return the names in a cell that has one file's name or several, as in "a.pdf; b.pdf"."""
    whole = cell.strip()
    parts = list(filter(None, map(str.strip, re.sub(r"(\.[A-Za-z]\w{1,7}) *[;,|]", r"\1\n", whole).splitlines())))
    return [whole] if len(parts) < 2 or exists(whole) else parts


def names_document(value: Any) -> bool:
    """Whether the value is only a file name or a web address, and not a document's text."""
    is_address = isinstance(value, str) and re.fullmatch(r"\s*(https?|s3|gs|file)://\S+\s*", value)
    return bool(is_address) or _names_file(value, f"{_TEXT_FILE}|{_MEDIA_FILE}")


def _names_file(value: Any, endings: str, most_words: int = _MOST_WORDS) -> bool:
    if isinstance(value := as_structure(value), list):
        return bool(value) and all(isinstance(each, str) and _names_file(each, endings, most_words) for each in value)
    found = isinstance(value, str) and re.fullmatch(rf"\s*(.{{1,400}}\.({endings}))\s*", value, re.IGNORECASE)
    return bool(found and len(found[1].split()) <= most_words)


def _is_number_or_switch(cell: str) -> bool:
    return cell.isdigit() or cell.lower() in ("true", "false", "yes", "no")


def rows_of(value: Any) -> Any:
    """Turn an object of equally long lists back into a list of objects. `datasets` stores such lists that way."""
    if not (isinstance(value, dict) and all(isinstance(each, list) for each in value.values())):
        return value
    if len({len(each) for each in value.values()}) != 1:
        return value
    return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]


def are_parts(value: Any) -> bool:
    """Whether the value is a message's content in parts, such as [{"type": "text", "text": "Hello"}]."""
    return isinstance(value, list) and bool(value) and all(isinstance(part, dict) and "type" in part for part in value)


def plain_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lstrip("\ufeff").casefold())
