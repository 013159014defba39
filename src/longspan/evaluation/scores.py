"""How close a reply is to an answer, as question-answering benchmarks count it."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\s\u3040-\u30ff\u3400-\u9fff]+")  # or one CJK character


def exact_match(reply: str, answers: Sequence[str]) -> float:
    return float(_words(reply) in map(_words, answers))


def f1(reply: str, answers: Sequence[str]) -> float:
    """Of the words in common with the nearest answer."""
    said = Counter(_words(reply))
    pairs = ((said & wanted, said + wanted) for wanted in (Counter(_words(answer)) for answer in answers))
    return max(2 * shared.total() / both.total() if both else 1.0 for shared, both in pairs)


def _words(text: str) -> list[str]:
    """Without case, punctuation or English articles. A lone article stays: it may be the letter of a choice."""
    words = _WORD.findall("".join(x for x in text.casefold() if not unicodedata.category(x).startswith("P")))
    return [word for word in words if word not in ("a", "an", "the")] or words
