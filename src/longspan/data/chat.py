"""Render a conversation with the model's own chat template, and find the replies in the result.

A reply is found by rendering again with a marker in its place and comparing the two texts. That needs no generation
markers in the template, and is not misled by a prompt that quotes the reply or holds special-token text.
"""

import json
import re
import warnings
from datetime import datetime
from os.path import commonprefix

from jinja2 import TemplateError, TemplateSyntaxError
from transformers import PreTrainedTokenizerBase

from longspan.data.layouts import Conversation, Message
from longspan.data.row import BadRow
from longspan.errors import Refused, first_line

_MARKER = "\ue000reply\ue001"
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
_REMEDY = "Remove that, or pass a --chat_template that shows it"


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, now: datetime) -> None:
        self._tokenizer = tokenizer
        self._now = now  # some templates print the date, which must stay the same for a whole run
        special = sorted((token.content for token in tokenizer.added_tokens_decoder.values()), key=len, reverse=True)
        self._end_of_turn = re.compile(rf"\s*(?:{'|'.join(map(re.escape, special)) or '(?!)'})")

    def render(self, conversation: Conversation) -> tuple[str, list[tuple[int, int]]]:
        """The text, and the characters of each reply with its end-of-turn token."""
        if not self._tokenizer.chat_template:
            raise Refused(
                "The model has no chat template, which conversations need. "
                "Use its instruct version, pass --chat_template FILE, or train on `text` rows."
            )
        text = self._render(conversation, conversation.messages)
        spans = {index: self._find_reply(conversation, index, text) for index in conversation.replies}
        if conversation.tools and text == self._render(conversation._replace(tools=None), conversation.messages):
            raise BadRow(f"has `tools`, which the chat template leaves out. {_REMEDY}")
        for index, message in enumerate(conversation.messages):
            rendered = text[slice(*spans[index])] if index in spans else text
            if all(_shown(part, rendered) for part in _parts(message)):
                continue
            # Many templates drop the reasoning of earlier replies, as they will in use.
            is_earlier_reply = message["role"] == "assistant" and index < len(conversation.messages) - 1
            if not is_earlier_reply or not all(_shown(name, rendered) for name in _called(message)):
                what = f"{message['role']} message {index + 1}"
                raise BadRow(f"has text in {what} that the chat template leaves out. {_REMEDY}")
            warnings.warn("The chat template leaves out part of earlier replies, such as reasoning.", stacklevel=1)
        return text, list(spans.values())

    def _find_reply(self, conversation: Conversation, index: int, text: str) -> tuple[int, int]:
        messages = list(conversation.messages)
        messages[index] = {"role": "assistant", "content": _MARKER}
        marked = self._render(conversation, messages)
        before, _, after = marked.partition(_MARKER)
        if marked.count(_MARKER) != 1 or not text.endswith(after):
            raise BadRow(
                f"has a reply (message {index + 1}) that cannot be told apart once rendered. Check the chat template"
            )
        # A reply begins where generation would, unless the template rewrites earlier turns.
        prompt = self._render(conversation, messages[:index], add_generation_prompt=True) if index else before
        start = len(prompt) if text.startswith(prompt) else len(commonprefix([before, text]))  # noqa: RUF071
        stop = len(text) - len(after)
        if end := self._end_of_turn.match(after):
            return start, stop + end.end()
        warnings.warn(
            "The chat template ends a reply with no special token, so the model may not learn to stop.", stacklevel=1
        )
        return start, stop

    def _render(self, conversation: Conversation, messages: list[Message], add_generation_prompt: bool = False) -> str:
        template = self._tokenizer.get_chat_template(tools=conversation.tools)
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=conversation.tools,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                chat_template=_CLOCK.sub(lambda call: json.dumps(self._now.strftime(call[2])), template),
            )
        except TemplateSyntaxError as error:
            raise Refused(
                f"The chat template is not valid Jinja (line {error.lineno}: {error.message}). Mend it."
            ) from error
        except (TemplateError, TypeError, ValueError) as error:
            raise BadRow(f"was rejected by the chat template ({first_line(error)}). Mend the row") from error


def _parts(message: Message) -> list[str]:
    """The texts of a message that the model is meant to see."""
    texts = (message.get(key) for key in ("content", "reasoning_content", "reasoning", "thinking"))
    return [*(text for text in texts if isinstance(text, str)), *_called(message)]


def _called(message: Message) -> list[str]:
    return [call.get("function", call)["name"] for call in message.get("tool_calls", ())]


def _shown(part: str, text: str) -> bool:
    """Whether `part` reached `text`. Templates may trim it, respace it or escape it, which leaves its words alone."""
    return part.strip() in text or all(word in text for word in re.findall(r"\w+", part[:2000] + " " + part[-2000:]))
