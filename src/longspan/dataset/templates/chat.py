"""Render a conversation with the model's own chat template, so that each reply is trained as it must be generated.

A reply must follow the prompt that inference builds for it, and end in a token that generation stops on. Where the
template writes it otherwise, a last reply is written to fit, and an earlier one gets a text in which it is the last.

A message is found by rendering again with a marker in its place and comparing the two texts. That needs no generation
markers in the template, and is not misled by a prompt that quotes the reply or holds special-token text.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from types import MappingProxyType
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from longspan.batch.row import BadRow
from longspan.dataset.reading.messages import REASONING, CharRange, Conversation, Message, reasoning_of
from longspan.dataset.templates.render import MARKER, Renderer, with_marker
from longspan.dataset.templates.stops import Stops, untold
from longspan.dataset.templates.thinking import TAGS, THINK, Prompt, Tags, parted, placed, read_prompt, written_after
from longspan.dataset.templates.windows import Window, cut_windows, whole_window
from longspan.options.prompting import Template

_USUAL_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", *REASONING}
_CONTENT_KEYS = {"context", "contexts", "document", "documents", "attachments", "tools", "functions"}
_OPENING = 24  # characters at the end of a generation prompt, by which its turn is found
_REMEDY = "Remove that, or pass a --chat_template that shows it"


class Rendered(NamedTuple):
    conversation: Conversation
    text: str
    replies: dict[int, CharRange]  # by message, from the end of its prompt to the end of its stop token
    as_written: str  # by the template. It differs from `text` if the last reply had to be written to fit

    @property
    def unchanged(self) -> int:
        """Up to here, a place in `as_written` is the same in `text`."""
        return _common_start(self.text, self.as_written)


class ChatTemplate:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        now: datetime,
        stop_tokens: Sequence[int] = (),
        variables: Mapping[str, Any] = MappingProxyType({}),
        template: Template = None,
    ) -> None:
        """`stop_tokens` are those that the model declares."""
        self._renderer = Renderer(tokenizer, now, variables, template)
        self.stops = Stops(self._renderer, tokenizer, stop_tokens)
        special = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def source(self, tools: list[Any] | None = None) -> str:
        """The template, with its clock stopped."""
        return self._renderer.source(tools)

    def adapted(self, conversation: Conversation, notes: set[str] | None = None) -> Conversation:
        """With reasoning where this template takes it, and without stop tokens that the replies bring themselves."""
        notes = set() if notes is None else notes
        messages = [self._reply_adapted(x, notes) if x["role"] == "assistant" else x for x in conversation.messages]
        return conversation._replace(messages=messages)

    def rows(self, conversation: Conversation, notes: set[str], split_turns: bool = False) -> Iterator[Rendered]:
        """Between them they train each reply once."""
        apart, whole = conversation.replies, None
        if not (split_turns and apart):
            whole = self.whole(conversation, notes)
            apart = [index for index in apart if index not in whole.replies]
            if apart:
                notes.add(
                    "have earlier replies that the chat template shows otherwise than the model writes them, "
                    "so that each of those is trained in a row of its own"
                )
                whole = whole if whole.replies else None
        for index in apart:
            yield self.whole(_up_to(conversation, index, is_last=not whole and index == apart[-1]), notes)
        if whole:
            yield whole

    def render(self, conversation: Conversation, notes: set[str]) -> tuple[str, list[CharRange]]:
        """The text, and the characters of the replies that can be trained in it."""
        whole = self.whole(conversation, notes)
        return whole.text, list(whole.replies.values())

    def whole(self, conversation: Conversation, notes: set[str]) -> Rendered:
        """The conversation as one text, with those of its replies that can be trained there."""
        last, earlier = len(conversation.messages) - 1, set(conversation.replies)
        text = as_written = self._renderer.text(conversation)
        if conversation.tools and text == self._renderer.text(conversation._replace(tools=None)):
            raise BadRow(f"has `tools`, which the chat template leaves out. {_REMEDY}")
        self._check_keys(conversation, notes)
        spans, everything = {}, whole_window(conversation, text)
        for window in self._windows(conversation, text):
            for index in (index for index in window.own if index != last or last not in earlier):
                try:
                    spans[index] = self._examine(window, index, index in earlier, notes)
                except BadRow:  # the whole text has the last word, and numbers the messages as the user does
                    spans[index] = self._examine(everything, index, index in earlier, notes)
        if last in earlier:
            text, last_span = self._last_reply(conversation, text, notes)
            unchanged = _common_start(text, as_written)
            spans = {index: span if span and span[1] <= unchanged else None for index, span in spans.items()}
            spans[last] = last_span
        replies = {index: span for index in conversation.replies if (span := spans[index])}
        return Rendered(conversation, text, replies, as_written)

    def prompt(self, conversation: Conversation) -> str:
        """The text that a reply would follow."""
        self.whole(conversation._replace(replies=[]), set())  # refuses what the template would drop
        return self._renderer.prompt(conversation, len(conversation.messages))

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
            found = self._renderer.around(conversation, index, conversation.messages[index] | {"content": MARKER})
            if found and text.startswith(found[0]) and text.endswith(found[1]):
                return len(found[0]), len(text) - len(found[1])
        return None

    def find_reply(self, conversation: Conversation, index: int, text: str) -> CharRange:
        """The characters of any reply as the template has written it, with the token that closes its turn."""
        before, after = self._around(conversation, index)
        head = self._prompt_of(conversation, index).head
        # Earlier turns may be rewritten, but this one opens as its prompt ends.
        opening = before.rfind(head[-_OPENING:])
        start = _common_start(before, text) if opening < 0 else opening + len(head[-_OPENING:])
        start = len(before) - len(before[start:].lstrip())
        if (stop := self._end_in(conversation, index, text)) is None:
            stop = len(text) - _common_end(text, after)
            stop = token.end() if (token := self._special.match(text, stop)) else stop
        return min(start, _common_start(before, text)), stop

    def _reply_adapted(self, reply: Message, notes: set[str]) -> Message:
        content = reply["content"].rstrip()
        if stop := next((stop for stop in self.stops.texts if content.endswith(stop)), None):
            reply = reply | {"content": content.removesuffix(stop)}
        if self.stops.pattern.search(reply["content"]):
            notes.add("have a stop token's text inside a reply, where generation would end")
        if not (reasoning_of(reply) or THINK.closing in content):
            return reply
        # Tags of the template's own are written around it later, if the template does not do so itself.
        key = self._renderer.reasoning_key or (None if self._tags() is THINK else REASONING[0])
        moved = placed(reply, key)
        if not key and THINK.closing not in self.source() and moved["content"] != reply["content"]:
            notes.add("have reasoning, for which the chat template has no place: it is trained inside <think> tags")
        return moved

    def _windows(self, conversation: Conversation, text: str) -> list[Window]:
        def end_of_reply(part: Conversation, index: int, rendered: str) -> int:
            if stop := self._end_in(part, index, rendered):
                return stop
            return len(rendered) - _common_end(rendered, self._around(part, index)[1])

        return cut_windows(conversation, text, self._renderer.text, end_of_reply)

    def _examine(self, window: Window, number: int, is_trained: bool, notes: set[str]) -> CharRange | None:
        """Check that a message reached the text. Returns its place in the whole text if it can be trained there."""
        conversation, text, index = window.conversation, window.text, window.own[number]
        message, span, rendered = conversation.messages[index], None, text
        if is_trained:
            if not (found := self._earlier_reply(conversation, index, text)):
                return None
            span, rendered = window.in_whole(found), text[slice(*found)]
            if not span:
                raise BadRow("has a reply outside its window")
        if message["role"] != "assistant" and self._special.search(message["content"]):
            notes.add("have a special token's text in a prompt: it becomes that token, and is not trained on")
        if _is_shown(message, rendered) and self._has_place(conversation, index, text):
            return span
        # Many templates drop the reasoning of earlier replies, as they will in use.
        if message["role"] != "assistant" or not all(_shown(name, rendered) for name in _called(message)):
            raise _left_out(message, number)
        if is_trained:
            notes.add(
                "have earlier replies of which the chat template leaves out a part, such as the reasoning "
                "(--split_turns true trains it)"
            )
        return span

    def _earlier_reply(self, conversation: Conversation, index: int, text: str) -> CharRange | None:
        """None unless the text has it after its own prompt, and with a stop token."""
        prompt = self._prompt_of(conversation, index)
        if not (text.startswith(prompt.text) and (stop := self._end_in(conversation, index, text))):
            return None
        return (len(prompt.text), stop) if _goes_on(prompt, text[len(prompt.text) : stop]) else None

    def _end_in(self, conversation: Conversation, index: int, text: str) -> int | None:
        """After the reply's stop token, if the text has one there."""
        ending, (_, after) = self.stops.ending(conversation, index), self._around(conversation, index)
        rest = after[len(ending.lead) :]
        if after.startswith(ending.lead + ending.stop) and text.endswith(rest):
            return len(text) - len(rest) + len(ending.stop)
        return None

    def _last_reply(self, conversation: Conversation, text: str, notes: set[str]) -> tuple[str, CharRange]:
        index = len(conversation.messages) - 1
        reply, ending = conversation.messages[index], self.stops.ending(conversation, index)
        prompt = self._prompt_of(conversation, index)
        if prompt.is_closed and parted(reply)[0]:
            raise BadRow(
                f"has reasoning in message {index + 1}, and the chat template's prompt switches thinking off. "
                "Add --enable_thinking true, or remove the reasoning"
            )
        written = text[len(prompt.text) :]
        if not (text.startswith(prompt.text) and _goes_on(prompt, written) and _is_shown(reply, written)):
            text = prompt.text + self._rewritten(conversation, prompt)
        if not (closed := ending.close(text)):
            raise untold(index)
        if not ending.stop:
            notes.add("have a reply that no stop token can end, since the tokenizer has none")
        return closed[0], (len(prompt.text), closed[1])

    def _rewritten(self, conversation: Conversation, prompt: Prompt) -> str:
        """Without any reasoning, which a template may show of another reply when it writes a prompt."""
        index, reasoning = len(conversation.messages) - 1, parted(conversation.messages[-1])[0]
        bare = conversation._replace(
            messages=[parted(x)[1] if x["role"] == "assistant" else x for x in conversation.messages]
        )
        text, head = self._renderer.text(bare), self._prompt_of(bare, index).head
        if not text.startswith(head):
            raise BadRow(
                f"has a reply (message {index + 1}) before which the chat template writes another text than "
                "its generation prompt, so it cannot be trained as it would be generated. Pass another --chat_template"
            )
        if not _is_shown(bare.messages[-1], rest := text[len(head) :]):
            raise _left_out(bare.messages[-1], index)
        return written_after(prompt, reasoning, rest, self._tags(conversation.tools))

    def _tags(self, tools: list[Any] | None = None) -> Tags:
        return next((tags for tags in TAGS if tags.closing in self.source(tools)), THINK)

    def _prompt_of(self, conversation: Conversation, index: int) -> Prompt:
        """A conversation that opens with a reply has none, and the reply begins where its text does."""
        return read_prompt(self._renderer.prompt(conversation, index) if index else self._around(conversation, 0)[0])

    def _around(self, conversation: Conversation, index: int) -> tuple[str, str]:
        if not (found := self._renderer.around(conversation, index, with_marker(conversation.messages[index]))):
            raise untold(index)
        return found

    def _check_keys(self, conversation: Conversation, notes: set[str]) -> None:
        for key in sorted({key for message in conversation.messages for key in message} - _USUAL_KEYS):
            if not self._renderer.reads(key, conversation.tools):
                if key in _CONTENT_KEYS:
                    raise BadRow(f"has `{key}` in a message, which the chat template leaves out. Move it to `content`")
                notes.add(f"have `{key}` in a message, which the chat template does not read")

    def _has_place(self, conversation: Conversation, index: int, text: str) -> bool:
        """A long document holds every word of a short message that the template has dropped, and may quote it too."""
        message = conversation.messages[index]
        role, content = message["role"], message["content"].strip()
        if role == "assistant" or not content or (role == "user" and content in text):
            return True
        return self._renderer.text(conversation, _replaced(conversation, index, message | {"content": MARKER})) != text


