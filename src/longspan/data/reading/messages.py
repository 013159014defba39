"""A list of turns in any common form, as the messages that chat templates take."""

from typing import Any, NamedTuple

from longspan.data.reading.values import as_structure, as_text, is_empty
from longspan.data.row import BadRow

Message = dict[str, Any]

REASONING = ("reasoning_content", "thinking", "reasoning")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_WEIGHTS = ("weight", "loss", "loss_scale", "loss_mask", "train", "training", "masked")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_SPELLINGS = {"from": "role", "value": "content"}
_WORDS = {"true": 1, "false": 0, "1": 1, "0": 0}


class Conversation(NamedTuple):
    messages: list[Message]
    replies: list[int]  # the assistant messages to train on
    tools: list[Any] | None = None
    # Of the last user message, the characters at each end that are the question and not the document.
    question: tuple[int, int] = (0, 0)


def read_turns(given: Any, what: str) -> list[Message]:
    given = as_structure(given)
    given = [as_structure(turn) for turn in given] if isinstance(given, list) else given
    if not isinstance(given, list) or not all(isinstance(turn, dict) for turn in given):
        raise BadRow(f"has `{what}` that is not a list of objects. Give each a `role` and a `content`")
    turns = []
    for original in given:
        turn = {str(key).lower(): value for key, value in original.items() if value is not None}
        if turn.keys() == {"human", "assistant"}:  # ms-swift's form of ShareGPT
            turns += pair(turn["human"], turn["assistant"])
        else:
            renames = {old: new for old, new in _SPELLINGS.items() if new not in turn}
            turns.append({renames.get(key, key): value for key, value in turn.items()})
    return turns


def pair(question: Any, reply: Any) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]


def role_of(turn: Message) -> str | None:
    return _ROLES.get(str(turn.get("role")).strip().lower())


def read_conversation(turns: list[Message], system: Any, tools: Any, untrained: int = 0) -> Conversation:
    """The first `untrained` turns are context, whoever speaks in them."""
    if system is not None:
        if turns and str(turns[0].get("role")).lower() == "system":
            raise BadRow("has both a `system` key and a system message. Keep one")
        turns, untrained = [{"role": "system", "content": system}, *turns], untrained + 1
    tools = [as_structure(x) for x in tools] if isinstance(tools := as_structure(tools), list) else tools
    if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise BadRow("has `tools` that is not a list of objects. Give a list of JSON schemas")
    messages: list[Message] = []
    replies: list[int] = []
    for index, turn in enumerate(turns):
        what = f"message {index + 1}"
        message = _message(turn, what)
        is_trained = _take_weight(message, what) and index >= untrained
        if str(turn.get("role")).lower().endswith("_call") and messages and messages[-1]["role"] == "assistant":
            if (len(messages) - 1 in replies[-1:]) != is_trained:
                raise BadRow(f"has a call in {what} that is weighted unlike the rest of its turn. Weight them alike")
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])  # one turn, written as several
            continue
        if message["role"] == "assistant" and is_trained:
            replies.append(len(messages))
        messages.append(message)
    for index in replies:
        if not messages[index]["content"].strip() and "tool_calls" not in messages[index]:
            raise BadRow(f"has an empty reply in message {index + 1}. Write the reply")
    if not any(message["role"] == "assistant" for message in messages):
        raise BadRow("has no assistant message, so no labels to train on. Add the reply")
    return Conversation(messages, replies, tools or None)


def _take_weight(message: Message, what: str) -> bool:
    """Whether all the keys that can mask it leave it trained. They are removed."""
    given = {key: value for key in _WEIGHTS if (value := message.pop(key, None)) is not None}
    weights = {key: _WORDS.get(str(value).lower(), value) for key, value in given.items()}
    if any(weight not in (0, 1) for weight in weights.values()):
        raise BadRow(f"has a weight other than 0 or 1 in {what}. A reply is either trained on or not")
    return not weights.pop("masked", 0) and all(weights.values())


def _message(turn: Message, what: str) -> Message:
    said = turn.get("role")
    if (role := role_of(turn)) is None:
        raise BadRow(f"has the role {said!r} in {what}. Use system, developer, user, assistant or tool")
    message = {key: value for key, value in turn.items() if key == "content" or not is_empty(value)} | {"role": role}
    if str(said).lower().endswith("_call"):
        message["tool_calls"] = message.pop("content", None)
    elif "function_call" in message:
        message["tool_calls"] = message.pop("function_call")
    if "tool_calls" in message:
        calls = as_structure(message["tool_calls"])
        if not isinstance(calls, list):
            calls = [calls]
        message["tool_calls"] = [_call(call, what) for call in calls]

    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list):
        thoughts = [part for part in content if isinstance(part, dict) and part.get("type") in REASONING]
        content = [{"type": "text", "text": x} if isinstance(x, str) else x for x in content if x not in thoughts]
        if thoughts:
            message[REASONING[0]] = "".join(as_text(x.get(x["type"], x.get("text")), what) for x in thoughts)
    message["content"] = as_text(content, what)
    return message


def _call(call: Any, what: str) -> dict[str, Any]:
    """Arguments become an object, since templates write them as JSON and would escape JSON text a second time."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"has `tool_calls` in {what} that are not a list of calls. Give each a function's `name`")
    named = [key for key in _ARGUMENTS if key in function]
    if not named and (others := [key for key in function if key not in ("name", "id", "type", "index")]):
        raise BadRow(f"has a call in {what} with `{others[0]}` and no `arguments`. Put its arguments under that key")
    arguments = as_structure(next(filter(None, map(function.get, named)), {}))
    if not isinstance(arguments, dict):
        raise BadRow(f"has a call's arguments in {what} that are not a JSON object. Mend them")
    outer = {key: value for key, value in call.items() if key in ("id", "type") or "function" in call}
    return {"type": "function"} | outer | {"function": {"name": function["name"], "arguments": arguments}}
