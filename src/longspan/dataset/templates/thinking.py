"""Handles a reply's reasoning (its think block). A template may open or close it in the prompt, or strip it."""

import re
from typing import NamedTuple

from longspan.dataset.reading.messages import REASONING, THOUGHT, Message, reasoning_of


class Tags(NamedTuple):
    opening: str
    closing: str
    gap: str  # the text between the closing tag and the answer

    def around(self, reasoning: str) -> str:
        return f"{self.opening}\n{self.after_opening(reasoning)}"

    def after_opening(self, reasoning: str) -> str:
        return f"{reasoning.strip()}\n{self.closing}{self.gap}"


THINK = Tags("<think>", "</think>", "\n\n")
TAGS = (
    THINK,
    Tags("[THINK]", "[/THINK]", ""),
    Tags("<|channel>thought", "<channel|>", ""),
    Tags("<seed:think>", "</seed:think>", ""),
)
_OPENING, _CLOSING = ("|".join(re.escape(tags[side]) for tags in TAGS) for side in (0, 1))
EMPTY_BLOCK = re.compile(rf"\s*(?:(?:{_OPENING})\s*)?((?:{_CLOSING})\s*)")
_PROMPT_END = re.compile(rf"\s*(?:({_OPENING})\s*)?(?:({_CLOSING})\s*)?\Z")
_LONGEST_END = 64  # think tags are looked for in this many last characters of a prompt


class Prompt(NamedTuple):
    """A generation prompt, and whether it ends by opening or closing a think block."""

    text: str
    head: str  # `text` without the think tags and the whitespace at its end
    opened: Tags | None  # the block's tags, if the prompt leaves it open and the reply starts inside it
    is_closed: bool  # the prompt closes the block, so the reply cannot reason


def read_prompt(text: str) -> Prompt:
    end = _PROMPT_END.search(text, max(0, len(text) - _LONGEST_END))
    assert end
    opened = next((tags for tags in TAGS if tags.opening == end[1] and not end[2]), None)
    return Prompt(text, text[: end.start()], opened, bool(end[2]))


def placed(reply: Message, key: str | None) -> Message:
    """Move the reply's reasoning to `key`. If `key` is None, put it in a <think> block before the content."""
    reasoning, bare = reasoning_of(reply), {name: value for name, value in reply.items() if name not in REASONING}
    if not key:
        return bare | {"content": THINK.around(reasoning) + reply["content"]} if reasoning else reply
    if reasoning:
        return bare | {key: reasoning}
    if (thought := THOUGHT.match(reply["content"])) and thought[1].strip():
        return bare | {key: thought[1].strip(), "content": reply["content"][thought.end() :]}
    return reply


def parted(reply: Message) -> tuple[str, Message]:
    """Return the reply's reasoning, and the reply without it.

    The opening <think> may be missing, as in a model's output when its prompt has opened the block.
    """
    bare = {name: value for name, value in reply.items() if name not in REASONING}
    before, closing, after = reply["content"].partition(THINK.closing)
    if reasoning_of(reply) or not closing:
        return reasoning_of(reply).strip(), bare
    return before.strip().removeprefix(THINK.opening).strip(), bare | {"content": after.lstrip()}


def written_after(prompt: Prompt, reasoning: str, rest: str, tags: Tags) -> str:
    """Return the text that the model must generate after `prompt`, with the reasoning in its place.

    `rest` is the reply as the template writes it without reasoning.
    """
    empty = EMPTY_BLOCK.match(rest)
    answer = rest[empty.end() :] if empty else rest.lstrip().removeprefix(tags.opening).lstrip()
    if not prompt.opened:
        return tags.around(reasoning) + answer if reasoning else answer
    return empty[1] + answer if empty and not reasoning else prompt.opened.after_opening(reasoning) + answer
