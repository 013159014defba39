"""Turns a question and a generated reply into what a score takes. `eval` and the rewards of `rlhf` both use this."""

import re
from typing import Any

from longspan.dataset.encode import Encoder
from longspan.dataset.questions import Question
from longspan.dataset.templates.thinking import TAGS, read_prompt
from longspan.scores.calls import Call, reader_for
from longspan.scores.choice import options_in
from longspan.scores.metrics import Expected
from longspan.utils.notices import notify

_THOUGHTS = [*((x.opening, x.closing) for x in TAGS), ("<|channel|>analysis", "<|end|>")]  # the last is gpt-oss's
_REPLY_HEADER = re.compile(r"<\|start\|>assistant|<\|channel\|>final")


def written_in(encoder: Encoder, prompt: list[int], ids: list[int]) -> str:
    """Return a reply with its special tokens, which think tags may be, and with any such tag that its prompt opened."""
    opened = read_prompt(encoder.tokenizer.decode(prompt[-64:])).opened
    return (opened.opening if opened else "") + encoder.tokenizer.decode(ids)


def said_in(encoder: Encoder, prompt: list[int], ids: list[int]) -> str:
    """Return a reply's text after its reasoning, which is "" if the reasoning never ends. `ids` has no stop token."""
    if not encoder.has_tokenizer:
        return encoder.decode(ids)
    text = whole = written_in(encoder, prompt, ids)
    for opening, closing in _THOUGHTS:
        if opening in text or (closing in text and closing != "<|end|>"):
            text = text.rpartition(closing)[2].partition(opening)[0]
    if (text := _REPLY_HEADER.sub("", text)) == whole:
        return encoder.decode(ids)
    return encoder.decode(encoder.tokenizer.encode(text, add_special_tokens=False)).strip()


def expected_by(question: Question) -> Expected:
    if not question.answers:
        return Expected((), question.text)
    calls = [Call(x["name"], x["arguments"]) for x in question.calls]
    read = reader_for(question.answers[0], calls) if calls else None
    if calls and not read:
        notify("The chat template writes a tool call in a way that cannot be read, so the call is scored as text.")
    return Expected(
        question.answers, question.text, options_in(question.text, question.answers[0], question.choices), read
    )


def given_prompt(encoder: Encoder, question: Question) -> str | list[dict[str, Any]]:
    """The prompt as TRL gives it to a reward: as text if the record's `prompt` is text, and otherwise as messages."""
    given = question.columns.get("prompt")
    return given if isinstance(given, str) else question.messages or encoder.decode(question.ids)
