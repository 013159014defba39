"""Reads JSON Lines, a JSON array of any size, or concatenated JSON objects. The content tells which it is."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

from longspan.batch.row import BadRow
from longspan.dataset.formats import files
from longspan.dataset.formats.files import File, Record, check_text
from longspan.utils.errors import Refused
from longspan.utils.notices import notify

DEEPEST = 100  # levels of nesting in a row

_WRAPPERS = ("data", "rows", "records", "items", "examples", "instances", "train")
_BETWEEN = re.compile(r"[\s,\ufeff]*")


class Number(float):
    """A float that remembers how it was written, so that the answer 4.50 is not trained on as 4.5."""

    text: str

    @classmethod
    def parse(cls, text: str) -> "Number":
        number = cls(text)
        number.text = text
        return number


def read_json(file: File, legacy: str | None, is_known: Callable[[str], bool]) -> Iterator[Record]:
    """`is_known` recognises a record's keys, to tell a record from an object that holds the records by their ids."""
    with file.text(legacy) as text:
        start = text.read(2**16).lstrip("\ufeff \t\n")
        is_lines = _is_lines(start, file.suffix)
    with file.text(legacy) as text:
        if is_lines:
            for number, line in enumerate(files.lines(file, text), 1):
                if line := line.lstrip("\ufeff").strip():  # concatenated files may each have a byte-order mark
                    yield Record(number, len(line), partial(parse_object, line))
            return
        values = _values(file, text)
        first = list(itertools.islice(values, 2))
        if len(first) == 1 and not start.startswith("[") and (rows := _wrapper(*first[0], file, is_known)):
            yield from (Record(first[0][0], 1000, partial(_object, row)) for row in rows)
        else:
            for number, source in itertools.chain(first, values):
                yield Record(number, len(source), partial(parse_object, source))


def parse_object(source: str) -> dict[str, Any]:
    return _object(parse(check_text(source)))


def parse(source: str) -> Any:
    try:
        value = json.loads(source, object_pairs_hook=_once_each, parse_float=Number.parse, parse_constant=_constant)
    except json.JSONDecodeError as error:
        raise BadRow(f"is not valid JSON ({_fault(error)}). Write one whole JSON object to a line") from None
    except BadRow:
        raise
    except RecursionError:
        raise _too_deep() from None
    except ValueError:
        raise BadRow("holds too long a number. Put it in quotes") from None
    check_value(value, escaped="\\ud" in source or "\\uD" in source)
    return value


def check_value(value: Any, escaped: bool = True) -> None:
    check_depth(value)
    try:
        json.dumps(value if escaped else None, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise BadRow("holds half of a surrogate pair, as when text is cut inside an emoji. Remove it") from None


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(DEEPEST + 1):
        members = (x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list))
        if not (level := [x for each in members for x in each if isinstance(x, dict | list)]):
            return
    raise _too_deep()


def _is_lines(start: str, suffix: str) -> bool:
    first, newline, rest = start.partition("\n")
    if first.startswith("[") or first.strip() == "{":
        return False
    return suffix != ".json" or bool(newline and first.rstrip().endswith("}") and rest.lstrip().startswith("{"))


def _values(file: File, text: IO[str]) -> Iterator[tuple[int, str]]:
    """Yield the line number and JSON text of each item of a top-level array, and of each other top-level value.

    It feeds the standard `json` decoder piece by piece. Streaming parsers give no line numbers, and refuse the NaN that
    pandas writes.
    """
    decoder, buffer, at, number = json.JSONDecoder(), "", 0, 1
    in_array = ended = False
    while True:
        between = _BETWEEN.match(buffer, at)
        assert between
        at, number, fault = between.end(), number + between[0].count("\n"), None
        if buffer[at : at + 1] == ("]" if in_array else "["):
            at, in_array = at + 1, not in_array
            continue
        try:
            _, stop = decoder.raw_decode(buffer, at)
        except json.JSONDecodeError as error:
            fault = error
        except (RecursionError, ValueError):
            raise Refused(f"{file.name} line {number} {_too_deep()}.") from None
        if not fault and (stop < len(buffer) or ended):
            yield number, buffer[at:stop]
            at, number = stop, number + buffer.count("\n", at, stop)
        elif ended and at == len(buffer):
            if in_array:
                raise Refused(f"{file.name} ends at line {number} without its closing ]. Copy the whole file again.")
            return
        elif fault and (ended or (fault.pos < len(buffer) - 16 and "Unterminated" not in fault.msg)):
            line = number + buffer.count("\n", at, fault.pos)
            raise Refused(f"{file.name} line {line} is not valid JSON ({fault.msg.removesuffix(' at')}). Mend it.")
        elif len(buffer) - at > files.LONGEST_ROW:
            raise files.too_long(f"{file.name} line {number}")
        else:  # double the buffer, so that a long value is parsed only a few times
            more = text.read(max(2**16, len(buffer) - at))
            buffer, at, ended = buffer[at:] + more, 0, not more


def _wrapper(number: int, source: str, file: File, is_known: Callable[[str], bool]) -> list[Any]:
    """Return the rows of a file that wraps them in one object, or else [].

    The object is either {"version": 2, "data": [...]} or {"id 1": {...}, "id 2": {...}}.
    """
    try:
        outer = parse_object(source)
    except BadRow as error:
        raise Refused(f"{file.name} line {number} {error}.") from None
    if all(isinstance(value, dict) and not is_known(key) for key, value in outer.items()):
        return list(outer.values())
    lists = [key for key, value in outer.items() if isinstance(value, list) and value]
    if len(lists) != 1 or lists[0].lower() not in _WRAPPERS:
        return []
    others = ", ".join(key for key in outer if key != lists[0])
    notify(f"The rows of {file.name} are those under `{lists[0]}`.{others and f' Ignored keys: {others}.'}")
    return outer[lists[0]]


def _object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadRow(f"is a JSON {type(value).__name__}, not an object. Write one JSON object to a line")
    return value


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if record.setdefault(key, value) is not value:
            raise BadRow(f"has the key {key!r} twice, and one value would be lost. Keep one")
    return record


def _constant(name: str) -> float | None:
    """pandas writes a missing value as NaN."""
    return None if name == "NaN" else float(name)


def _fault(error: json.JSONDecodeError) -> str:
    return f"{error.msg.removesuffix(' at')} at column {error.colno}"


def _too_deep() -> BadRow:
    return BadRow(f"is nested too deeply: the limit is {DEEPEST} levels. Mend the row")
