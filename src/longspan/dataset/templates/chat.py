"""Renders a conversation with the model's chat template, so that each reply is trained as it must be generated.

A reply must follow exactly the prompt that inference builds for it, and end in a token that stops generation. Some
templates break that rule. If it happens to the last reply, we rewrite that reply's text. If it happens to an earlier
reply, that reply gets a row of its own, in which it comes last.

A message is located by rendering again with a marker in its place and comparing the two texts. That needs no `{%
generation %}` tags in the template, and is not misled by a prompt that quotes the reply or a special token.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache, cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from longspan.batch.row import BadRow
from longspan.dataset.reading.messages import REASONING, CharRange, Conversation, Message, reasoning_of
from longspan.dataset.reading.prose import lost_text, strings_in
from longspan.dataset.templates.prerendered import prerendered
from longspan.dataset.templates.render import A_REPLY, MARKER, Renderer, with_marker
from longspan.dataset.templates.stops import Stops, untold
from longspan.dataset.templates.thinking import TAGS, THINK, Prompt, Tags, parted, placed, read_prompt, written_after
from longspan.dataset.templates.windows import Window, cut_windows, whole_window
from longspan.dataset.visuals.vision import Vision
from longspan.options.prompting import Template
from longspan.utils.notices import notify

_USUAL_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", *REASONING}
_CONTENT_KEYS = {"context", "contexts", "document", "documents", "attachments", "tools", "functions"}
_OPENING = 24  # a reply's start is found by this many characters from the end of its generation prompt
_REMEDY = "Remove that, or pass a --chat_template that shows it"


class Rendered(NamedTuple):
    conversation: Conversation
    text: str
    replies: dict[int, CharRange]  # by message index: from the end of the reply's prompt to the end of its stop token
    as_written: str  # the template's own output. It differs from `text` if we had to rewrite the last reply

    @property
    def unchanged(self) -> int:
        """The length of the common prefix of `text` and `as_written`. Positions before it are valid in both."""
        return _common_start(self.text, self.as_written)


class ChatTemplate:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        now: datetime,
        stop_tokens: Sequence[int] = (),
        variables: Mapping[str, Any] = MappingProxyType({}),
        template: Template = None,
        vision: Vision | None = None,
    ) -> None:
        """`stop_tokens` come from the model's generation_config.json. Only images and videos need `vision`."""
        self._renderer = Renderer(tokenizer, now, variables, template, vision)
        self.frame = cache(self._renderer.frame)
        self._bos = tokenizer.bos_token or ""
        self.stops = Stops(self._renderer, tokenizer, stop_tokens)
        special = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def source(self, tools: list[Any] | None = None) -> str:
        """Return the template's Jinja source, with any call for today's date replaced by a fixed date."""
        return self._renderer.source(tools)

    def adapted(self, conversation: Conversation) -> Conversation:
        """Move each reply's reasoning to where this template expects it, and strip any stop token at a reply's end."""
        messages = [self._reply_adapted(x) if x["role"] == "assistant" else x for x in conversation.messages]
        return conversation._replace(messages=messages)

    def as_given(self, conversation: Conversation, is_plain: bool) -> Rendered | None:
        """If the prompt is already in a template's form, return it and its reply as they are. Otherwise None.

        With `is_plain`, the prompt may be in any template's form, and not only in this one's.
        """
        if conversation.media or not (found := prerendered(conversation, None if is_plain else self._turn_marks)):
            return None
        prompt, reply = found
        prompt = prompt if prompt.startswith(self.start_token) else self.start_token + prompt
        if len(conversation.messages) == 1:
            return Rendered(conversation, prompt, {}, "")
        ends = reply.rstrip()
        if not ends.endswith((*self.stops.texts, *self._special.findall(ends))):
            ending = self.stops.ending(A_REPLY, 1)
            ends = reply + ending.lead + ending.stop
        return Rendered(conversation, prompt + ends, {1: (len(prompt), len(prompt + ends))}, "")

    @cached_property
    def start_token(self) -> str:
        """The BOS token's text if the template begins with it, or else "". A token that opens every turn is no BOS."""
        with suppress(BadRow):
            text = self._renderer.text(A_REPLY)
            return self._bos if text.startswith(self._bos) and text.count(self._bos) == 1 else ""
        return ""

    @cached_property
    def _turn_marks(self) -> tuple[str, str]:
        """The special token that begins a conversation, and the text that opens a reply. Either may be empty."""
        with suppress(BadRow):
            asked = Conversation([{"role": "user", "content": MARKER}], [])
            before, _, after = self._prompt_of(asked, 1).head.removeprefix(self.start_token).partition(MARKER)
            begins, closed = self._special.match(before.lstrip()), self.stops.pattern.split(after)[-1]
            return begins[0] if begins else "", (closed.strip() or after.strip())
        return "", ""

    def check_other_keys(self, conversation: Conversation) -> None:
        """Refuse a message that holds text under a key which the template does not read."""
        for number, message in enumerate(conversation.messages, 1):
            for key in sorted(message.keys() - _USUAL_KEYS):
                kept = strings_in([message.get(name) for name in _USUAL_KEYS])
                if not self._renderer.reads(key, conversation.tools) and lost_text(key, message[key], kept):
                    raise BadRow(
                        f"has text in `{key}` of message {number}, which the chat template leaves out. Move it to "
                        f"""`content`, or drop it by its path, as in --columns '{{"messages.{key}": "_"}}'"""
                    )

    def rows(self, conversation: Conversation, split_turns: bool = False) -> Iterator[Rendered]:
        """Yield the texts to train on: usually one, or more if some replies need their own.

        Each reply is trained once.
        """
        apart, whole = conversation.replies, None
        if not (split_turns and apart):
            whole = self.whole(conversation)
            apart = [index for index in apart if index not in whole.replies]
            if apart:
                notify(
                    "The chat template rewrites an earlier reply once more messages follow, so each such reply is "
                    "trained in a row of its own, as the model would write it."
                )
                whole = whole if whole.replies else None
        for index in apart:
            yield self.whole(_up_to(conversation, index, is_last=not whole and index == apart[-1]))
        if whole:
            yield whole

    def whole(self, conversation: Conversation) -> Rendered:
        """Render the conversation as one text, and locate the replies that can be trained in that text."""
        last, earlier = len(conversation.messages) - 1, set(conversation.replies)
        text = as_written = self._renderer.text(conversation)
        if conversation.tools and text == self._renderer.text(conversation._replace(tools=None)):
            raise BadRow(f"has `tools`, which the chat template leaves out. {_REMEDY}")
        self._check_keys(conversation)
        spans, everything = {}, whole_window(conversation, text)
        for window in self._windows(conversation, text):
            for index in (index for index in window.own if index != last or last not in earlier):
                try:
                    spans[index] = self._examine(window, index, index in earlier)
                except BadRow:  # retry on the whole text, whose errors have the right message numbers
                    spans[index] = self._examine(everything, index, index in earlier)
        if last in earlier:
            text, last_span = self._last_reply(conversation, text)
            unchanged = _common_start(text, as_written)
            spans = {index: span if span and span[1] <= unchanged else None for index, span in spans.items()}
            spans[last] = last_span
        replies = {index: span for index in conversation.replies if (span := spans[index])}
        return Rendered(conversation, text, replies, as_written)

    def prompt(self, conversation: Conversation) -> str:
        """Return the generation prompt for a reply to the conversation."""
        self.whole(conversation._replace(replies=[]))  # raises if the template would drop any content
        return self._renderer.prompt(conversation, len(conversation.messages))

    def find_contents(self, conversation: Conversation, text: str) -> dict[int, CharRange]:
        """Run `find_content` for every message that is not a reply. Messages that are not found are left out."""
        spans = {}
        for window in self._windows(conversation, text):
            for number, index in window.own.items():
                if conversation.messages[number]["role"] != "assistant":
                    span = self.find_content(window.conversation, index, window.text)
                    if span and (span := window.in_whole(span) or self.find_content(conversation, number, text)):
                        spans[number] = span
        return spans

    def find_content(self, conversation: Conversation, index: int, text: str) -> CharRange | None:
        """Return where a message's content is in `text`, without the template's own text, or None if not found."""
        with suppress(BadRow):
            found = self._renderer.around(conversation, index, conversation.messages[index] | {"content": MARKER})
            if found and conversation.media and not text.startswith(found[0]):
                found = found[0].rstrip(), found[1]  # SmolVLM's template puts a space only before text
            if found and text.startswith(found[0]) and text.endswith(found[1]):
                return len(found[0]), len(text) - len(found[1])
        return None

    def find_reply(self, conversation: Conversation, index: int, text: str) -> CharRange:
        """Return where a reply, trained or not, is in `text`, including the token that ends its turn."""
        before, after = self._around(conversation, index)
        head = self._prompt_of(conversation, index).head
        # The template may rewrite earlier turns, so search for the end of this reply's generation prompt.
        opening = before.rfind(head[-_OPENING:])
        start = _common_start(before, text) if opening < 0 else opening + len(head[-_OPENING:])
        start = len(before) - len(before[start:].lstrip())
        if (stop := self._end_in(conversation, index, text)) is None:
            stop = len(text) - _common_end(text, after)
            stop = token.end() if (token := self._special.match(text, stop)) else stop
        return min(start, _common_start(before, text)), stop

    def _reply_adapted(self, reply: Message) -> Message:
        content = reply["content"].rstrip()
        if stop := next((stop for stop in self.stops.texts if content.endswith(stop)), None):
            reply = reply | {"content": content.removesuffix(stop)}
        if self.stops.pattern.search(reply["content"]):
            notify("A reply contains a stop token's text, so generation would end at that point.")
        if not (reasoning_of(reply) or THINK.closing in content):
            return reply
        # If the template uses tags other than <think>, keep the reasoning under a key. `_rewritten` adds the tags
        # later, unless the template does.
        key = self._renderer.reasoning_key or (None if self._tags() is THINK else REASONING[0])
        moved = placed(reply, key)
        if not key and THINK.closing not in self.source() and moved["content"] != reply["content"]:
            notify("The chat template has no place for reasoning, so the reasoning is trained inside <think> tags.")
        return moved

    def _windows(self, conversation: Conversation, text: str) -> list[Window]:
        def end_of_reply(part: Conversation, index: int, rendered: str) -> int:
            if stop := self._end_in(part, index, rendered):
                return stop
            return len(rendered) - _common_end(rendered, self._around(part, index)[1])

        return cut_windows(conversation, text, self._renderer.text, end_of_reply)

    def _examine(self, window: Window, number: int, is_trained: bool) -> CharRange | None:
        """Check that the template has rendered message `number`.

        For a reply that can be trained in the whole conversation's text, return its position there. Otherwise return
        None.
        """
        conversation, text, index = window.conversation, window.text, window.own[number]
        message, span, rendered = conversation.messages[index], None, text
        if is_trained:
            if not (found := self._earlier_reply(conversation, index, text)):
                return None
            span, rendered = window.in_whole(found), text[slice(*found)]
            if not span:
                raise BadRow("has a reply outside its window")
        if message["role"] != "assistant" and self._special.search(message["content"]):
            notify("A prompt contains a special token's text, which becomes that token and is not trained on.")
        if _is_shown(message, rendered) and self._has_place(conversation, index, text):
            return span
        # Many templates drop the reasoning of earlier replies. They do so in inference too, so that is no error.
        if message["role"] != "assistant" or not all(_shown(name, rendered) for name in _called(message)):
            raise _left_out(message, number)
        if is_trained:
            notify(
                "The chat template leaves out part of an earlier reply, such as the reasoning. "
                "To train that part too, add --split_turns true."
            )
        return span

    def _earlier_reply(self, conversation: Conversation, index: int, text: str) -> CharRange | None:
        """Locate an earlier reply. None unless it directly follows its own generation prompt and has a stop token."""
        prompt = self._prompt_of(conversation, index)
        if not (text.startswith(prompt.text) and (stop := self._end_in(conversation, index, text))):
            return None
        return (len(prompt.text), stop) if _goes_on(prompt, text[len(prompt.text) : stop]) else None

    def _end_in(self, conversation: Conversation, index: int, text: str) -> int | None:
        """Return the position just after the reply's stop token in `text`, or None if no stop token is there."""
        ending, (_, after) = self.stops.ending(conversation, index), self._around(conversation, index)
        rest = after[len(ending.lead) :]
        if after.startswith(ending.lead + ending.stop) and text.endswith(rest):
            return len(text) - len(rest) + len(ending.stop)
        return None

    def _last_reply(self, conversation: Conversation, text: str) -> tuple[str, CharRange]:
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
            notify("A reply is trained without a stop token at its end, because the tokenizer has none.")
        return closed[0], (len(prompt.text), closed[1])

    def _rewritten(self, conversation: Conversation, prompt: Prompt) -> str:
        """Return the last reply as the model must write it after `prompt`, when the template writes it differently.

        The conversation is rendered with all reasoning removed, because a template may show an earlier reply's
        reasoning only in a generation prompt. The last reply's reasoning is then put back.
        """
        index, reasoning = len(conversation.messages) - 1, parted(conversation.messages[-1])[0]
        bare = conversation._replace(
            messages=[parted(x)[1] if x["role"] == "assistant" else x for x in conversation.messages]
        )
        text, head = self._renderer.text(bare), self._prompt_of(bare, index).head
        if not text.startswith(head):
            raise BadRow(
                f"has a reply (message {index + 1}) before which the chat template writes a different text in "
                "training than in generation, so the reply cannot be trained correctly. Pass another --chat_template"
            )
        if not _is_shown(bare.messages[-1], rest := text[len(head) :]):
            raise _left_out(bare.messages[-1], index)
        return written_after(prompt, reasoning, rest, self._tags(conversation.tools))

    def _tags(self, tools: list[Any] | None = None) -> Tags:
        return next((tags for tags in TAGS if tags.closing in self.source(tools)), THINK)

    def _prompt_of(self, conversation: Conversation, index: int) -> Prompt:
        """Return the generation prompt of the reply at `index`.

        For a first message, that is just the text before it.
        """
        return read_prompt(self._renderer.prompt(conversation, index) if index else self._around(conversation, 0)[0])

    def _around(self, conversation: Conversation, index: int) -> tuple[str, str]:
        if not (found := self._renderer.around(conversation, index, with_marker(conversation.messages[index]))):
            raise untold(index)
        return found

    def _check_keys(self, conversation: Conversation) -> None:
        for key in sorted({key for message in conversation.messages for key in message} - _USUAL_KEYS):
            if not self._renderer.reads(key, conversation.tools):
                if key in _CONTENT_KEYS:
                    raise BadRow(f"has `{key}` in a message, which the chat template leaves out. Move it to `content`")
                notify(f"A message has the key `{key}`, which the chat template does not read.")

    def _has_place(self, conversation: Conversation, index: int, text: str) -> bool:
        """Whether the template really renders this message, which is tested by replacing it with a marker.

        Searching for its text is not enough: a long document may contain every word of a short message that was
        dropped.
        """
        message = conversation.messages[index]
        role, content = message["role"], message["content"].strip()
        if role == "assistant" or not content or (role == "user" and content in text):
            return True
        return self._renderer.text(conversation, _replaced(conversation, index, message | {"content": MARKER})) != text


