"""Exact match and F1 of a reply against the right answers, as question-answering benchmarks compute them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\s\u3040-\u30ff\u3400-\u9fff]+")  # each CJK character is a word


def exact_match(reply: str, answers: Sequence[str]) -> float:
    return float(_words(reply) in map(_words, answers))


def f1(reply: str, answers: Sequence[str]) -> float:
    """The F1 score of the reply's words against the closest of `answers`."""
    said = Counter(_words(reply))
    pairs = ((said & wanted, said + wanted) for wanted in (Counter(_words(answer)) for answer in answers))
    return max(2 * shared.total() / both.total() if both else 1.0 for shared, both in pairs)


def _words(text: str) -> list[str]:
    """The words of `text` in lower case, without punctuation or "a", "an" and "the".

    If nothing else is left, the articles stay: "A" may be the answer to a multiple-choice question.
    """
    words = _WORD.findall("".join(x for x in text.casefold() if not unicodedata.category(x).startswith("P")))
    return [word for word in words if word not in ("a", "an", "the")] or words
