"""Reads a classifier's labels: which kind they are, which classes the data has, and one row's label as numbers."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from longspan.batch.row import BadRow
from longspan.dataset.reading import keys
from longspan.dataset.reading.columns import DROPPED
from longspan.dataset.reading.fields import Fields
from longspan.dataset.reading.nested import Named, each_question
from longspan.dataset.reading.records import Records
from longspan.dataset.reading.values import as_structure, is_empty
from longspan.dataset.sources.find import find_files, parse_name
from longspan.options.heads import MULTIPLE, REGRESSION, SINGLE
from longspan.options.schema import DatasetOptions
from longspan.utils.errors import Refused
from longspan.utils.notices import collected, notify
from longspan.utils.text import counted, did_you_mean, some

Options = TypeVar("Options", bound=DatasetOptions)
Label = str | tuple[str, ...]  # one class or number, or several, as text

LABEL_KEYS = (*keys.CLASSES, "labels")
_OF_A_CHAT = (*keys.TURNS, *keys.QUESTIONS, *keys.ANSWERS, *keys.SYSTEM, "input")
_MOST_SINGLETONS = 20  # with more classes of one row each, and mostly such, the labels are unlikely to be classes


def with_classes(options: Options) -> Options:
    """Fill in the kind of problem and its classes from the training data, which is read but not tokenised.

    If no row is a question or a conversation, the model reads bare text, as transformers' `pipeline` will give it.
    """
    if options.task_type != "seq_cls" or options.rlhf_type or not options.dataset:
        return options
    counts, is_chat = Counter[Label](), bool(options.system or options.chat_template)
    for given, spelled in _records(options):
        with suppress(BadRow):  # tokenising reports it, with its place
            counts[read_label(given, spelled)] += 1
            is_chat |= any(not is_empty(given.get(key)) for key in _OF_A_CHAT)
    if not counts:
        return options
    if len(counts) == 1:
        raise Refused(f"Every row has the label {next(iter(counts))}, so there is nothing to learn. Add other rows.")
    found: dict[str, Any] = {"problem_type": options.problem_type or _problem_type(counts, options)}
    if found["problem_type"] == REGRESSION:
        found["num_labels"] = options.num_labels or len(_parts(counts.most_common(1)[0][0])) or 1
    elif not options.class_names:
        found["class_names"] = _class_names(counts, options)
    if not (is_chat or "use_chat_template" in options.model_fields_set):
        found["use_chat_template"] = False
    return options.updated(**found)


def read_label(given: dict[str, Any], spelled: Mapping[str, str]) -> Label:
    fields = Fields(given, spelled)
    found = [key for key in LABEL_KEYS if key in fields.left or given.get(key) == []]
    if "input_ids" in given and len(found) > 1 and "labels" in found:  # those are the tokens' labels
        found.remove("labels")
    if not found:
        raise BadRow("""has no `label`. Add it, or name its column with --columns '{"COLUMN": "label"}'""")
    if len(found) > 1:
        raise BadRow(
            f"is ambiguous: {fields.shown(found[0])} and {fields.shown(found[1])} may both be its label. "
            f"Drop one, as with {fields.flag({found[0]: DROPPED})}"
        )
    value = as_structure(given[found[0]])
    if any(isinstance(x, list | dict) or is_empty(x) for x in (value if isinstance(value, list) else [value])):
        raise BadRow(f"has {fields.shown(found[0])}. Give a class, a list of classes or a number")
    return tuple(map(_as_text, value)) if isinstance(value, list) else _as_text(value)


def label_values(label: Label, options: DatasetOptions) -> list[float]:
    """Return a label as numbers: the numbers of its classes, or for regression the values to predict."""
    parts, names = _parts(label), options.class_names
    if options.problem_type == REGRESSION:
        numbers = [x for x in map(finite_number, parts) if x is not None]
        if not len(numbers) == len(parts) == options.num_labels:
            raise BadRow(
                f"has the label {some(parts)}, and regression needs {counted(options.num_labels or 1, 'number')}"
            )
        return numbers
    if options.problem_type == SINGLE and len(parts) != 1:
        raise BadRow(f"has {len(parts)} classes. Give one, or use --problem_type {MULTIPLE}")
    if len(set(parts)) < len(parts):
        raise BadRow("has a class twice in its label. List the classes that apply, and not a 0 or 1 for each")
    # A whole number may stand for the class at that place in --class_names, unless it could be a name.
    places = {} if any(name.isdecimal() for name in names) else {str(at): at for at in range(len(names))}
    places |= {name: at for at, name in enumerate(names)}
    for part in (part for part in parts if part not in places):
        raise BadRow(
            f"has the label {part!r}, which is not among the model's classes ({some(names, 10)})."
            f"{did_you_mean(part, names)} Mend it, or train with that class in --class_names"
        )
    return [places[part] for part in parts]


def finite_number(text: Any) -> float | None:
    """Return the number, if it is one and fits in fp32."""
    with suppress(ValueError, TypeError, OverflowError):
        return number if math.isfinite(number := float(text)) and abs(number) < 1e38 else None
    return None


def _records(options: DatasetOptions) -> Iterator[Named]:
    for name in map(parse_name, options.dataset):
        with collected():  # tokenising gives the same notes
            records = Records(name, find_files(name, "train", options), options, lambda _: None)
            for _, record in records:
                with suppress(BadRow):
                    yield from each_question(Named(*records.columns.apply(record.read())), records.columns)


def _problem_type(counts: Mapping[Label, int], options: DatasetOptions) -> str:
    numbers = [finite_number(part) for label in counts for part in _parts(label)]
    has_fractions = any(number % 1 for number in numbers if number)
    if None not in numbers and not options.class_names and (has_fractions or options.num_labels == 1):
        # Clause numbers such as 1.1 and 2.3 begin at 1, and each labels many rows. So do some ratings.
        repeats = len(counts) <= sum(counts.values()) / 2
        if repeats and all(number and number >= 1 for number in numbers) and options.num_labels != 1:
            raise Refused(
                f"The labels {some(sorted({part for label in counts for part in _parts(label)}))} may be classes, such "
                f"as clause numbers, or quantities, such as ratings. Add --problem_type {_of_classes(counts)} or "
                f"--problem_type {REGRESSION}."
            )
        notify(f"The labels are taken for numbers to predict. If they are classes, add --problem_type {SINGLE}.")
        return REGRESSION
    return _of_classes(counts)


def _of_classes(counts: Mapping[Label, int]) -> str:
    return MULTIPLE if any(isinstance(label, tuple) for label in counts) else SINGLE


def _class_names(counts: Mapping[Label, int], options: DatasetOptions) -> list[str]:
    rows = Counter[str]()
    for label, count in counts.items():
        rows.update(dict.fromkeys(_parts(label), count))
    if all(isinstance(label, tuple) and sorted(label) == ["0", "1"] for label in counts):
        raise Refused("Every label is a list of a 0 and a 1. List the classes that apply to each row instead.")
    numbered = [str(at) for at in range(options.num_labels or 0)]
    if rows.keys() <= set(numbered):
        return numbered
    if options.num_labels not in (None, len(rows)):
        raise Refused(
            f"--num_labels is {options.num_labels}, and the data has the {len(rows):,} classes {some(sorted(rows))}. "
            "Leave out --num_labels."
        )
    singletons = sum(count == 1 for count in rows.values())
    if singletons > max(_MOST_SINGLETONS, len(rows) / 2) and not options.problem_type:
        raise Refused(
            f"{singletons:,} of the {len(rows):,} labels occur in one row only. If they are quantities, add "
            f"--problem_type {REGRESSION}. If they are classes after all, add --problem_type {SINGLE} or {MULTIPLE}."
        )
    spellings: dict[str, str] = {}
    for name in rows:
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise Refused(
                f"The labels {other!r} and {name!r} differ only in case. "
                "Spell them alike, or if they are two classes list all classes in --class_names."
            )
    return sorted(rows, key=lambda name: (finite_number(name) or 0, name))


def _parts(label: Label) -> list[str]:
    return [label] if isinstance(label, str) else list(label)


def _as_text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip().removeprefix("LABEL_")
