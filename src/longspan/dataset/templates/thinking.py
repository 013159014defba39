"""Reasoning in a reply, where the template's prompt opens or closes it, or the template would strip it."""

import re
from typing import NamedTuple

from longspan.dataset.reading.messages import REASONING, THOUGHT, Message, reasoning_of


class Tags(NamedTuple):
    opening: str
    closing: str
    gap: str  # before the answer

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
_LONGEST_END = 64  # characters


class Prompt(NamedTuple):
    """A generation prompt, and how it leaves the think block."""

    text: str
    head: str  # without that block, and without space at its end
    opened: Tags | None  # the reply goes on inside the block
    is_closed: bool  # the reply cannot reason


def read_prompt(text: str) -> Prompt:
    end = _PROMPT_END.search(text, max(0, len(text) - _LONGEST_END))
    assert end
    opened = next((tags for tags in TAGS if tags.opening == end[1] and not end[2]), None)
    return Prompt(text, text[: end.start()], opened, bool(end[2]))


def placed(reply: Message, key: str | None) -> Message:
    """With its reasoning under the key that the template reads, or without one in a think block before its text."""
    reasoning, bare = reasoning_of(reply), {name: value for name, value in reply.items() if name not in REASONING}
    if not key:
        return bare | {"content": THINK.around(reasoning) + reply["content"]} if reasoning else reply
    if reasoning:
        return bare | {key: reasoning}
    if (thought := THOUGHT.match(reply["content"])) and thought[1].strip():
        return bare | {key: thought[1].strip(), "content": reply["content"][thought.end() :]}
    return reply


def parted(reply: Message) -> tuple[str, Message]:
    """Its reasoning, and the reply without it. A model's own output has no opening tag if its prompt had one."""
    bare = {name: value for name, value in reply.items() if name not in REASONING}
    before, closing, after = reply["content"].partition(THINK.closing)
    if reasoning_of(reply) or not closing:
        return reasoning_of(reply).strip(), bare
    return before.strip().removeprefix(THINK.opening).strip(), bare | {"content": after.lstrip()}


def written_after(prompt: Prompt, reasoning: str, rest: str, tags: Tags) -> str:
    """The reply as the model must go on from `prompt`. `rest` is how the template writes it without reasoning."""
    empty = EMPTY_BLOCK.match(rest)
    answer = rest[empty.end() :] if empty else rest.lstrip().removeprefix(tags.opening).lstrip()
    if not prompt.opened:
        return tags.around(reasoning) + answer if reasoning else answer
    return empty[1] + answer if empty and not reasoning else prompt.opened.after_opening(reasoning) + answer