def _replaced(conversation: Conversation, index: int, message: Message) -> list[Message]:
    return [*conversation.messages[:index], message, *conversation.messages[index + 1 :]]


def _up_to(conversation: Conversation, index: int, is_last: bool) -> Conversation:
    """The conversation as it stood at a reply, which alone is trained. Marked prompts are trained in the last row."""
    marks = {at: mark for at, mark in conversation.marks.items() if at <= index and (is_last or not mark)}
    question = conversation.question if index == len(conversation.messages) - 1 else (0, 0)
    return conversation._replace(
        messages=conversation.messages[: index + 1], replies=[index], marks=marks, question=question
    )


def _goes_on(prompt: Prompt, written: str) -> bool:
    """A reply must close the think block that its prompt has opened, and not open another."""
    tags = prompt.opened
    return not tags or (tags.closing in written and not written.lstrip().startswith(tags.opening))


def _left_out(message: Message, index: int) -> BadRow:
    return BadRow(f"has text in {message['role']} message {index + 1} that the chat template leaves out. {_REMEDY}")


def _common_start(a: str, b: str) -> int:
    """By halving: the texts can be many megabytes long."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low


def _common_end(a: str, b: str) -> int:
    return _common_start(a[::-1], b[::-1])


def _is_shown(message: Message, text: str) -> bool:
    """Whether all that the model is meant to see of a message has reached `text`."""
    return all(_shown(part, text) for part in (message["content"], reasoning_of(message), *_called(message)))


def _called(message: Message) -> list[str]:
    return [call["function"]["name"] for call in message.get("tool_calls", ())]


def _shown(part: str, text: str) -> bool:
    """Whether `part` reached `text`. Templates may trim it, respace it or escape it, which leaves its words alone."""
    return part.strip() in text or all(word in text for word in re.findall(r"\w+", part[:2000] + " " + part[-2000:]))
