"""Expands a record that has a document and several questions into one record for each question."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from longspan.batch.row import BadRow
from longspan.dataset.reading import keys
from longspan.dataset.reading.columns import Columns
from longspan.dataset.reading.messages import are_turns
from longspan.dataset.reading.prose import as_document
from longspan.dataset.reading.values import as_structure, is_empty, rows_of

_SHORT_NAMES = {"q": "question", "a": "answer"}
_PLACEHOLDERS = ("none", "null", "n/a", "nan")  # fillers in an answer column that only other rows of the table use
# If one of these keys holds a list, it needs one value for each question.
_PLACES = (*keys.DOCUMENTS, *keys.FILES)
_ONE_EACH = (*keys.WEIGHTS, *keys.WEIGHT_LISTS, *keys.VERDICTS, *keys.CHOSEN, *keys.REJECTED)


class Named(NamedTuple):
    given: dict[str, Any]  # the record, with normalised keys
    spelled: dict[str, str]  # the file's own spelling of each key


def each_question(record: Named, columns: Columns) -> Iterator[Named]:
    """Yield one record for each question, or the record itself if it has no list of questions.

    Lists may be nested, as SQuAD's questions are inside its paragraphs.
    """
    present = {key: value for key, value in record.given.items() if not is_empty(value)}
    found = None
    if present.keys().isdisjoint((*keys.TURNS, "input_ids")):
        found = _from_lists(present, record.spelled) or _from_objects(present, columns)
    if not found:
        yield record
        return
    used, children = found
    present = _with_abstract(present, used)
    listed = _for_each_question(
        {key: x for key, x in present.items() if key not in used}, len(children), record.spelled
    )
    shared = {key: value for key, value in present.items() if key not in (*used, *listed)}
    # Keep empty document keys, so that the layout can report a missing document.
    empty = {key: value for key, value in record.given.items() if key in _PLACES and is_empty(value)}
    for at, child in enumerate(children):
        beside = shared | {keys.WEIGHT_LISTS.get(key, key): values[at] for key, values in listed.items()}
        if both := [key for key in beside if key in keys.KNOWN and not is_empty(child.given.get(key))]:
            raise BadRow(f"has `{record.spelled.get(both[0], both[0])}` both in and beside its questions. Keep one")
        own = {key: value for key, value in child.given.items() if key not in beside or not is_empty(value)}
        yield from each_question(Named(empty | beside | own, record.spelled | child.spelled), columns)


def _with_abstract(present: dict[str, Any], used: list[str]) -> dict[str, Any]:
    """Beside a list of questions, a paper's abstract is no answer. It opens the document, after the title."""
    if "abstract" in used or "abstract" not in present:
        return present
    if present.keys().isdisjoint(keys.DOCUMENTS) and not present.keys().isdisjoint(keys.FILES):  # the file has it
        return {"abstract_of_the_file" if key == "abstract" else key: value for key, value in present.items()}
    parts = [key for key in ("title", "abstract", *keys.DOCUMENTS) if key in present and key not in used]
    document = "\n\n".join(as_document(present[key], f"`{key}`") for key in parts)
    return {key: value for key, value in present.items() if key not in parts} | {"document": document}


def _for_each_question(beside: dict[str, Any], count: int, spelled: dict[str, str]) -> dict[str, list[Any]]:
    """Return the keys whose lists have one value for each of the `count` questions, such as `loss_mask`."""
    found = {}
    for key, value in beside.items():
        if key not in (*_ONE_EACH, *keys.REASONING, *keys.CHOICES):
            continue
        values = rows_of(as_structure(value))
        if not isinstance(values, list) or are_turns(values):
            if key in keys.PAIRED and count > 1:
                raise BadRow(f"has {count} questions and one `{spelled.get(key, key)}`. Give one for each question")
        elif len(values) == count and (key not in keys.CHOICES or isinstance(values[0], list | dict)):
            found[key] = values
        elif key in _ONE_EACH:
            raise BadRow(f"has {count} questions but {len(values)} `{spelled.get(key, key)}`. Give one for each")
    return found


