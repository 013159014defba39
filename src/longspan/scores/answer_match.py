"""`answer_match`, the default score of a short answer: whether the reply states it, in whatever sentence.

The answer's key words are those that are neither function words nor part of the question. So "$3,700" and "The monthly
fee is $3700." match each other, whichever of them is the expected one.
"""

import re
from collections.abc import Iterator, Sequence

from longspan.scores.calls import json_in
from longspan.scores.terms import is_negative, stems, terms
from longspan.scores.text import contains
from longspan.scores.words import is_number

_ONE_IN = 5  # of so many ordinary key words, one may be missing

_YES = r"yes\b|(?:true|是的?|对|可以)(?=\W|$)(?! \w)"
_NO = r"(?:no|false|不是?|否|没有|不对|不可以)(?=\W|$)(?!\.? \d| \w|-\w)"  # but not "No. 5", "no fee" or "no-one"
_YES_OR_NO = re.compile(rf"(?<!\w)(?<!not )(?:(?P<yes>{_YES})|{_NO})", re.IGNORECASE)
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[DM]r\.)(?<!Mrs\.)\s+|\n|(?<=[。！？])")  # noqa: RUF001
_CLAUSE_END = re.compile(rf"{_SENTENCE_END.pattern}|;|\bbut\b")
_LIST_MARK = re.compile(r"(?m)^\s*(?:\d{1,2}\.|[-*]) (?=\S)")
# Sentences that repeat the question without answering it: a plan, a pointer into the document, or an excuse.
_NO_ANSWER = re.compile(
    r"(?i)\?|^to \w+|\b(need to|let's|let me|section|clause|sorry|if|whether|unclear|know|mention\w*|specif\w+|say)\b"
)
_GOES_ON = re.compile(r"(?i)(it|he|she|they|this|that)\b")
_CONCLUDES = re.compile(r"(?i)\W*(so|thus|therefore|hence)\b|.*(answer|\\boxed|答案)")


def answer_match(reply: str, answers: Sequence[str], question: str = "") -> float:
    """Only the last sentence of `question` that has a question mark counts, since others may give the answer away."""
    asked = stems(next((x for x in reversed(_SENTENCE_END.split(question)) if x.endswith(("?", "？"))), ""))  # noqa: RUF001
    return float(any(_states(reply, answer, asked) for answer in answers))


def _states(reply: str, answer: str, asked: set[str]) -> bool:
    if answer.lstrip().startswith("{") and (objects := json_in(answer)):
        return json_in(reply) == objects
    if verdict := _YES_OR_NO.match(answer.strip()):
        return _affirms(reply, asked) == bool(verdict["yes"])
    if not (found := list(terms(_LIST_MARK.sub("", answer)))):
        return bool(contains(reply, [answer]))
    wanted = [term for term in found if term.is_denied or term.text not in asked] or found
    is_brief = len(wanted) <= 2 and len(_sentences(answer)) == 1  # such words may also turn up in passing
    stated = ". ".join(_answering(reply, asked)) if is_brief else reply
    said = [term.key for term in terms(stated, every_character=True)]
    rest = iter(said)
    if not all(term.key in rest for term in wanted if is_number(term.text)):  # in order: 3-1 is not 1-3
        return False
    missing = [term for term in wanted if term.key not in said]
    is_vital = any(term.is_name or term.is_denied or (term.text, True) in said for term in missing)
    return not is_vital and len(missing) <= len(wanted) // _ONE_IN


def _answering(reply: str, asked: set[str]) -> Iterator[str]:
    """Yield the sentences that may hold the reply's answer.

    Once a sentence has answered, as "The tenant pays for heating." does, only a conclusion can change that. In a reply
    that works something out, only the steps that have a word of the question count.
    """
    sentences = _sentences(reply)
    is_working, has_answered = len(sentences) > 1 and "we need to" in sentences[0].lower(), False
    for sentence, following in zip(sentences, [*sentences[1:], ""], strict=False):
        own = stems(sentence)
        if _CONCLUDES.match(sentence) or (not has_answered and (not is_working or own & asked or not asked)):
            yield sentence
        repeats = own - asked and 3 * len(own & asked) >= 2 * len(asked) > 0
        if repeats and not (_NO_ANSWER.search(sentence) or is_negative(sentence) or sentence.endswith(":")):
            if not has_answered and _GOES_ON.match(following):
                yield following
            has_answered = True


def _affirms(reply: str, asked: set[str]) -> bool | None:
    """Whether the reply says yes or no, or None if it does not answer.

    Without either word, the clause that repeats most of the question decides, as in "The filter is not washable."
    """
    if verdict := _YES_OR_NO.search(reply):
        return bool(verdict["yes"])
    clauses = [clause for clause in _CLAUSE_END.split(reply) if not _NO_ANSWER.search(clause)]
    best = max(clauses, key=lambda clause: len(asked & stems(clause)), default="")
    return not is_negative(best) if 2 * len(asked & stems(best)) > len(asked) else None


def _sentences(text: str) -> list[str]:
    return [x.strip() for x in _SENTENCE_END.split(_LIST_MARK.sub("", text)) if x.strip()]
