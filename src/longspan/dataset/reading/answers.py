"""Reads a record's right answers: one text, a list of alternatives, or objects such as {"text": ..., "start": 7}."""

from typing import Any

from longspan.batch.row import BadRow
from longspan.dataset.reading.fields import Fields
from longspan.dataset.reading.values import are_parts, as_structure, as_text, is_blank, plain_name
from longspan.utils.notices import notify

# An object's answer is under the first of these keys that it has.
_NAMES = (
    *("answer", "answer_text", "free_form_answer", "response", "response_text", "text", "input_text", "value"),
    *("spans", "extractive_spans", "yes_no", "unanswerable"),
)


def read_answers(fields: Fields, key: str) -> list[str]:
    """Return all answers that count as right. The first is trained on."""
    value, name = fields.left[key], f"`{fields.name(key)}`"
    if fields.is_called(key, ["answers"]):
        value = as_structure(value)
        if isinstance(value, str) and value.startswith(("['", '["', "{'", '{"')):
            raise BadRow(f"has {name} that is not a readable list. Write it as JSON")
    if not fields.is_called(key, ("answer", "answers")) or are_parts(value):
        return [as_text(value, name)]
    aliases = value.get("aliases") if isinstance(value, dict) else None
    value = _inside(value, fields, key)
    answers = [_one(each, fields, key) for each in (value if isinstance(value, list) else [value])]
    if not answers:
        raise BadRow(f"has no answer in {name}. Add the reply")
    if len(set(answers)) > 1:
        notify(f"A row has several {name}, and only the first is trained on.")
    return list(dict.fromkeys([*answers, *(as_text(each, name) for each in aliases or ())]))


def _one(value: Any, fields: Fields, key: str) -> str:
    """Return one answer. Here a list holds the answer's parts, such as two spans of the document."""
    while isinstance(value, dict) and (inner := _inside(value, fields, key)) is not value:
        value = inner
    if isinstance(value, list) and value and all(isinstance(part, str) for part in value):
        return "; ".join(value)
    return as_text(value, f"`{fields.name(key)}`")


def _inside(value: Any, fields: Fields, key: str) -> Any:
    """Return the entry of an object that holds its answer. The object's other entries are left over."""
    if not isinstance(value, dict):
        return value
    named = {plain_name(str(name)): each for name, each in value.items() if each == [] or not is_blank(each)}
    for name in (name for name in _NAMES if name in named):
        each = named[name]
        is_bare_number = name == "value" and not isinstance(each, str)  # its unit may be under another key
        if (each == [] and name != "text") or (name == "unanswerable" and each is not True) or is_bare_number:
            continue
        fields.leave(key, {other: x for other, x in named.items() if other != name and not _is_variant(other)})
        if name == "unanswerable":
            return "Unanswerable"
        return ("Yes" if each else "No") if name == "yes_no" and isinstance(each, bool) else each
    return value


def _is_variant(name: str) -> bool:
    """Whether a key holds the same answer in other words, as TriviaQA's do."""
    return name.endswith("aliases") or name.startswith(("normalized_", "matched_"))
