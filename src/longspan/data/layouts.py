"""Tell a record's layout from its keys, and turn it into tokens, plain text or a conversation."""

from typing import Any, NamedTuple

from longspan.data.row import BadRow
from longspan.engine.stream import IGNORE

Message = dict[str, Any]


class Tokens(NamedTuple):
    ids: list[int]
    labels: list[int]


class Conversation(NamedTuple):
    messages: list[Message]
    replies: list[int]  # the assistant messages to train on
    tools: list[Any] | None = None


Example = Tokens | str | Conversation

# By the key that marks a layout: the keys that it reads.
_LAYOUTS = {
    "input_ids": {"input_ids", "labels", "attention_mask"},
    "messages": {"messages", "system", "tools"},
    "instruction": {"instruction", "input", "output", "system", "history"},
    "text": {"text"},
}
# Keys that plainly hold part of an example. Leaving one out would train on something else than was meant.
_CONTENT = {
    *("context", "document", "documents", "passage", "article", "content", "question", "query", "prompt"),
    *("answer", "answers", "response", "completion", "summary", "target", "conversations", "images", "audios"),
    *("videos", *(key for keys in _LAYOUTS.values() for key in keys)),
}
# Beside input_ids the text they came from is harmless, but these would change how the tokens are trained.
_TOKEN_MASKS = {"position_ids", "completion_mask", "assistant_masks", "loss_mask", "loss_scale", "seq_lengths"}
_ROLES = ("system", "developer", "user", "assistant", "tool")


def read_example(record: dict[str, Any]) -> tuple[Example, set[str]]:
    """The example, and the keys that it leaves unused."""
    # Tables give every row every key. Empty labels are not absent ones, though: those would train on every token.
    record = {k: v for k, v in record.items() if v not in (None, "", []) or (k, v) == ("labels", [])}
    layout = next((key for key in _LAYOUTS if key in record), None)
    if layout is None:
        raise BadRow(
            f"has no known layout (its keys with a value: {', '.join(record) or 'none'}). "
            "Give it `messages`; `instruction`, `input` and `output`; `text`; or `input_ids`"
        )
    unused = record.keys() - _LAYOUTS[layout]
    if lost := sorted(key for key in unused if key.lower() in (_TOKEN_MASKS if layout == "input_ids" else _CONTENT)):
        remedy = "Mask tokens with -100 in `labels`" if layout == "input_ids" else "Write the row as `messages`"
        raise BadRow(f"has `{lost[0]}`, which a row with `{layout}` would leave out. {remedy}, or remove that key")
    if layout == "input_ids":
        return _tokens(record), unused
    if layout == "text":
        return _text(record["text"], "`text`"), unused
    return _conversation(record["messages"] if layout == "messages" else _alpaca(record), record), unused


def _tokens(record: dict[str, Any]) -> Tokens:
    ids = record["input_ids"]
    columns = {"input_ids": ids, "labels": record.get("labels", ids)}
    if "attention_mask" in record:
        columns["attention_mask"] = record["attention_mask"]
    for name, column in columns.items():
        if not isinstance(column, list) or any(type(value) is not int for value in column):
            raise BadRow(f"has `{name}` that is not a list of whole numbers. Mend the row")
        if len(column) != len(ids):
            raise BadRow(f"has {len(ids)} input_ids but {len(column)} {name}. Give one each, with {IGNORE} to mask")
    if not all(columns.get("attention_mask", ())):
        raise BadRow("is padded: its attention_mask has zeros. Remove the padding")
    return Tokens(ids, columns["labels"])


def _alpaca(record: dict[str, Any]) -> list[Message]:
    if "output" not in record:
        raise BadRow("has an `instruction` but no `output` to train on. Add the reply")
    history = record.get("history", [])
    if not isinstance(history, list) or any(not isinstance(pair, list) or len(pair) != 2 for pair in history):
        raise BadRow("has a `history` that is not a list of [question, reply] pairs. Mend the row")
    prompt = "\n".join(_text(record[key], f"`{key}`") for key in ("instruction", "input") if key in record)
    pairs = [*history, [prompt, _text(record["output"], "`output`")]]
    return [{"role": role, "content": pair[at]} for pair in pairs for at, role in enumerate(("user", "assistant"))]


def _conversation(given: Any, record: dict[str, Any]) -> Conversation:
    if not isinstance(given, list) or not all(isinstance(message, dict) for message in given):
        raise BadRow("has `messages` that is not a list of objects. Give each a `role` and a `content`")
    if "system" in record:
        if given[0].get("role") == "system":
            raise BadRow("has both a `system` key and a system message. Keep one")
        given = [{"role": "system", "content": record["system"]}, *given]
    if not isinstance(record.get("tools", []), list):
        raise BadRow("has `tools` that is not a list. Give a list of JSON schemas")
    messages, replies = [], []
    for index, original in enumerate(given):
        message = {key: value for key, value in original.items() if value is not None}
        role, what = message.get("role"), f"message {index + 1}"
        if role not in _ROLES:
            raise BadRow(f"has the role {role!r} in {what}. Use one of {', '.join(_ROLES)}")
        calls = message.get("tool_calls", [])
        if not isinstance(calls, list) or not all(map(_names_a_function, calls)):
            raise BadRow(f"has `tool_calls` in {what} that are not a list of calls. Give each a function's `name`")
        message["content"] = _text(message.get("content", "" if calls else None), what)
        weights = [message.pop(key) for key in ("weight", "loss", "loss_scale") if key in message]
        if any(weight not in (0, 1) for weight in weights):
            raise BadRow(f"has a weight other than 0 or 1 in {what}. A reply is either trained on or not")
        if role == "assistant" and all(weights):
            if not message["content"].strip() and not calls:
                raise BadRow(f"has an empty reply in {what}. Write the reply")
            replies.append(index)
        messages.append(message)
    if not any(message["role"] == "assistant" for message in messages):
        raise BadRow("has no assistant message, so no labels to train on. Add the reply")
    return Conversation(messages, replies, record.get("tools"))


def _names_a_function(call: Any) -> bool:
    function = call.get("function", call) if isinstance(call, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _text(value: Any, what: str) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in value):
        return "".join(_text(part.get("text"), what) for part in value)
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise BadRow(f"has no text in {what}. Give a string")
    return value
