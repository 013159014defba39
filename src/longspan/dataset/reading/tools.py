"""Converts tool schemas and tool calls, in any common form, into the form that chat templates take."""

import re
from typing import Any

from longspan.batch.row import BadRow
from longspan.dataset.reading.values import as_structure

_ARGUMENTS = ("arguments", "parameters", "args", "input")
_SCHEMAS = ("parameters", "input_schema")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def read_tools(given: Any) -> list[dict[str, Any]] | None:
    if given is None:
        return None
    tools = as_structure(given)
    tools = [as_structure(tool) for tool in tools] if isinstance(tools, list) else [tools]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("has `tools` that is not a list of objects. Give a list of JSON schemas")
    return [_wrapped(tool) for tool in tools] or None


def are_tools(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    function = first.get("function", first) if isinstance(first, dict) else None
    return isinstance(function, dict) and "name" in function and any(key in function for key in _SCHEMAS)


def text_and_calls(given: Any) -> tuple[str, Any]:
    """Separate the calls that a text has in <tool_call> tags from the rest of it. Any other value is all calls."""
    tagged = _TAGGED_CALL.findall(given) if isinstance(given, str) else []
    return (_TAGGED_CALL.sub("", given).strip(), tagged) if tagged else ("", given)


def read_calls(given: Any, what: str) -> list[dict[str, Any]]:
    text, calls = text_and_calls(given)
    calls = as_structure(given if text else calls)
    return [_call(as_structure(call), what) for call in (calls if isinstance(calls, list) else [calls])]


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    """Wrap a bare schema as {"type": "function", "function": ...}, as servers do. Built-in tools are unchanged."""
    if "function" in tool or "name" not in tool or tool.get("type", "function") != "function":
        return tool
    function = {"parameters" if key in _SCHEMAS else key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": function}


def _call(call: Any, what: str) -> dict[str, Any]:
    """Normalise a tool call. Arguments in JSON text are parsed, or the template would escape them a second time."""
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