def _replaced(conversation: Conversation, index: int, message: Message) -> list[Message]:
    return [*conversation.messages[:index], message, *conversation.messages[index + 1 :]]


def _up_to(conversation: Conversation, index: int, is_last: bool) -> Conversation:
    """Cut the conversation after the reply at `index`, and train only that reply.

    Prompts that are marked for training keep their mark only if `is_last`, so that they are trained in one row only.
    """
    marks = {at: mark for at, mark in conversation.marks.items() if at <= index and (is_last or not mark)}
    question = conversation.question if index == len(conversation.messages) - 1 else (0, 0)
    return conversation._replace(
        messages=conversation.messages[: index + 1], replies=[index], marks=marks, question=question
    )


def _goes_on(prompt: Prompt, written: str) -> bool:
    """Whether the reply fits its prompt: if the prompt opens a think block, the reply must close it, not reopen it."""
    tags = prompt.opened
    return not tags or (tags.closing in written and not written.lstrip().startswith(tags.opening))


def _left_out(message: Message, index: int) -> BadRow:
    return BadRow(f"has text in {message['role']} message {index + 1} that the chat template leaves out. {_REMEDY}")


def _common_start(a: str, b: str) -> int:
    """Return the length of the common prefix. It uses bisection, because the texts can be many megabytes long."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low


def _common_end(a: str, b: str) -> int:
    return _common_start(a[::-1], b[::-1])


def _is_shown(message: Message, text: str) -> bool:
    """Whether the message's content, its reasoning and the names of the tools that it calls all appear in `text`."""
    return all(_shown(part, text) for part in (message["content"], reasoning_of(message), *_called(message)))


def _called(message: Message) -> list[str]:
    return [call["function"]["name"] for call in message.get("tool_calls", ())]


def _shown(part: str, text: str) -> bool:
    """Whether `part` appears in `text`. A template may trim, respace or escape it, so finding its words is enough."""
    return part.strip() in text or all(word in text for word in re.findall(r"\w+", part[:2000] + " " + part[-2000:]))
