"""Tell a record's layout from its keys, and turn it into tokens, plain text or a conversation."""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from longspan.data.reading.columns import DROPPED, plain_name
from longspan.data.reading.messages import Conversation, pair, read_conversation, read_turns, role_of
from longspan.data.reading.values import as_structure, as_text, is_blank, is_empty
from longspan.data.row import BadRow
from longspan.labels import IGNORE
from longspan.text import some


class Tokens(NamedTuple):
    ids: list[int]
    labels: list[int]


Example = Tokens | str | Conversation

_TURNS = ("messages", "conversations", "conversation")
_PLAIN = ("text", "content", "document")
_DOCUMENTS = (
    *(*_PLAIN, "context", "contexts", "documents", "doc", "passage", "passages", "article", "contract", "report"),
    *("story", "chapter", "dialogue", "transcript"),
)
_QUESTIONS = ("question", "query", "prompt", "instruction", "problem")
_SUMMARIES = ("summary", "highlights", "abstract")
_ANSWERS = ("answer", "answers", "response", "completion", "output", "reply", "target", "solution", *_SUMMARIES)
_BESIDE = ("system", "system_prompt", "tools", "history")
# Keys that plainly hold part of an example. Leaving one out would train on something else than was meant.
_CONTENT = {*_TURNS, *_DOCUMENTS, *_QUESTIONS, *_ANSWERS, *_BESIDE, "input", "labels", "attention_mask"}
_CONTENT |= {"chosen", "rejected", "rejected_response", "choices", "options", "images", "audios", "videos"}
# Beside input_ids the text they came from is harmless, but these would change how the tokens are trained.
_TOKEN_MASKS = {"position_ids", "completion_mask", "assistant_masks", "loss_mask", "loss_scale", "seq_lengths"}
_LISTS = ("contexts", "documents", "passages")
_FRAME = 300  # characters
KNOWN = {*_CONTENT, "input_ids"}


class Reading(NamedTuple):
    example: Example
    layout: str  # the keys that it was made of
    unused: set[str]


def read_example(given: dict[str, Any], spelled: Mapping[str, str], notes: set[str]) -> Reading:
    """`given` has plain names, and `spelled` the file's own. What a user should know is added to `notes`."""
    # Tables give every row every key. Empty labels are not absent ones, though: those would train on every token.
    record = _Record({k: v for k, v in given.items() if not is_empty(v) or (k, v) == ("labels", [])}, spelled)
    example: Example
    if "input_ids" in record.left:
        example = _tokens(record, given, notes)
    elif key := record.one_of(_TURNS):
        example = _conversation(record, read_turns(record.take(key), key))
        said = {message["content"].strip() for message in example.messages}
        for copy in [key for key, value in record.left.items() if isinstance(value, str) and value.strip() in said]:
            record.set_aside(copy)
    elif record.one_of(_ANSWERS):
        example = _answered(record, given, notes)
    else:
        example = _plain(record, given, notes)
    if lost := sorted(record.left.keys() & (_TOKEN_MASKS if isinstance(example, Tokens) else _CONTENT)):
        remedy = "Mask tokens with -100 in `labels`" if isinstance(example, Tokens) else "Move its text there"
        raise BadRow(
            f"has `{record.name(lost[0])}`, which a row of {' + '.join(record.taken)} would leave out. "
            f"{remedy}, or drop it with {record.flag(dict.fromkeys(lost, DROPPED))}"
        )
    return Reading(example, " + ".join(record.taken), {*map(record.name, record.left), *record.copies})


def with_reply(given: dict[str, Any], reply: str) -> dict[str, Any]:
    """A record that ends with a question, with `reply` after it. Any other as it is."""
    present = {key: value for key, value in given.items() if not is_empty(value)}
    if key := next((key for key in _TURNS if key in present), None):
        turns = read_turns(present[key], key)
        is_answered = turns and role_of(turns[-1]) == "assistant"
        return given if is_answered else given | {key: [*turns, {"role": "assistant", "content": reply}]}
    is_asked = present.keys() & {*_QUESTIONS, "input"} or given.keys() & set(_ANSWERS)
    return given | {"answer": reply} if is_asked and present.keys().isdisjoint((*_ANSWERS, "input_ids")) else given


def other_answers(given: dict[str, Any]) -> list[str]:
    """Those after the first that a question set counts as right."""
    value = _unwrapped(as_structure(given.get("answers") or given.get("answer")))
    others = value[1:] if isinstance(value, list) and ("answers" in given or isinstance(given["answer"], list)) else []
    return [as_text(_unwrapped(x), "`answers`") for x in others if not _is_turns([x])]


