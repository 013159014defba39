"""Finds the tool calls in a reply. Chat templates write them in a few syntaxes, and each has a reader here."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)  # what json and ast raise on bad text
_NAME_BEFORE = re.compile(r"([\w.-]+?)(?:commentary)?(?:[\s`]+json)?\s*\Z")
_FUNCTION_TAG = re.compile(r'<function=([^>\s]+)>|invoke name="([^"]+)">|<tool_call>\s*([\w.-]+)')
_ARGUMENT_TAGS = re.compile(
    r'(?:<parameter=|parameter name="|<arg_key>)([^<>"]+)(?:</arg_key>\s*<arg_value|"[^>]*)?>'
    r"(.*?)</[^<>]*(?:parameter|arg_value)>",
    re.DOTALL,
)


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


Reader = Callable[[str], Iterator[Call]]


def reader_for(written: str, calls: Sequence[Call]) -> Reader | None:
    """Return the reader that finds `calls` in `written`, which is how the chat template writes them."""
    wanted = [(call.name, set(call.arguments)) for call in calls]
    readers = (_json_calls, _named_json, _tagged, _python_calls, _bare_keys)
    return next((read for read in readers if [(x.name, set(x.arguments)) for x in read(written)] == wanted), None)


def same_calls(reply: str, written: str, read: Reader) -> bool:
    """Whether both texts make the same calls with the same arguments, in any order."""

    return sorted(map(_spelled, read(reply))) == sorted(map(_spelled, read(written)))


def same_names(reply: str, written: str, read: Reader) -> bool:
    return sorted(call.name for call in read(reply)) == sorted(call.name for call in read(written))


def json_in(text: str) -> list[str]:
    """The JSON objects in `text`, each in one spelling whatever its spacing and the order of its keys."""
    return [_spelled(found) for _, found in _objects(text)]


def _json_calls(text: str) -> Iterator[Call]:
    """{"name": "look_up", "arguments": {"clause": 4}}, as Qwen2.5 and Llama write it."""
    for _, found in _objects(text):
        arguments: Any = next((found[key] for key in ("arguments", "parameters", "args") if key in found), {})
        arguments = _value(arguments) if isinstance(arguments, str) else arguments
        if isinstance(found.get("name"), str) and isinstance(arguments, dict):
            yield Call(found["name"], arguments)


def _named_json(text: str) -> Iterator[Call]:
    """look_up{"clause": 4}, as Mistral, gpt-oss and DeepSeek-V3 write it, once their special tokens are dropped."""
    text = re.sub(r"<｜[^<>]*>", " ", text)  # noqa: RUF001
    for start, found in _objects(text):
        if name := _NAME_BEFORE.search(text, max(0, start - 200), start):
            yield Call(name[1].removeprefix("functions."), found)


def _tagged(text: str) -> Iterator[Call]:
    """<function=look_up><parameter=clause>4</parameter></function> and the like, as Qwen3.5 and GLM write it."""
    tags = list(_FUNCTION_TAG.finditer(text))
    for tag, end in zip(tags, [*(each.start() for each in tags[1:]), len(text)], strict=False):
        arguments = _ARGUMENT_TAGS.findall(text, tag.end(), end)
        yield Call(tag[1] or tag[2] or tag[3], {key: _value(value) for key, value in arguments})


def _python_calls(text: str) -> Iterator[Call]:
    """look_up(clause=4), as LFM2 and Olmo 3 write it."""
    done = 0
    for name in re.finditer(r"(?<![\w.-])[\w.-]+(?=\((?:\s*\w+=|\)))", text):
        for end in (x.end() for x in re.finditer(r"\)", text) if done <= name.end() <= x.start()):
            with suppress(*_UNREADABLE):
                if isinstance(call := ast.parse(f"f{text[name.end() : end]}", mode="eval").body, ast.Call):
                    yield Call(name[0], {str(x.arg): _python_value(x.value) for x in call.keywords})
                    done = end
                    break


def _bare_keys(text: str) -> Iterator[Call]:
    """call:look_up{clause:4}, as Gemma 4 writes it. Its quotes are special tokens, so the values stay text."""
    for name, body in re.findall(r"call:([\w.-]+)\{(.*?)\}(?=[^{}]*?call:|[^{}]*\Z)", text, re.DOTALL):
        pairs: list[str] = []
        for piece in re.split(r",(?=[\w-]+:)", body) if body else ():
            is_nested = pairs and pairs[-1].count("{") > pairs[-1].count("}")
            pairs.append(f"{pairs.pop()},{piece}" if is_nested else piece)
        yield Call(name, dict(pair.partition(":")[::2] for pair in pairs))


def _objects(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each outermost JSON object in `text`, with its position."""
    done = 0
    for brace in re.finditer(r"\{", text):
        if brace.start() >= done:
            with suppress(*_UNREADABLE):
                found, done = json.JSONDecoder().raw_decode(text, brace.start())
                yield brace.start(), found


def _value(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        with suppress(*_UNREADABLE):
            return parse(text.strip())
    return text.strip()


def _python_value(node: ast.expr) -> Any:
    with suppress(*_UNREADABLE):
        return ast.literal_eval(node)
    return _value(ast.unparse(node).replace("'", '"'))  # it has JSON's true, false or null


def _spelled(value: Any) -> str:
    return json.dumps(_plain(value), sort_keys=True, default=repr)


def _plain(value: Any) -> Any:
    """`value` with 4.0 as 4, and with text for keys."""
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
