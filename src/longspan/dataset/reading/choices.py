"""Reads multiple-choice options, and formats them as lines to put after the question."""

import re
from string import ascii_uppercase
from typing import Any

from longspan.batch.row import BadRow
from longspan.dataset.reading import keys
from longspan.dataset.reading.clues import FIRST_OPTION, Doubt
from longspan.dataset.reading.fields import Fields
from longspan.dataset.reading.values import as_structure, as_text
from longspan.utils.notices import notify

_COLUMN = re.compile(r"(?:(?:choice|option|opt|op|answer|ending)_?)?([a-j])|(?:choice|option|opt|ending)_?([0-9]{1,2})")


def take_choices(fields: Fields, answer: str, first: int | None) -> tuple[str, tuple[str, ...], str]:
    """Return the options as lines such as "A. Paris" (or ""), their texts, and the answer with an index as a letter.

    `first` is the index of the first option, if the user has said it.
    """
    if key := fields.one_of(keys.CHOICES):
        options = _listed(as_structure(fields.take(key)), f"`{fields.name(key)}`")
    elif not (options := _from_columns(fields)):
        return "", (), answer
    lines = [text if _has_label(text, label) else f"{label}. {text}" for label, text in options.items()]
    return (
        "\n".join(lines),
        tuple(options.values()),
        _lettered(answer, options, fields) if first is None else _counted(answer, [*options], first),
    )


def _listed(value: Any, what: str) -> dict[str, str]:
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        labels = value.get("label") or ascii_uppercase
        value = [{"label": label, "text": text} for label, text in zip(labels, value["text"], strict=False)]
    if isinstance(value, list) and all(isinstance(each, dict) and {"label", "text"} <= each.keys() for each in value):
        value = {each["label"]: each["text"] for each in value}
    if isinstance(value, list) and len(value) <= len(ascii_uppercase):
        value = dict(zip(ascii_uppercase, value, strict=False))
    if not isinstance(value, dict):
        raise BadRow(f"has {what} that is not a list of up to 26 options. Give one, or join it to the question")
    return {str(label): as_text(text, what) for label, text in value.items()}


def _from_columns(fields: Fields) -> dict[str, str]:
    """Read options from columns such as choice_A, option2 or A. Numbered columns keep their numbers as labels."""
    columns = {(found[1] or found[2]).upper(): key for key in fields.left if (found := _COLUMN.fullmatch(key))}
    labels = sorted(columns, key=lambda label: (len(label), label))
    if labels[:2] not in (["A", "B"], ["0", "1"], ["1", "2"]):
        return {}
    return {label: fields.text(columns[label]) for label in labels}


def _has_label(text: str, label: str) -> bool:
    return bool(re.match(rf"\s*\(?{re.escape(label)}[.):]\s", text))


def _lettered(answer: str, options: dict[str, str], fields: Fields) -> str:
    if not re.fullmatch("[0-9]{1,3}", answer) or answer in options:
        return answer
    labels, index = list(options), int(answer)
    if answer in options.values():
        if not index and options[labels[0]] == answer:
            fields.clues.shown.add(FIRST_OPTION)
        if index < len(labels) and options[labels[index]] != answer:
            raise BadRow(f"has the answer {answer}, which may be an option or an option's index. Give its letter")
        return answer
    from_one = fields.flag({str(fields.one_of(keys.ANSWERS)): "answer_from_1"})
    found = f"has the answer {answer} for {len(labels)} options"
    remedy = f"If they are counted from 1, say so with {from_one}"
    if index >= len(labels):
        raise BadRow(f"{found}, which are counted from 0. Give its letter. {remedy}")
    if index:
        problem = f"{found}, and no row has the answer 0. {remedy}. If from 0, write answer_from_0 there"
        fields.clues.doubts.append(Doubt(problem, needed=FIRST_OPTION, spoils_source=True))
    else:
        fields.clues.shown.add(FIRST_OPTION)
    notify("An answer is a number, so it is read as an option's index, counted from 0, and trained as its letter.")
    return labels[index]


def _counted(answer: str, labels: list[str], first: int) -> str:
    if answer not in (numbers := [str(first + at) for at in range(len(labels))]):
        raise BadRow(f"has the answer {answer[:20]}, and its options are numbered {first} to {numbers[-1]}. Mend it")
    return labels[numbers.index(answer)]