class _Record:
    """The keys that a layout has yet to use."""

    def __init__(self, values: dict[str, Any], spelled: Mapping[str, str]) -> None:
        self.left, self._spelled = values, spelled
        self.taken: list[str] = []
        self.copies: list[str] = []  # keys that only repeat others

    def name(self, key: str) -> str:
        return self._spelled.get(key, key)

    def is_called(self, key: str, names: Collection[str]) -> bool:
        """In the file, or by --columns."""
        return key in names or plain_name(self.name(key)) in names

    def flag(self, mapping: Mapping[str, str]) -> str:
        return f"--columns '{json.dumps({self.name(key): new for key, new in mapping.items()}, ensure_ascii=False)}'"

    def take(self, key: str | None) -> Any:
        if key is None or key not in self.left:
            return None
        self.taken.append(key)
        return self.left.pop(key)

    def set_aside(self, key: str) -> None:
        self.copies.append(self.name(key))
        del self.left[key]

    def text(self, key: str) -> str:
        value = self.take(key)
        parts = as_structure(value) if self.is_called(key, _LISTS) else value
        if isinstance(parts, list) and all(isinstance(part, str) for part in parts):
            return "\n\n".join(parts)
        return as_text(value, f"`{self.name(key)}`")

    def one_of(self, keys: Collection[str]) -> str | None:
        first, *others = [key for key in self.left if key in keys] or [""]
        if others:
            joined = (
                "" if first in _TURNS else f", or join them with {self.flag(dict.fromkeys([first, *others], first))}"
            )
            raise BadRow(
                f"is ambiguous: `{self.name(first)}` and `{self.name(others[0])}` have the same role. "
                f"Choose with {self.flag(dict.fromkeys(others, DROPPED))}{joined}"
            )
        return first or None


def _tokens(record: _Record, given: dict[str, Any], notes: set[str]) -> Tokens:
    names = [name for name in ("input_ids", "labels", "attention_mask") if name in record.left]
    columns = {name: as_structure(record.take(name)) for name in names}
    ids = columns["input_ids"]
    for name, column in columns.items():
        if not isinstance(column, list) or set(map(type, column)) - {int}:
            raise BadRow(f"has `{name}` that is not a list of whole numbers. Mend the row")
        if len(column) != len(ids):
            raise BadRow(f"has {len(ids)} input_ids but {len(column)} {name}. Give one each, with {IGNORE} to mask")
    if not ids:
        raise BadRow("has no input_ids. Remove the row")
    if not all(columns.get("attention_mask", ())):
        raise BadRow("is padded: its attention_mask has zeros. Remove the padding")
    labels = columns.get("labels", ids)
    if "labels" in given and "labels" not in columns:
        notes.add("have empty `labels`, and are trained on every token")
    if _are_labels_of(labels, ids[1:]) and not _are_labels_of(labels, ids):
        notes.add("have labels that look shifted already, and are shifted again (give each token's own id)")
    return Tokens(ids, labels)


def _are_labels_of(labels: list[int], ids: list[int]) -> bool:
    return all(label in (IGNORE, token) for label, token in zip(labels, ids, strict=False))


def _plain(record: _Record, given: dict[str, Any], notes: set[str]) -> str:
    asked = next((key for key in (*_QUESTIONS, "input") if key in record.left), None)
    expected = next((key for key in _ANSWERS if key in given), "output" if asked == "instruction" else "answer")
    # In a table of mixed layouts a row of plain text has an empty answer too, but then also an empty question.
    is_unanswered = expected in given and not given.keys() & {*_QUESTIONS, "input", *_TURNS}
    if (asked or is_unanswered) and (expected in given or record.left.keys() <= KNOWN):
        raise BadRow(f"has no `{record.name(expected)}` to train on. Add the reply")
    if record.left.keys() & {"role", "from"} and record.left.keys() & {"content", "value"}:
        raise BadRow('is one message and not a conversation. Write each row as {"messages": [...]}')
    if not asked and (key := record.one_of(_PLAIN)):
        if expected in given:
            notes.add(f"have no `{record.name(expected)}`, and are trained on whole as plain text")
        if isinstance(record.left[key], list) and len(record.left[key]) > 1:
            notes.add(f"have a list as `{record.name(key)}`, which is joined into one text")
        return record.text(key)
    raise _unknown(record)


def _unknown(record: _Record) -> BadRow:
    """With a guess at the roles from the columns' lengths: the longest is the document, and the shortest the answer."""
    values = {key: value for key, value in record.left.items() if isinstance(value, str)}
    free = sorted(values.keys() - KNOWN or values, key=lambda key: (len(values[key]), key))
    roles = {"context": (_DOCUMENTS, -1), "answer": (_ANSWERS, 0), "question": ((*_QUESTIONS, "input"), -1)}
    guess = {free.pop(end): role for role, (keys, end) in roles.items() if free and not values.keys() & set(keys)}
    guess = dict.fromkeys(values, "text") if len(values) == 1 else guess
    return BadRow(
        f"has no known layout (its keys with a value: {some(list(map(record.name, record.left)), 20) or 'none'}). "
        f"Say which is the context, question, answer or text, as in {record.flag(guess or {'COLUMN': 'text'})}"
    )


