"""The built-in scores by name, and which of them fit a row."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from longspan.scores import text
from longspan.scores.answer_match import answer_match
from longspan.scores.calls import Reader, same_calls, same_names
from longspan.scores.choice import Options, chosen
from longspan.scores.words import words

_SHORT = 20  # the most words in a short answer. Two Chinese characters count as one


class Expected(NamedTuple):
    """What a row expects of a reply."""

    answers: Sequence[str]  # every accepted answer; empty if the row has none
    question: str = ""  # without its document
    options: Options = MappingProxyType({})  # of a multiple-choice question
    read_calls: Reader | None = None  # if the answer calls tools: finds the calls in it, and in a reply

    @property
    def fitting(self) -> tuple[str, ...]:
        """The names of the scores that fit this kind of row, its default score first."""
        if not self.answers:
            return ()
        if self.read_calls:
            return ("tool_calls", "tool_names")
        if self.options:
            return ("choice",)
        length = min(sum(1 if len(word) > 1 or word.isascii() else 0.5 for word in words(x)) for x in self.answers)
        return ("answer_match", "contains") if length <= _SHORT else ("rouge_l",)


class Sample(NamedTuple):
    """A reply, with all that a score may ask about it."""

    said: str  # the reply without its reasoning
    expected: Expected
    prompt: str | list[dict[str, Any]]  # text, or the messages before the reply
    completion: str  # the whole reply
    completion_ids: list[int]
    columns: Mapping[str, Any]  # the record's own keys and values


# Gives each sample's score, or None where the score does not apply. Higher is better.
Metric = Callable[[Sequence[Sample]], list[float | None]]


def _choice(reply: str, row: Expected) -> bool | None:
    if not row.options:
        return None
    return bool(labels := chosen(reply, row.options)) and labels in (chosen(x, row.options) for x in row.answers)


def _each(score: Callable[[str, Expected], float | None]) -> Metric:
    def metric(samples: Sequence[Sample]) -> list[float | None]:
        values = (score(x.said, x.expected) if x.expected.answers else None for x in samples)
        return [None if value is None else float(value) for value in values]

    return metric


BUILT_IN: dict[str, Metric] = {
    "answer_match": _each(lambda reply, row: answer_match(reply, row.answers, row.question)),
    "choice": _each(_choice),
    "tool_calls": _each(lambda reply, row: row.read_calls and same_calls(reply, row.answers[0], row.read_calls)),
    "rouge_l": _each(lambda reply, row: text.rouge_l(reply, row.answers)),
    "tool_names": _each(lambda reply, row: row.read_calls and same_names(reply, row.answers[0], row.read_calls)),
    "contains": _each(lambda reply, row: text.contains(reply, row.answers)),
    "exact_match": _each(lambda reply, row: text.exact_match(reply, row.answers)),
    "f1": _each(lambda reply, row: text.f1(reply, row.answers)),
}
