"""Rewrites other records of a conversation as chat messages: Anthropic's parts, OpenAI Responses items, transcripts."""

import re
from itertools import groupby
from typing import Any

from longspan.batch.row import BadRow
from longspan.dataset.reading import keys
from longspan.dataset.reading.values import are_parts, as_structure, as_text

Message = dict[str, Any]

_CALLS, _OUTPUTS = ("function_call", "custom_tool_call"), ("function_call_output", "custom_tool_call_output")
_ITEMS = ("message", "reasoning", *_CALLS, *_OUTPUTS)
_OF_THE_API = ("type", "id", "status", "phase")  # keys of an item that the model never sees
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")  # as Anthropic's HH-RLHF writes them


def is_item(turn: Message) -> bool:
    return turn.get("type") in _ITEMS


def are_items(value: Any) -> bool:
    """Whether the value is a list of OpenAI Responses items, and not a reply's parts, which may be reasoning too."""
    value = as_structure(value)
    return are_parts(value) and all(map(is_item, value)) and any(item["type"] != "reasoning" for item in value)


def transcript_turns(text: Any, is_prompt: bool = True) -> list[Message]:
    """Return the turns of a text such as "Human: Hi\\n\\nAssistant:", or [] for any other value.

    A prompt must end where the assistant is about to speak, and that empty turn is left off.
    """
    if not (isinstance(text, str) and text.lstrip().startswith("Human:")):
        return []
    _, *parts = _SPEAKER.split(text)
    turns = [{"role": role.lower(), "content": said} for role, said in zip(parts[::2], parts[1::2], strict=True)]
    is_open = turns[-1]["role"] == "assistant" and not turns[-1]["content"].strip()
    return turns if not is_prompt else turns[:-1] if is_open else []


def as_messages(turns: list[Message]) -> list[Message]:
    """Give each tool call and each result the form that chat templates take. Ordinary messages are unchanged."""
    messages: list[Message] = []
    names: dict[str, Any] = {}  # each called tool's name, by the call's id: some templates print it with the result
    was_item = False
    for turn in turns:
        for message in [_from_item(turn, names) | _marks(turn)] if is_item(turn) else _from_parts(turn, names):
            if was_item and is_item(turn) and _goes_on(messages[-1], message):
                for key in ("content", "tool_calls"):
                    message |= {key: both} if (both := _listed(messages[-1], key) + _listed(message, key)) else {}
                message = messages.pop() | message
            messages.append(message)
        was_item = is_item(turn)
    return _in_order_of_calls(messages, list(names)) if names else messages


def _in_order_of_calls(messages: list[Message], calls: list[str]) -> list[Message]:
    """Results may arrive in any order, but a template that prints no ids pairs them with the calls by position."""
    places, ordered = {call: at for at, call in enumerate(calls)}, list[Message]()
    for _, run in groupby(messages, lambda x: x.get("role") == "tool" and str(x.get("tool_call_id")) in places):
        ordered += sorted(run, key=lambda x: places.get(str(x.get("tool_call_id")), 0))
    return ordered


def _goes_on(last: Message, message: Message) -> bool:
    """One reply is several items: its reasoning, its text and each call. Items with other masks are joined later."""
    return last.get("role") == message.get("role") == "assistant" and _marks(last) == _marks(message)


def _marks(given: Message) -> Message:
    return {key: value for key, value in given.items() if key in keys.WEIGHTS or "mask" in key}


def _listed(message: Message, key: str) -> list[Any]:
    value = message.get(key, [])
    return value if isinstance(value, list) else [value]


def _from_item(item: Message, names: dict[str, Any]) -> Message:
    kind, call = item["type"], item.get("call_id")
    if kind in _CALLS and "role" not in item:
        arguments = item.get("arguments") if kind == "function_call" else {"input": item.get("input")}
        return {"role": "assistant", "tool_calls": [_call(call, item.get("name"), arguments, names)]}
    if kind in _OUTPUTS:
        return _result(call, item.get("output", ""), names)
    if kind == "reasoning" and "role" not in item:  # encrypted reasoning cannot be trained, so it gives no part
        parts = _listed(item, "content") or _listed(item, "summary")
        texts = [as_text([part] if isinstance(part, dict) else part, "a reasoning item") for part in parts]
        return {"role": "assistant", "content": [{"type": "reasoning", "text": "\n\n".join(texts)}]}
    return {key: value for key, value in item.items() if key not in _OF_THE_API}


def _from_parts(turn: Message, names: dict[str, Any]) -> list[Message]:
    """In Anthropic's form, a call is a part of the reply, and its result is a part of the next user message."""
    parts = turn.get("content")
    if not isinstance(parts, list):
        return [turn]
    calls, results, rest = [], [], []
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "tool_use":
            if _marks(part):
                raise BadRow("has a mask on a `tool_use` part. Put it on the whole message, or on the other parts")
            calls.append(_call(part.get("id"), part.get("name"), part.get("input"), names))
        elif kind == "tool_result":
            results.append(_result(part.get("tool_use_id"), part.get("content") or "", names))
        elif kind != "redacted_thinking":
            rest.append(part)
    own = turn | {"content": rest} | ({"tool_calls": calls} if calls else {})
    return [*results, own] if rest or calls or not results else results


def _call(call: Any, name: Any, arguments: Any, names: dict[str, Any]) -> Message:
    names[str(call)] = name
    return ({"id": call} if call else {}) | {"function": {"name": name, "arguments": arguments}}


def _result(call: Any, content: Any, names: dict[str, Any]) -> Message:
    if are_parts(content):
        content = "\n".join(as_text([part], "a tool's result") for part in content)
    return {"role": "tool", "content": content, "tool_call_id": call, "name": names.get(str(call))}
