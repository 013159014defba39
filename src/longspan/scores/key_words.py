"""`answer_match`, the default score of a short answer: whether the reply states it, in whatever sentence.

The answer's key words are those that are neither function words nor part of the question. So "$3,700" and "The monthly
fee is $3700." match each other, whichever of them is the expected one.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import regex

from longspan.scores.text import contains
from longspan.scores.words import CHARACTER, is_number, is_word, tokens

_FUNCTION_WORDS = {
    *re.findall(
        r"\w+",
        "a an the this that these those it its he she they we you i his her their our your my him them there "
        "am is are was were be been being has have had do does did will would shall should can could must "
        "of in on at to for from by with as into per each every about and or so because since due "
        "what which who whom whose when where why how many much any mr mrs ms dr",
    ),
    *"的了是在为于之以和与吗呢はがをにでのとすま",
}
_NEGATION = re.compile(r"no|not|never|cannot|neither|nor|without|\w+n't|[不没未无]")
_UNSPACED = regex.compile(f"(?V1){CHARACTER}")
_ONE_IN = 5  # of so many ordinary key words, one may be missing

_YES = r"yes\b|(?:true|是的?|对|可以)(?=\W|$)(?! \w)"
_NO = r"(?:no|false|不是?|否|没有|不对|不可以)(?=\W|$)(?!\.? \d| \w|-\w)"  # but not "No. 5", "no fee" or "no-one"
_YES_OR_NO = re.compile(rf"(?<!\w)(?<!not )(?:(?P<yes>{_YES})|{_NO})", re.IGNORECASE)
_SENTENCE_END = re.compile(r"(?<!\b[DM]r\.)(?<!Mrs\.)(?<=[.!?])\s+|\n|(?<=[。！？])")  # noqa: RUF001
_CLAUSE_END = re.compile(rf"{_SENTENCE_END.pattern}|;|\bbut\b")
_EVASION = re.compile(r"\?|\b(sorry|whether|unclear|know|mention\w*|specif\w+|say)\b", re.IGNORECASE)


class _Term(NamedTuple):
    text: str  # a word's stem, a number, or two adjacent characters of a script without spaces
    is_denied: bool  # it follows a negation, as in "honey, not sugar"
    is_name: bool

    @property
    def key(self) -> tuple[str, bool]:
        return self.text, self.is_denied


def answer_match(reply: str, answers: Sequence[str], question: str = "") -> float:
    """Only the last sentence of `question` that has a question mark counts, since others may give the answer away."""
    sentence = next((x for x in reversed(_SENTENCE_END.split(question)) if x.endswith(("?", "？"))), "")  # noqa: RUF001
    asked = {term.text for term in _terms(sentence)}
    return float(any(_states(reply, answer, asked) for answer in answers))


def _states(reply: str, answer: str, asked: set[str]) -> bool:
    if verdict := _YES_OR_NO.match(answer.strip()):
        return _affirms(reply, asked) == bool(verdict["yes"])
    if not (terms := list(_terms(answer))):
        return bool(contains(reply, [answer]))
    wanted = [term for term in terms if term.is_denied or term.text not in asked] or terms
    said = [term.key for term in _terms(reply, every_character=True)]
    rest = iter(said)
    if not all(term.key in rest for term in wanted if is_number(term.text)):  # in order: 3-1 is not 1-3
        return False
    missing = [term for term in wanted if term.key not in said]
    is_vital = any(term.is_name or term.is_denied or (term.text, True) in said for term in missing)
    return not is_vital and len(missing) <= len(wanted) // _ONE_IN


def _affirms(reply: str, asked: set[str]) -> bool | None:
    """Whether the reply says yes or no, or None if it does not answer.

    Without either word, the clause that repeats most of the question decides, as in "The filter is not washable."
    """
    if verdict := _YES_OR_NO.search(reply):
        return bool(verdict["yes"])
    clauses = [clause for clause in _CLAUSE_END.split(reply) if not _EVASION.search(clause)]
    shared = [len(asked & {term.text for term in _terms(clause)}) for clause in clauses]
    if 2 * max(shared, default=0) <= len(asked):
        return None
    return not any(_NEGATION.fullmatch(token.casefold()) for token in tokens(clauses[shared.index(max(shared))]))


def _terms(text: str, every_character: bool = False) -> Iterator[_Term]:
    """Yield the terms of `text` in order. With `every_character`, also those characters that are part of a pair."""
    found, is_denied = [".", *tokens(text), "."], False
    for before, token, after in zip(found, found[1:], found[2:], strict=False):
        word = token.casefold().removesuffix("'s")
        is_name = token[0].isupper() and is_word(before)
        if not is_word(word) or _NEGATION.fullmatch(word):
            is_denied = is_word(word)
        elif _is_character(word):
            if _is_character(after):
                yield _Term(word + after, is_denied, False)
            if every_character or not (_is_character(before) or _is_character(after)):
                yield _Term(word, is_denied, False)
            is_denied = False
        elif word not in _FUNCTION_WORDS or (is_name and len(word) == 1 and word != "i"):  # as in "Annex A"
            yield _Term(_stemmer()(word), is_denied, is_name)
            is_denied = False


def _is_character(token: str) -> bool:
    return bool(_UNSPACED.fullmatch(token)) and token not in _FUNCTION_WORDS and not _NEGATION.fullmatch(token)


@cache
def _stemmer() -> Callable[[str], str]:
    from nltk.stem.porter import PorterStemmer

    return PorterStemmer().stem
