"""The text or the list in a cell, however a format has stored it."""

import ast
import json
import re
import reprlib
import threading
from contextlib import suppress
from typing import Any

from longspan.batch.row import BadRow
from longspan.dataset.formats.json_rows import Number, check_value, parse

_PREVIEW = 24  # characters
_LONGEST_LITERAL = 2**24  # characters: Python's parser needs far more memory than JSON's
# pandas and `datasets` print a list as NumPy does: without commas, and one inside it as array([...], dtype=object).
_NUMPY = re.compile(
    r"""\barray(?=\(\[)|,\s*+dtype=[^)]{1,20}(?=\))"""
    r"""|(?P<value>'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|[\w.]++|[])}])(?P<gap>\s++(?=[\w'"[{-]))?""",
    re.DOTALL,
)
_OF_EXAMPLES = re.compile(r"""\s*\[\s*\{.{0,200}?['"](role|from|content|question|answer|q)['"]\s*:""", re.DOTALL)
_PARSING = threading.Lock()  # that parser is not safe for threads in Python 3.11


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
    if (kind := part.get("type", "text")) not in ("text", "input_text", "output_text"):
        raise BadRow(f"has a part of type {kind!r} in {what}. Only text is trained on: remove it")
    return as_text(next((part[key] for key in ("text", "value", "content") if key in part), None), what)


def preview(value: Any) -> str:
    """A few characters of a value, by which a user can tell a column."""
    if isinstance(value, bool | int | float):
        return json.dumps(value)[:_PREVIEW]
    text = value[:_PREVIEW] if isinstance(value, str) else reprlib.repr(value)[:_PREVIEW]
    return f'"{" ".join(text.split())}{"…" if len(text) == _PREVIEW else ""}"'


def as_structure(value: Any) -> Any:
    """A table's cell holds a list or an object as JSON, or as Python prints it. Any other text stays as it is."""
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
    """Whether it is text that begins as a list of messages or questions does, and is cut short or garbled."""
    return isinstance(value, str) and bool(_OF_EXAMPLES.match(value)) and isinstance(as_structure(value), str)


def _as_python(found: re.Match[str]) -> str:
    if found["value"] == "...":  # NumPy has left out the middle of a long list, so the text must not parse
        return "?"
    return (found["value"] or "") + ("," if found["gap"] else "")
