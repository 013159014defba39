"""Recognises a record's layout by its keys, and turns it into tokens, plain text or a conversation. See `LAYOUTS`."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

from longspan.batch.row import IGNORE, BadRow
from longspan.dataset.reading import keys
from longspan.dataset.reading.answers import read_answers
from longspan.dataset.reading.beside import check_verdict, conversation_of
from longspan.dataset.reading.blanks import check_parts, check_plain
from longspan.dataset.reading.choices import take_choices
from longspan.dataset.reading.clues import QUESTIONS, Clues
from longspan.dataset.reading.columns import DROPPED
from longspan.dataset.reading.fields import Fields
from longspan.dataset.reading.keys import KNOWN
from longspan.dataset.reading.marks import MOST_WEIGHT, as_number, weight_of
from longspan.dataset.reading.messages import Conversation, Message, are_turns, pair, read_turns, role_of
from longspan.dataset.reading.prose import strings_in
from longspan.dataset.reading.traces import are_items, transcript_turns
from longspan.dataset.reading.values import are_parts, as_structure, is_broken_list, is_empty
from longspan.dataset.visuals.media import followed_by
from longspan.utils.notices import notify

_FRAME = 300  # the most characters that a prompt template such as Alpaca's adds around an example
_TOKEN_LAYOUTS = ("position_ids", "seq_lengths")


class Tokens(NamedTuple):
    ids: list[int]
    labels: list[int]
    weights: list[float] | None = None  # a loss weight for each label


Example = Tokens | str | Conversation


class Reading(NamedTuple):
    example: Example
    layout: str  # the keys that were read, such as "question + answer"
    unused: set[str]
    weight: float = 1.0  # multiplies the loss of the whole record
    clues: Clues | None = None
    # For `rlhf`: the chosen and the rejected reply, each with its prompt.
    replies: Sequence[Tokens | Conversation | None] = ()
    values: Sequence[float] = ()  # see `Row.values`
    columns: Mapping[str, Any] | None = None  # the record's own keys and values, if the objective needs them


class LeftOut(BadRow):
    """The record is masked as a whole, so it is skipped. The message is a sentence for `notify`."""


def read_example(given: dict[str, Any], spelled: Mapping[str, str], wants_text: bool = False) -> Reading:
    """Turn a record into an example. `given` has normalised keys, and `spelled` maps them to the file's spelling.

    With `wants_text`, as in `pt`, plain text is accepted even if it has a class label or its question is missing.
    """
    fields = Fields(given, spelled)
    weight = take_row_weight(fields)
    read = next(layout.read for layout in LAYOUTS if layout.is_found(fields))
    example = read(fields)
    fields.check_no_media()
    if not (wants_text or isinstance(example, Conversation)):
        check_plain(fields)
    if isinstance(example, Conversation):
        fields.check_left_over([*strings_in([example.messages, example.tools]), *example.answers])
    elif isinstance(example, str):
        fields.check_left_over([example])
    unused = {*map(fields.name, fields.left), *fields.copies}
    return Reading(example, " + ".join(fields.taken), unused, weight, fields.clues)


def prompt_hash(example: Example) -> int:
    """Hash all that comes before the example's last reply.

    The hash identifies a row whatever the chat template, the tokenizer or the layout.
    """
    asked: Any = example
    if isinstance(asked, Conversation):
        last = max(index for index, message in enumerate(asked.messages) if message["role"] == "assistant")
        asked = [message["content"] for message in asked.messages[: last or 1]]
    elif isinstance(asked, Tokens):
        asked = asked.ids
    return int.from_bytes(hashlib.sha256(json.dumps(asked).encode()).digest()[:8], "little", signed=True)


def with_reply(given: dict[str, Any], reply: str) -> dict[str, Any]:
    """Add `reply` to a record that ends with an unanswered question. Return any other record unchanged."""
    present = {key: value for key, value in given.items() if not is_empty(value)}
    if present.keys() & keys.PAIRED:
        return given
    if key := next((key for key in keys.TURNS if key in present), None):
        turns = read_turns(present[key], key)
        is_answered = turns and role_of(turns[-1]) == "assistant"
        return given if is_answered else given | {key: [*turns, {"role": "assistant", "content": reply}]}
    is_asked = present.keys() & {*keys.QUESTIONS, "input"} or given.keys() & set(keys.ANSWERS)
    return given | {"answer": reply} if is_asked and present.keys().isdisjoint((*keys.ANSWERS, "input_ids")) else given


def take_row_weight(fields: Fields) -> float:
    weight = 1.0
    for key in [key for key in keys.WEIGHTS if as_number(fields.left.get(key)) is not None]:
        weight *= (own := weight_of(key, fields.left.pop(key), "the row"))
        if not own:
            raise LeftOut(f"A row is left out because its `{fields.name(key)}` masks it.")
        if own != 1:
            notify(
                f"A row's loss is multiplied by its `{fields.name(key)}`. If that is not meant, drop it with --columns."
            )
    return weight


def _token_weights(fields: Fields, count: int) -> list[float] | None:
    """Return each token's weight: the product of the record's per-token masks and weights. None if it has none."""
    names = [x for x in (*keys.TOKEN_MASKS, *keys.TOKEN_WEIGHTS) if x in fields.left]
    product = [1.0] * count if names else None
    for name in names:
        column = as_structure(fields.take(name))
        weights = list(map(as_number, column)) if isinstance(column, list) else [None]
        if not all(weight is not None and 0 <= weight <= MOST_WEIGHT for weight in weights):
            raise BadRow(f"has `{name}` that is not a list of numbers from 0 to {MOST_WEIGHT:,}. Mend the row")
        if name in keys.TOKEN_MASKS and not set(weights) <= {0, 1}:
            raise BadRow(f"has a value other than 0 or 1 in `{name}`. Give weights as `loss_scale`")
        if len(weights) != count:
            raise BadRow(f"has {count} input_ids but {len(weights)} {name}. Give one value for each token")
        product = [x * (y or 0) for x, y in zip(product or (), weights, strict=True)]
    return product


def _tokens(fields: Fields) -> Tokens:
    """Read a record of `input_ids`. Any text columns beside them are ignored, as the text that was tokenised."""
    names = [name for name in ("input_ids", "labels", "attention_mask") if name in fields.left]
    columns = {name: as_structure(fields.take(name)) for name in names}
    if isinstance(fields.left.get("label"), bool):
        check_verdict(fields)
    ids = columns["input_ids"]
    for name, column in columns.items():
        if not isinstance(column, list) or set(map(type, column)) - ({int, bool} if "mask" in name else {int}):
            raise BadRow(f"has `{name}` that is not a list of whole numbers. Mend the row")
        if len(column) != len(ids):
            raise BadRow(
                f"has {len(ids)} input_ids but {len(column)} {name}. "
                f"Give one value for each token, with {IGNORE} to mask"
            )
    if not ids:
        raise BadRow("has no input_ids. Remove the row")
    if not all(columns.get("attention_mask", ())):
        raise BadRow("is padded: its attention_mask has zeros. Remove the padding")
    weights = _token_weights(fields, len(ids))
    for key, value in fields.left.items():
        if key in (*_TOKEN_LAYOUTS, *keys.WEIGHTS, *keys.PAIRED) or (
            "mask" in key and isinstance(as_structure(value), list)
        ):
            raise BadRow(
                f"has `{fields.name(key)}`, which a row of {' + '.join(fields.taken)} would leave out. "
                f"Mask tokens with {IGNORE} in `labels`, or drop it with {fields.flag({key: DROPPED})}"
            )
    labels = columns.get("labels", ids)
    lost = next((key for key in ("labels", *keys.TOKEN_MASKS) if key in fields.given), None)
    if lost and "labels" not in columns and weights is None:
        raise BadRow(
            f"has an empty `{fields.name(lost)}`, so its prompt would be trained too. "
            f"Fill it in, or to train on every token of every row drop it with {fields.flag({lost: DROPPED})}"
        )
    if set(labels[:-1]) - {IGNORE} and _are_labels_of(labels, ids[1:]) and not _are_labels_of(labels, ids):
        raise BadRow(
            "has `labels` that are shifted already, so the model would learn the token after next. "
            f"Give each token its own id as its label, or {IGNORE}"
        )
    if weights is None:
        return Tokens(ids, labels)
    labels = [label if weight else IGNORE for label, weight in zip(labels, weights, strict=True)]
    return Tokens(ids, labels, None if set(weights) <= {0, 1} else weights)


def _are_labels_of(labels: list[int], ids: list[int]) -> bool:
    return all(label in (IGNORE, token) for label, token in zip(labels, ids, strict=False))


def _turns_key(fields: Fields) -> str | None:
    """Return the key that holds the conversation, or None.

    That is a usual name such as `messages`, or else the only list of messages in a record with no other text to train
    on.
    """
    if key := fields.one_of(keys.TURNS):
        return key
    if fields.has({*keys.ANSWERS, *keys.PAIRED, *keys.PLAIN}) or (
        fields.has(keys.QUESTIONS) and fields.has(keys.DOCUMENTS)
    ):
        return None
    found = [key for key, value in fields.left.items() if key not in keys.QUESTIONS and are_turns(value)]
    return found[0] if len(found) == 1 else None


def _messages(fields: Fields) -> Conversation:
    key = _turns_key(fields)
    conversation = conversation_of(fields, read_turns(fields.take(key), str(key)))
    fields.clues.shown.add(QUESTIONS)
    said = {text.strip() for message in conversation.messages for text in message.values() if isinstance(text, str)}
    for copy in [key for key, value in fields.left.items() if isinstance(value, str) and value.strip() in said]:
        fields.set_aside(copy)
    return conversation


def _prompt_key(fields: Fields) -> str | None:
    """Return the key whose prompt is a conversation, or whose reply is a list of OpenAI Responses items."""
    for key in (*keys.QUESTIONS, "input"):
        value = fields.left.get(key)
        if key == "input" and isinstance(value, str):
            return key if are_items(fields.left.get("output")) else None
        if are_turns(value) or transcript_turns(value):
            return key
    return None


def _is_completion(fields: Fields) -> bool:
    return fields.has(keys.ANSWERS) and _prompt_key(fields) is not None


def _completion(fields: Fields) -> Conversation:
    fields.one_of(keys.QUESTIONS)  # refuses two prompts
    answer, asked = str(fields.one_of(keys.ANSWERS)), str(_prompt_key(fields))
    prompt = fields.take(asked)
    spoken = transcript_turns(prompt)
    turns = spoken or read_turns(prompt if are_turns(prompt) else pair(prompt, "")[:1], asked)
    is_list = fields.is_called(answer, ("answer", "answers")) and not are_turns(fields.left[answer])
    reply, *others = read_answers(fields, answer) if is_list else [fields.left[answer]]
    reply = reply.lstrip() if spoken and isinstance(reply, str) else reply
    if is_broken_list(reply):
        raise BadRow(f"has a list in {fields.shown(answer)} that cannot be read. Save the table as JSONL or Parquet")
    more = read_turns(reply, answer) if are_turns(reply) else [{"role": "assistant", "content": reply}]
    fields.take(answer)
    fields.clues.shown.add(QUESTIONS)
    return conversation_of(fields, turns + more, len(turns))._replace(answers=(reply, *others) if others else ())


def _answered(fields: Fields) -> Conversation:
    answer, asked = str(fields.one_of(keys.ANSWERS)), fields.one_of(keys.QUESTIONS)
    reply, *others = read_answers(fields, answer)
    for key in (key for key in (answer, "input") if isinstance(fields.left.get(key), str)):
        if are_turns(fields.left[key]):
            raise BadRow(
                f"has messages in {fields.shown(key)}, which would be trained as JSON text. "
                "Give only their text there, or write the whole row as `messages`"
            )
    if broken := next((key for key in (answer, asked, "input") if key and is_broken_list(fields.left.get(key))), None):
        raise BadRow(f"has a list in {fields.shown(broken)} that cannot be read. Save the table as JSONL or Parquet")
    if asked and isinstance(fields.left[asked], list) and len(fields.left[asked]) > 1:
        raise BadRow(f"has a list of several `{fields.name(asked)}` and one answer. Give a list of as many answers")
    if asked and _repeats(fields.left.get("text"), [fields.left[asked], fields.left.get("input", ""), reply]):
        fields.set_aside("text")
    document = fields.one_of(keys.DOCUMENTS)
    if "input" in fields.left and document and asked:
        raise BadRow(
            f"is ambiguous: {fields.shown('input')} may belong to its document or to its question. Join it with "
            f"{fields.flag({document: 'context', 'input': 'context'})} or "
            f"{fields.flag({asked: 'question', 'input': 'question'})}"
        )
    if not (document or asked or "input" in fields.left):
        raise fields.unknown()
    check_parts(fields, document, asked)
    if answer in ("answer", "answers") and not (asked or "input" in fields.left):
        fields.check_no_question_is_left()
    if asked == "instruction" and not document:  # Alpaca
        parts = [fields.text(key) for key in ("instruction", "input") if key in fields.left]
        prompt, head, tail = "\n".join(parts), len(parts[0].lstrip()) + 1 if len(parts[0]) < len(parts[-1]) else 0, 0
    else:
        parts = [fields.text(key) for key in (document, "input", asked) if key and key in fields.left]
        prompt, head, tail = reduce(followed_by, parts), 0, len(parts[-1].rstrip()) + 2 if len(parts) > 1 else 0
    options, choices, reply = take_choices(fields, reply, keys.OPTION_NUMBERS.get(answer))
    if options:
        prompt, tail = f"{prompt.rstrip()}\n{options}", tail + 1 + len(options.rstrip())
    # A reply that is a list of parts is passed on as a list, because each part may have its own mask.
    turns = [*_history(fields), *pair(prompt, value if are_parts(value := fields.take(answer)) else reply)]
    answers = (reply, *others) if others and not options else ()
    shared = max(parts, key=len) if len(parts) > 1 else ""
    return conversation_of(fields, turns)._replace(
        question=(head, tail), answers=answers, choices=choices, document=shared
    )


def _history(fields: Fields) -> list[Message]:
    history = as_structure(fields.take("history")) or []
    if not isinstance(history, list) or any(not isinstance(each, list | tuple) or len(each) != 2 for each in history):
        raise BadRow("has a `history` that is not a list of [question, reply] pairs. Mend the row")
    return [turn for each in history for turn in pair(*each)]


def _plain(fields: Fields) -> str:
    given = fields.given
    asked = next((key for key in (*keys.QUESTIONS, "input") if key in fields.left), None)
    expected = next((key for key in keys.ANSWERS if key in given), "output" if asked == "instruction" else "answer")
    if fields.has(keys.PAIRED):
        roles = {key: "answer" if key in keys.CHOSEN else DROPPED for key in sorted(fields.left.keys() & keys.PAIRED)}
        raise BadRow(
            f"has `{fields.name(min(roles))}`, so it is preference data, for `longspan rlhf`. To train on the "
            f"preferred reply alone, give it its role and drop the other: {fields.flag(roles)}"
        )
    # In a table of mixed layouts, a row of plain text has an empty answer column too. But then it also has an empty
    # question column.
    is_unanswered = expected in given and not given.keys() & {*keys.QUESTIONS, "input", *keys.TURNS}
    if (asked or is_unanswered) and (expected in given or fields.left.keys() <= KNOWN):
        raise BadRow(f"has no `{fields.name(expected)}` to train on. Add the reply")
    if fields.has({"role", "from"}) and fields.has({"content", "value"}):
        raise BadRow('is one message and not a conversation. Write each row as {"messages": [...]}')
    if not asked and (key := fields.one_of(keys.PLAIN)):
        if isinstance(fields.left[key], list) and len(fields.left[key]) > 1:
            notify(f"`{fields.name(key)}` holds a list, which is joined into one text.")
        return fields.text(key)
    raise fields.unknown()


class Layout(NamedTuple):
    is_found: Callable[[Fields], bool]
    read: Callable[[Fields], Example]  # removes the keys that it uses from `fields.left`


# The first layout that matches reads the record.
LAYOUTS = [
    Layout(lambda fields: "input_ids" in fields.left, _tokens),
    Layout(lambda fields: _turns_key(fields) is not None, _messages),
    Layout(_is_completion, _completion),
    Layout(lambda fields: fields.has(keys.ANSWERS), _answered),
    Layout(lambda _: True, _plain),
]


def _repeats(text: Any, parts: list[Any]) -> bool:
    """Whether `text` only repeats the question and answer in a short template, as Alpaca's `text` column does."""
    if not all(isinstance(x, str) for x in (text, *parts)) or len(text) > sum(map(len, parts)) + _FRAME:
        return False
    return text.rstrip().endswith(parts[-1].strip()) and all(part in text for part in parts[:-1])
