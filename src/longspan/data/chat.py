"""Render a conversation with the model's own chat template, and find its messages in the result.

A message is found by rendering again with a marker in its place and comparing the two texts. That needs no generation
markers in the template, and is not misled by a prompt that quotes the reply or holds special-token text.
"""

import json
import re
from contextlib import suppress
from datetime import datetime
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError
from transformers import PreTrainedTokenizerBase

from longspan.data.chat_windows import CharRange, Window, cut_windows, whole_window
from longspan.data.reading.messages import REASONING, Conversation, Message
from longspan.data.row import BadRow
from longspan.deprecated.aliases import keep_old_names
from longspan.errors import Refused, first_line

# `--chat_template plain`, for a base model: it adds no token that the model has not learnt.
PLAIN = (
    "{{ bos_token or '' }}{% for m in messages %}{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else '\\n\\n' }}{% endfor %}"
)
_MARKER = "\ue000reply\ue001"
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
_USUAL_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", *REASONING}
_CONTENT_KEYS = {"context", "contexts", "document", "documents", "attachments", "images", "tools"}
_REMEDY = "Remove that, or pass a --chat_template that shows it"


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, now: datetime) -> None:
        self._tokenizer = tokenizer
        self._now = now  # some templates print the date, which must stay the same for a whole run
        added = sorted((token.content for token in tokenizer.added_tokens_decoder.values()), key=len, reverse=True)
        self._token = re.compile("|".join(map(re.escape, added)) or "(?!)")
        self._end_of_turn = re.compile(rf"\s*(?:{self._token.pattern})")
        special = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def source(self, tools: list[Any] | None = None) -> str:
        """The template, with its clock stopped."""
        if not self._tokenizer.chat_template:
            raise Refused(
                "The model has no chat template, which conversations need. Use its instruct version, or pass "
                "--chat_template with a Jinja file, or with `plain` to put the reply straight after the prompt."
            )
        template = self._tokenizer.get_chat_template(tools=tools)
        return _CLOCK.sub(lambda call: json.dumps(self._now.strftime(call[2])), template)

    def adapted(self, conversation: Conversation) -> Conversation:
        """With reasoning under the key that this template reads, and arguments as text if it takes only that."""
        source = self.source(conversation.tools)
        key = next((x for x in REASONING if _reads(source, x)), None)
        messages = [{key if key and name in REASONING else name: x[name] for name in x} for x in conversation.messages]
        if any("tool_calls" in message for message in messages):
            try:
                self._render(conversation, messages)
            except BadRow:
                texts = (
                    [_as_json(call["function"]["arguments"]) for call in x.get("tool_calls", ())] for x in messages
                )
                messages = list(map(_with_arguments, messages, texts))
        return conversation._replace(messages=messages)

    def render(self, conversation: Conversation, notes: set[str]) -> tuple[str, list[CharRange]]:
        """The text, and the characters of each reply with its end-of-turn token."""
        messages, replies = conversation.messages, set(conversation.replies)
        text = self._render(conversation, messages)
        if conversation.tools and text == self._render(conversation._replace(tools=None), messages):
            raise BadRow(f"has `tools`, which the chat template leaves out. {_REMEDY}")
        self._check_keys(conversation, notes)
        spans, whole = {}, whole_window(conversation, text)
        for window in self._windows(conversation, text):
            for index in window.own:
                try:
                    spans[index] = self._examine(window, index, index in replies, notes)
                except BadRow:  # the whole text has the last word, and numbers the messages as the user does
                    spans[index] = self._examine(whole, index, index in replies, notes)
        return text, [span for index in conversation.replies if (span := spans[index])]

    def _windows(self, conversation: Conversation, text: str) -> list[Window]:
        return cut_windows(
            conversation,
            text,
            render=lambda part: self._render(part, part.messages),
            end_of_reply=lambda part, index, rendered: self._find_reply(part, index, rendered, set())[1],
        )

    def _examine(self, window: Window, number: int, is_trained: bool, notes: set[str]) -> CharRange | None:
        """Check that a message reached the text. Returns its place in the whole text if it is a trained reply."""
        conversation, text, index = window.conversation, window.text, window.own[number]
        message, span, rendered = conversation.messages[index], None, text
        if is_trained:
            found = self._find_reply(conversation, index, text, notes)
            span, rendered = window.in_whole(found), text[slice(*found)]
            if not span:
                raise BadRow("has a reply outside its window")
        if message["role"] == "user" and not message["content"].strip():
            notes.add("have an empty user message")
        if message["role"] != "assistant" and self._special.search(message["content"]):
            notes.add("have a special token's text in a prompt: it becomes that token, and is not trained on")
        if all(_shown(part, rendered) for part in _parts(message)) and self._has_place(conversation, index, text):
            return span
        # Many templates drop the reasoning of earlier replies, as they will in use.
        is_earlier_reply = message["role"] == "assistant" and index < len(conversation.messages) - 1
        if not is_earlier_reply or not all(_shown(name, rendered) for name in _called(message)):
            what = f"{message['role']} message {number + 1}"
            raise BadRow(f"has text in {what} that the chat template leaves out. {_REMEDY}")
        notes.add("have earlier replies of which the chat template leaves out a part, such as the reasoning")
        return span

    def _check_keys(self, conversation: Conversation, notes: set[str]) -> None:
        for key in sorted({key for message in conversation.messages for key in message} - _USUAL_KEYS):
            if not _reads(self.source(conversation.tools), key):
                if key in _CONTENT_KEYS:
                    raise BadRow(f"has `{key}` in a message, which the chat template leaves out. Move it to `content`")
                notes.add(f"have `{key}` in a message, which the chat template does not read")

    def prompt(self, conversation: Conversation) -> str:
        """The text that a reply would follow."""
        self.render(conversation._replace(replies=[]), set())  # refuses what the template would drop
        return self._render(conversation, conversation.messages, add_generation_prompt=True)

    def find_contents(self, conversation: Conversation, text: str) -> dict[int, CharRange]:
        """`find_content` for every message that is no reply, where it finds one."""
        spans = {}
        for window in self._windows(conversation, text):
            for number, index in window.own.items():
                if conversation.messages[number]["role"] != "assistant":
                    span = self.find_content(window.conversation, index, window.text)
                    if span and (span := window.in_whole(span) or self.find_content(conversation, number, text)):
                        spans[number] = span
        return spans

    def find_content(self, conversation: Conversation, index: int, text: str) -> CharRange | None:
        """The characters of a message's own text, without any of the template's."""
        with suppress(BadRow):
            before, marker, after = self._marked(
                conversation, index, conversation.messages[index] | {"content": _MARKER}
            )
            if marker and text.startswith(before) and text.endswith(after):
                return len(before), len(text) - len(after)
        return None

    def _has_place(self, conversation: Conversation, index: int, text: str) -> bool:
        """A long document holds every word of a short message that the template has dropped, and may quote it too."""
        message = conversation.messages[index]
        role, content = message["role"], message["content"].strip()
        if role == "assistant" or not content or (role == "user" and content in text):
            return True
        messages = [*conversation.messages[:index], message | {"content": _MARKER}, *conversation.messages[index + 1 :]]
        return self._render(conversation, messages) != text

    def _find_reply(self, conversation: Conversation, index: int, text: str, notes: set[str]) -> CharRange:
        if "tool_calls" in conversation.messages[index] and (span := self._find_call(conversation, index, text)):
            return span
        before, marker, after = self._marked(conversation, index, {"role": "assistant", "content": _MARKER})
        if not marker or not text.endswith(after):
            raise BadRow(
                f"has a reply (message {index + 1}) that cannot be told apart once rendered. Check the chat template"
            )
        start = self._find_start(conversation, index, text, before)
        start, stop = _common_length(before, text) if start is None else start, len(text) - len(after)
        if end := self._end_of_turn.match(after):
            return start, stop + end.end()
        notes.add("have a reply that the chat template ends with no special token, so the model may not learn to stop")
        return start, stop

    def _find_call(self, conversation: Conversation, index: int, text: str) -> CharRange | None:
        """Templates render a call unlike a reply, and its results by it, so the marker goes into its arguments."""
        message = conversation.messages[index]
        *earlier, last = (call["function"]["arguments"] for call in message["tool_calls"])
        marking = {"marker": _MARKER}
        marked = _with_arguments(message, [*earlier, _as_json(marking) if isinstance(last, str) else marking])
        before, marker, after = self._marked(conversation, index, marked)
        # The turn ends with the last token that would also follow if the conversation ended here.
        ending = self._render(conversation, [*conversation.messages[:index], marked]).partition(_MARKER)[2]
        ends = [token.end() for token in self._token.finditer(after, 0, _common_length(ending, after))]
        if not (marker and ends and text.endswith(rest := after[ends[-1] :])):
            return None
        start = self._find_start(conversation, index, text, before)
        return None if start is None else (start, len(text) - len(rest))

    def _find_start(self, conversation: Conversation, index: int, text: str, before: str) -> int | None:
        """Where generation would begin. `before` is the text up to some place in the reply."""
        if not index:
            return len(before) if text.startswith(before) else None
        earlier = conversation.messages[:index]
        prompt = self._render(conversation, earlier, add_generation_prompt=True)
        if text.startswith(prompt):
            return len(prompt)
        # The template rewrites earlier turns. This one still opens as the generation prompt does.
        opening = prompt[_common_length(self._render(conversation, earlier), prompt) :]
        anchor = opening[: opening.find("\n", 1) + 1 or None]
        at = before.rfind(anchor) if anchor.strip() else -1
        previous = earlier[-1]["content"].strip()[-32:]
        if (
            at < 0
            or not text.startswith(before[:at] + anchor)
            or not previous
            or previous in before[at + len(anchor) :]
        ):
            return None
        return at + len(anchor)

    def _marked(self, conversation: Conversation, index: int, message: Message) -> tuple[str, str, str]:
        messages = list(conversation.messages)
        messages[index] = message
        text = self._render(conversation, messages)
        return text.partition(_MARKER) if text.count(_MARKER) == 1 else (text, "", "")

    def _render(self, conversation: Conversation, messages: list[Message], add_generation_prompt: bool = False) -> str:
        template = self.source(conversation.tools)
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=conversation.tools,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                chat_template=template,
            )
        except TemplateSyntaxError as error:
            raise Refused(
                f"The chat template is not valid Jinja (line {error.lineno}: {error.message}). Mend it."
            ) from error
        except (TemplateError, TypeError, ValueError, AttributeError, KeyError) as error:
            raise BadRow(f"was rejected by the chat template ({first_line(error)}). Mend the row") from error