def _answered(record: _Record, given: dict[str, Any], notes: set[str]) -> Conversation:
    answer, asked = record.one_of(_ANSWERS), record.one_of(_QUESTIONS)
    assert answer
    if asked and _is_turns(record.left[asked]):
        turns = read_turns(record.take(asked), asked)
        is_list = record.is_called(answer, ("answer", "answers")) and not _is_turns(record.left[answer])
        reply = _first_answer(record, answer, notes) if is_list else record.left[answer]
        more = read_turns(reply, answer) if _is_turns(reply) else [{"role": "assistant", "content": reply}]
        record.take(answer)
        return _conversation(record, turns + more, untrained=len(turns))

    reply = _first_answer(record, answer, notes)
    for key in (key for key in (answer, "input") if isinstance(record.left.get(key), str)):
        if _is_turns(record.left[key]):
            notes.add(f"have `{record.name(key)}` that looks like messages, and is trained on as JSON text")
    if asked and isinstance(record.left[asked], list) and len(record.left[asked]) > 1:
        raise BadRow(f"has a list of several `{record.name(asked)}`. Write one row for each")
    if asked and _repeats(record.left.get("text"), [record.left[asked], record.left.get("input", ""), reply]):
        record.set_aside("text")
    document = record.one_of(_DOCUMENTS)
    if "input" in record.left and document and asked:
        roles = {document: "context", "input": "context"}
        raise BadRow(f"is ambiguous: `input` may be its document or its question. Join it with {record.flag(roles)}")
    if not (document or asked or "input" in record.left):
        raise _unknown(record)
    _note_blanks(record, given, notes)
    if asked == "instruction" and not document:  # Alpaca
        parts = [record.text(key) for key in ("instruction", "input") if key in record.left]
        prompt, question = "\n".join(parts), (len(parts[0].lstrip()) + 1 if len(parts[0]) < len(parts[-1]) else 0, 0)
    else:
        parts = [record.text(key) for key in (document, "input", asked) if key and key in record.left]
        prompt, question = "\n\n".join(parts), (0, len(parts[-1].rstrip()) + 2 if len(parts) > 1 else 0)
    record.take(answer)
    history = as_structure(record.take("history")) or []
    if not isinstance(history, list) or any(not isinstance(each, list | tuple) or len(each) != 2 for each in history):
        raise BadRow("has a `history` that is not a list of [question, reply] pairs. Mend the row")
    turns = [turn for each in [*history, (prompt, reply)] for turn in pair(*each)]
    return _conversation(record, turns)._replace(question=question)


def _note_blanks(record: _Record, given: dict[str, Any], notes: set[str]) -> None:
    """Of a document and a question that the row has a place for."""
    usual = ("input", "text") if "instruction" in given else ()  # in Alpaca
    for keys in (_DOCUMENTS, _QUESTIONS, ("input",)):
        places = [key for key in keys if key in given]
        blanks = [key for key in places if key not in usual and is_blank(given[key])]
        if blanks and all(is_blank(record.left.get(key)) for key in places):
            notes.add(f"have an empty `{record.name(blanks[0])}`, and are trained on without it")


def _conversation(record: _Record, turns: list[dict[str, Any]], untrained: int = 0) -> Conversation:
    system = record.take(record.one_of(("system", "system_prompt")))
    return read_conversation(turns, system, record.take("tools"), untrained)


def _repeats(text: Any, parts: list[Any]) -> bool:
    """Whether `text` is the whole example in a short frame, as in Alpaca's own files, and not a document."""
    if not all(isinstance(x, str) for x in (text, *parts)) or len(text) > sum(map(len, parts)) + _FRAME:
        return False
    return text.rstrip().endswith(parts[-1].strip()) and all(part in text for part in parts[:-1])


def _is_turns(value: Any) -> bool:
    value = as_structure(value)
    return isinstance(value, list) and bool(value) and all(isinstance(x, dict) and "role" in x for x in value)


def _first_answer(record: _Record, key: str, notes: set[str]) -> str:
    """Question sets list the answers that count as right."""
    value, name = record.left[key], record.name(key)
    if record.is_called(key, ["answers"]):
        value = as_structure(value)
        if isinstance(value, str) and value.startswith(("['", '["', "{'", '{"')):
            raise BadRow(f"has `{name}` that is not a readable list. Write it as JSON")
    if not record.is_called(key, ("answer", "answers")):
        return as_text(value, f"`{name}`")
    if isinstance(value := _unwrapped(value), list):
        if not value:
            raise BadRow(f"has no answer in `{name}`. Add the reply")
        if any(each != value[0] for each in value):
            notes.add(f"have several `{name}`, and are trained on the first")
        value = _unwrapped(value[0])
    return as_text(value, f"`{name}`")


def _unwrapped(answer: Any) -> Any:
    """SQuAD and its like give an answer's text beside its place."""
    return answer.get("text", answer) if isinstance(answer, dict) else answer
