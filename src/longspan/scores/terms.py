"""Reduces text to its terms: the stems of the words that carry its meaning, and its numbers."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import regex

from longspan.scores.words import CHARACTER, is_word, tokens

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
_NEGATION = re.compile(r"no|non|not|never|cannot|neither|nor|without|\w+n't|[不没未无]")
_UNSPACED = regex.compile(f"(?V1){CHARACTER}")


class Term(NamedTuple):
    text: str  # a word's stem, a number, or two adjacent characters of a script without spaces
    is_denied: bool  # it follows a negation, as in "honey, not sugar"
    is_name: bool

    @property
    def key(self) -> tuple[str, bool]:
        return self.text, self.is_denied


def terms(text: str, every_character: bool = False) -> Iterator[Term]:
    """Yield the terms of `text` in order. With `every_character`, also those characters that are part of a pair."""
    found, is_denied = [".", *tokens(text), "."], False
    for before, token, after in zip(found, found[1:], found[2:], strict=False):
        word = token.casefold().removesuffix("'s")
        is_name = token[0].isupper() and is_word(before)
        if not is_word(word) or _NEGATION.fullmatch(word):
            is_denied = is_word(word)
        elif _is_character(word):
            if _is_character(after):
                yield Term(word + after, is_denied, False)
            if every_character or not (_is_character(before) or _is_character(after)):
                yield Term(word, is_denied, False)
            is_denied = False
        elif word not in _FUNCTION_WORDS or (is_name and len(word) == 1 and word != "i"):  # as in "Annex A"
            yield Term(_stemmer()(word), is_denied, is_name)
            is_denied = False


def stems(text: str) -> set[str]:
    return {term.text for term in terms(text)}


def is_negative(text: str) -> bool:
    return any(_NEGATION.fullmatch(token.casefold()) for token in tokens(text))


def _is_character(token: str) -> bool:
    return bool(_UNSPACED.fullmatch(token)) and token not in _FUNCTION_WORDS and not _NEGATION.fullmatch(token)


@cache
def _stemmer() -> Callable[[str], str]:
    from nltk.stem.porter import PorterStemmer

    return PorterStemmer().stem