def _from_lists(present: dict[str, Any], spelled: dict[str, str]) -> tuple[list[str], list[Named]] | None:
    """Expand a list of questions that stands beside a list of answers, or of chosen and rejected replies.

    Returns the keys that were used and a record for each question, or None if there is no such list.
    """
    lists = {
        key: found
        for key, value in present.items()
        if key in keys.KNOWN and isinstance(found := rows_of(as_structure(value)), list) and found
    }
    asked = next((key for key in (*keys.QUESTION_LISTS, *keys.QUESTIONS) if _are_texts(lists.get(key))), None)
    answered = next((key for key in (*keys.ANSWER_LISTS, *keys.ANSWERS) if key in lists), None)
    if not asked:
        return None
    count = len(lists[asked])
    if asked in keys.QUESTIONS and (count == 1 or not (answered or lists.keys() & keys.PAIRED)):
        return None
    if answered and len(lists[answered]) != count:
        counts = f"{count} `{spelled.get(asked, asked)}` but {len(lists[answered])} `{spelled.get(answered, answered)}`"
        raise BadRow(f"has {counts}. Give one answer for each question")
    if not answered and _own_answers(present):
        return None
    roles = {asked: "question"} | ({answered: "answer"} if answered else {})
    names = {role: spelled.get(key, key) for key, role in roles.items()}
    return list(roles), [Named({role: lists[key][at] for key, role in roles.items()}, names) for at in range(count)]


def _from_objects(present: dict[str, Any], columns: Columns) -> tuple[list[str], list[Named]] | None:
    """Expand every list of question-and-answer objects or pairs, such as `qas`. Returns as `_from_lists` does.

    If the record also has an answer of its own, the lists are left alone, and the layout then refuses the record.
    """
    is_paper = "abstract" in present and present.keys().isdisjoint(keys.QUESTIONS)
    answers = [key for key in keys.ANSWERS if key in present and not (is_paper and key == "abstract")]
    if _own_answers({key: present[key] for key in answers}):
        return None
    used, children = [], []
    for key, value in present.items():
        is_usual = key in (*keys.QUESTION_SETS, *keys.QUESTION_LISTS)
        if key in keys.KNOWN and not is_usual and key not in keys.DOCUMENT_LISTS:  # SQuAD's are in `paragraphs`
            continue
        items = rows_of(as_structure(value))
        if is_usual and isinstance(items, dict):
            items = [items]
        if not (isinstance(items, list) and items):
            continue
        items = [_object(item) for item in items] if is_usual else items
        if not all(isinstance(item, dict) for item in items):
            continue
        if any(_asks(item, columns) for item in (items if is_usual else items[:1])):
            used.append(key)
            children += [_child(item, columns) for item in items]
        elif is_usual:
            raise BadRow(
                f"has objects in `{key}` with no known key for the question. Their keys are {', '.join(items[0])}. "
                """Give each that is needed its role (question or answer): --columns '{"KEY": "ROLE"}'"""
            )
    return ([*used, *answers], children) if used else None


def _own_answers(present: dict[str, Any]) -> bool:
    answers = (present[key] for key in keys.ANSWERS if key in present)
    return any(not (isinstance(answer, str) and answer.strip().lower() in _PLACEHOLDERS) for answer in answers)


def _asks(item: dict[str, Any], columns: Columns) -> bool:
    """Whether an object has a question, or a list of them."""
    names = _child(item, columns).given.keys()
    return not names.isdisjoint((*keys.QUESTIONS, *keys.QUESTION_SETS, *keys.QUESTION_LISTS))


def _child(item: dict[Any, Any], columns: Columns) -> Named:
    given, spelled = columns.apply({str(key): value for key, value in item.items()})
    names = _SHORT_NAMES if "b" not in given else {"q": "question"}  # next to a key B, A is an option and not "answer"
    if "input" in given and given.keys().isdisjoint((*keys.QUESTIONS, "q")):
        names = names | {"input": "question"}
    if given.keys().isdisjoint((*keys.ANSWERS, *keys.QUESTION_LISTS)) and not isinstance(given.get("question"), list):
        names = names | {"responses": "answers"}  # what several people replied to the one question
    renames = {old: new for old, new in names.items() if new not in given}
    return Named(*({renames.get(key, key): value for key, value in each.items()} for each in (given, spelled)))


def _object(item: Any) -> Any:
    is_pair = isinstance(item, list | tuple) and len(item) == 2
    return {"question": item[0], "answer": item[1]} if is_pair else as_structure(item)


def _are_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)