def _reads(template: str, key: str) -> bool:
    return bool(re.search(rf"""\.{re.escape(key)}\b|["']{re.escape(key)}["']""", template))


def _as_json(arguments: Any) -> str:
    return json.dumps(arguments, ensure_ascii=False, default=str)


def _with_arguments(message: Message, arguments: list[Any]) -> Message:
    pairs = zip(message.get("tool_calls", ()), arguments, strict=True)
    calls = [call | {"function": call["function"] | {"arguments": new}} for call, new in pairs]
    return message | {"tool_calls": calls} if calls else message


def _common_length(a: str, b: str) -> int:
    """By halving: the texts can be many megabytes long."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low


def _parts(message: Message) -> list[str]:
    """The texts of a message that the model is meant to see."""
    texts = (message.get(key) for key in ("content", *REASONING))
    return [*(text for text in texts if isinstance(text, str)), *_called(message)]


def _called(message: Message) -> list[str]:
    return [call["function"]["name"] for call in message.get("tool_calls", ())]


def _shown(part: str, text: str) -> bool:
    """Whether `part` reached `text`. Templates may trim it, respace it or escape it, which leaves its words alone."""
    return part.strip() in text or all(word in text for word in re.findall(r"\w+", part[:2000] + " " + part[-2000:]))


keep_old_names(__name__)
