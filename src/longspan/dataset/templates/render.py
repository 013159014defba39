"""Runs a chat template. It first renders a few test conversations, to learn which message formats it accepts."""

import inspect
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from jinja2 import TemplateError, TemplateSyntaxError
from transformers import PreTrainedTokenizerBase

from longspan.batch.row import BadRow
from longspan.batch.visual import Kind
from longspan.dataset.reading.messages import REASONING, Conversation, Message, pair
from longspan.dataset.visuals.media import as_parts, media_in
from longspan.dataset.visuals.vision import Vision
from longspan.options.prompting import Template, without_settings
from longspan.utils.errors import Refused, first_line

MARKER = "\ue000reply\ue001"

_OWN_ARGUMENTS = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters.keys() - {"documents"}
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
_SCHEMA = {"type": "object", "properties": {"marker": {"type": "string", "description": "Any."}}}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "Any.", "parameters": _SCHEMA}}
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "probe", "arguments": {"marker": MARKER}}}
A_REPLY = Conversation(pair("a", "b"), [1])
A_CALL = Conversation([pair("a", "")[0], {"role": "assistant", "content": "", "tool_calls": [_CALL]}], [1], [_TOOL])


class _Forms(NamedTuple):
    text_as_parts: bool = False  # content must be a list of parts, as vision models' templates need
    arguments_as_text: bool = False
    no_text_as_none: bool = False  # a tool call without text must have the content None, and not ""


class Renderer:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        now: datetime,
        variables: Mapping[str, Any],
        template: Template,
        vision: Vision | None = None,
    ) -> None:
        self._tokenizer, self._variables, self._template, self._vision = tokenizer, variables, template, vision
        self._now = now  # some templates print the date, which must stay the same for a whole run

    def source(self, tools: list[Any] | None = None) -> str:
        """Return the template's Jinja source, with any call for today's date replaced by a fixed date."""
        if not (template := self._template):
            raise Refused(
                "The model has no chat template, which conversations need. Use its instruct version, or pass "
                "--chat_template with a Jinja file, or with `plain` to put the reply straight after the prompt."
            )
        if isinstance(template, dict):  # there are several templates, and the tokenizer picks the one for tools
            template = without_settings(self._tokenizer.get_chat_template(tools=tools))
        return _CLOCK.sub(lambda call: json.dumps(self._now.strftime(call[2])), template)

    def reads(self, key: str, tools: list[Any] | None = None) -> bool:
        """Whether the template's source mentions this key of a message."""
        return bool(re.search(rf"""\.{re.escape(key)}\b|["']{re.escape(key)}["']""", self.source(tools)))

    def text(self, conversation: Conversation, messages: list[Message] | None = None) -> str:
        """Render the conversation. If `messages` are given, they replace the conversation's messages."""
        return self._render(conversation, conversation.messages if messages is None else messages, self._forms)

    def prompt(self, conversation: Conversation, count: int) -> str:
        """Return the generation prompt that inference builds from the first `count` messages."""
        return self._render(conversation, conversation.messages[:count], self._forms, add_generation_prompt=True)

    def around(self, conversation: Conversation, index: int, marked: Message) -> tuple[str, str] | None:
        """Render with message `index` replaced by `marked`, and return the text before and after the `MARKER` in it.

        Returns None unless the marker appears exactly once.
        """
        messages = list(conversation.messages)
        messages[index] = marked
        before, *others = self.text(conversation, messages).split(MARKER)
        return (before, others[0]) if len(others) == 1 else None

    def frame(self, kind: Kind) -> tuple[str, str] | None:
        """Return what the template writes before and after the token of an image or a video. None if it has none."""
        assert self._vision
        marker = {"type": "text", "text": MARKER}
        with suppress(BadRow):
            text = self._render(A_REPLY, [{"role": "user", "content": [marker, {"type": kind}, marker]}], _Forms())
            before, _, after = "".join(text.split(MARKER)[1:2]).partition(self._vision.token(kind))
            return (before, after) if self._vision.token(kind) in text else None
        return None

    @cached_property
    def reasoning_key(self) -> str | None:
        """The message key from which the template renders reasoning, if only beside a tool call.

        None if it has none.
        """
        for key, probe in product(REASONING, (A_REPLY, A_CALL)):
            question, reply = probe.messages
            with suppress(BadRow):
                thinking = probe._replace(variables={"enable_thinking": True})
                if "\ue002" in self.text(thinking, [question, reply | {key: "\ue002"}]):
                    return key
        return None

    @cached_property
    def _forms(self) -> _Forms:
        def shows(probe: Conversation, forms: _Forms) -> bool:
            with suppress(BadRow):
                return MARKER in self._render(probe, probe.messages, forms)
            return False

        asking = Conversation(pair(MARKER, "b"), [1])
        needs_parts = not shows(asking, _Forms()) and shows(asking, _Forms(text_as_parts=True))
        ways = [_Forms(needs_parts, *flags) for flags in product((False, True), repeat=2)]
        return next((forms for forms in ways if shows(A_CALL, forms)), ways[0])

    def _render(
        self, conversation: Conversation, messages: list[Message], forms: _Forms, add_generation_prompt: bool = False
    ) -> str:
        template, variables = self.source(conversation.tools), {**self._variables, **conversation.variables}
        if "enable_thinking" in variables:  # DeepSeek's name for it
            variables.setdefault("thinking", variables["enable_thinking"])
        if reserved := variables.keys() & _OWN_ARGUMENTS:
            raise BadRow(f"has `{min(reserved)}` in `chat_template_kwargs`, where that name is reserved. Remove it")
        shown = conversation.shown(messages)
        try:
            text = self._tokenizer.apply_chat_template(
                [_in_form(message, forms, conversation) for message in messages] if any(forms) or shown else messages,
                tools=conversation.tools,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                chat_template=template,
                **variables,
            )
        except TemplateSyntaxError as error:
            raise Refused(
                f"The chat template is not valid Jinja (line {error.lineno}: {error.message}). Mend it."
            ) from error
        except (TemplateError, TypeError, ValueError, AttributeError, KeyError, IndexError) as error:
            raise BadRow(f"was rejected by the chat template ({first_line(error)}). Mend the row") from error
        return self._vision.expanded(text, shown) if self._vision and shown else text


def with_marker(reply: Message) -> Message:
    """Return the reply with `MARKER` as the last thing that it renders.

    A plain reply's content is replaced. In a reply with tool calls, the last call's arguments are replaced, because the
    template must still render the calls and the results that follow them.
    """
    if "tool_calls" not in reply:
        return {key: value for key, value in reply.items() if key not in REASONING} | {"content": MARKER}
    *earlier, last = reply["tool_calls"]
    return reply | {"tool_calls": [*earlier, _with_arguments(last, {"marker": MARKER})]}


def _in_form(message: Message, forms: _Forms, conversation: Conversation) -> Message:
    message = dict(message)
    if forms.arguments_as_text and "tool_calls" in message:
        message["tool_calls"] = [
            _with_arguments(call, json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str))
            for call in message["tool_calls"]
        ]
    if forms.no_text_as_none and "tool_calls" in message and not message["content"]:
        message["content"] = None
    elif media_in(message["content"], conversation.media):
        message["content"] = as_parts(message["content"], conversation.media)
    elif forms.text_as_parts:
        message["content"] = [{"type": "text", "text": message["content"]}]
    return message


def _with_arguments(call: dict[str, Any], arguments: Any) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": arguments}}
