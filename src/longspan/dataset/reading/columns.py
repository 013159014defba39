"""Normalises column names, and applies `--columns`, which renames, joins and drops columns."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from longspan.batch.row import BadRow
from longspan.dataset.reading.keys import BESIDE_INSTRUCTION, DOCUMENTS, FILES, KNOWN, TURNS
from longspan.dataset.reading.prose import as_document
from longspan.dataset.reading.values import is_blank, is_empty, names_file, plain_name
from longspan.utils.errors import Refused
from longspan.utils.text import did_you_mean, some

DROPPED = "_"
_FIELD = re.compile(r"\{([^{}]+)\}")


class Columns:
    """The mapping of `--columns`.

    {"old": "new"} renames a column. Columns that get the same new name are joined, in the mapping's order. {"new":
    "{a}: {b}"} builds a column from a text template. A name such as "input.messages" reaches into an object, or into
    each object of a list.
    """

    def __init__(self, mapping: Mapping[str, str] | None) -> None:
        pairs = [(plain_name(name), value) for name, value in (mapping or {}).items()]
        self._texts = {name: value for name, value in pairs if _FIELD.search(value)}
        self._renames = {name: plain_name(value) for name, value in pairs if name not in self._texts}
        self.sources = {*self._renames, *(plain_name(x) for text in self._texts.values() for x in _FIELD.findall(text))}
        self.targets = {*self._renames.values(), *self._texts} - {DROPPED}
        if both := self._texts.keys() & set(self._renames.values()):
            raise Refused(f"--columns makes `{both.pop()}` twice, by renaming and by a template. Keep one.")
        if unknown := sorted(self.targets - KNOWN - {"label", "margin"}):
            raise Refused(
                f"--columns makes `{unknown[0]}`, which no layout reads. Map each column's name to its role, "
                "such as context, question, answer, text or messages."
            )

    def is_known(self, column: str) -> bool:
        """Whether a layout or the mapping reads a column of this name."""
        name = plain_name(column)
        return name.removesuffix("_text") in KNOWN or name in KNOWN or name in self.sources

    def check_found(self, present: Collection[str]) -> None:
        """Refuse a column in `--columns` that is not in `present`, the names found in any row."""
        if absent := sorted(self.sources - set(present)):
            remedy = did_you_mean(absent[0], present, "`{}`") or f" They have {some(sorted(present), 20)}."
            raise Refused(f"--columns names `{absent[0]}`, which no row has.{remedy}")

    def apply(self, original: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        """Return the record with normalised and mapped keys, and the file's own spelling of each key."""
        record: dict[str, Any] = {}
        spelled: dict[str, str] = {}
        for key, value in original.items():
            if is_empty(record.get(name := plain_name(key))):
                record[name], spelled[name] = value, key
            elif name not in KNOWN | self.sources:  # two keys that no layout reads, such as id and ID
                record[f"{name} ({key})"], spelled[f"{name} ({key})"] = value, key
            elif not is_empty(value):
                raise BadRow(f"has both `{spelled[name]}` and `{key}`, and one would be lost. Keep one")

        for path in (x for x in sorted(self.sources) if "." in x and x not in record):
            record, found = _pulled_out(record, path.split("."))
            if found is not None:
                record[path], spelled[path] = found, path

        made: dict[str, Any] = {}
        joined: list[str] = []
        for target in self.targets - self._texts.keys():
            if found := [name for name, new in self._renames.items() if new == target and name in record]:
                filled = [name for name in found if not is_empty(record[name])] or found[:1]
                made[target] = _joined({spelled[name]: record[name] for name in filled}, target)
                joined += found if len(found) > 1 else []
        for target, text in self._texts.items():
            if any(plain_name(field) in record for field in _FIELD.findall(text)):
                made[target] = _FIELD.sub(lambda field: _filling(record, field[1]), text)
                joined += map(plain_name, _FIELD.findall(text))
        optional = BESIDE_INSTRUCTION if "instruction" in record else ()
        if blank := next((name for name in joined if is_blank(record[name]) and name not in optional), None):
            raise BadRow(
                f"has an empty `{spelled[blank]}`, which --columns needs. Fill it in, or leave that column out"
            )
        # A file that a template mentions by name is still the row's document.
        used = self.sources - (set(FILES) - self._renames.keys())
        kept = {name: value for name, value in record.items() if name not in used}
        if taken := next((name for name in made if not is_empty(kept.get(name))), None):
            raise BadRow(f'has its own `{spelled[taken]}`, which --columns would replace. Add "{taken}": "{DROPPED}"')
        renamed = {new: spelled[old] for old, new in self._renames.items() if old in record and old not in joined}
        return _in_usual_form(kept | made, spelled | {new: old for new, old in renamed.items() if new in made})


def _joined(columns: dict[str, Any], role: str) -> Any:
    values = list(columns.values())
    files = [name for name, value in columns.items() if role in FILES or (role in DOCUMENTS and names_file(value))]
    if len(values) == 1 or len(files) == len(values):
        return values[0] if len(values) == 1 else values
    if files and len(str(max(values, key=lambda x: len(str(x))))) < 200:  # beside a long text, the name is its heading
        raise BadRow(
            f"has a file's name in `{files[0]}`, which --columns would join to other text without reading the file. "
            "Give that column the role `file`, and join the other to the question"
        )
    return "\n\n".join(as_document(value, f"`{name}`") for name, value in columns.items())


def _pulled_out(value: Any, path: list[str]) -> tuple[Any, Any]:
    """Return a copy of `value` without the entry at `path`, and that entry or None."""
    if isinstance(value, list):
        pairs = [_pulled_out(each, path) for each in value]
        return [rest for rest, _ in pairs], [found for _, found in pairs if found is not None] or None
    key = next((key for key in value if plain_name(str(key)) == path[0]), None) if isinstance(value, dict) else None
    if key is None:
        return value, None
    if len(path) == 1:
        return {name: each for name, each in value.items() if name != key}, "" if value[key] is None else value[key]
    rest, found = _pulled_out(value[key], path[1:])
    return value | {key: rest}, found


def _in_usual_form(record: dict[str, Any], spelled: dict[str, str]) -> tuple[dict[str, Any], dict[str, str]]:
    """Read `question_text` as `question`, and a request such as {"input": {"messages": [...]}} as the record itself."""
    if isinstance(record.get("text"), dict) and record["text"].keys() <= {"format", "verbosity"}:  # OpenAI's settings
        record = {key: value for key, value in record.items() if key != "text"}
    requests = [key for key, x in record.items() if isinstance(x, dict) and not x.keys().isdisjoint(TURNS)]
    if len(requests) == 1 and record.keys().isdisjoint(inner := record[requests[0]]):
        spelled = spelled | {key: f"{spelled.get(requests[0], requests[0])}.{key}" for key in inner}
        record = {key: value for key, value in record.items() if key != requests[0]} | inner
    names = {key: base for key in record if (base := key.removesuffix("_text")) in KNOWN and base not in record}
    spelled = spelled | {base: spelled.get(key, key) for key, base in names.items()}
    return {names.get(key, key): value for key, value in record.items()}, spelled


def _filling(record: dict[str, Any], field: str) -> str:
    if (name := plain_name(field)) not in record:
        raise BadRow(f"has no `{field}`, which a template in --columns uses. Check the name")
    return "" if is_empty(record[name]) else as_document(record[name], f"`{field}`")
