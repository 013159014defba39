"""The usual scores of question answering and summarising. Each takes the best over the accepted answers."""

from collections import Counter
from collections.abc import Sequence
from types import SimpleNamespace

import regex

from longspan.scores.words import CHARACTER, UNSPACED, is_word, tokens, words

# A decimal point and a minus sign are not punctuation: 1.5 is not 15, and -5 is not 5.
_PUNCTUATION = regex.compile(r"(?!(?<=\d)\.\d|(?<!\S)-\d)\p{P}")
_SPACED_WORD = regex.compile(rf"(?V1){CHARACTER}|[^\s{UNSPACED}]+")


def exact_match(reply: str, answers: Sequence[str]) -> float:
    return float(_normalised(reply) in map(_normalised, answers))


def f1(reply: str, answers: Sequence[str]) -> float:
    """The F1 score of the reply's words against the closest of `answers`."""
    said = Counter(_normalised(reply))
    pairs = ((said & wanted, said + wanted) for wanted in (Counter(_normalised(answer)) for answer in answers))
    return max(2 * shared.total() / both.total() if both else 1.0 for shared, both in pairs)


def contains(reply: str, answers: Sequence[str]) -> float:
    """Whether the reply has an answer's whole words in a row. "$3,700" has "3700", and "13700" does not."""
    said = f" {_phrase(reply)} "
    return float(any(f" {_phrase(x)} " in said if _phrase(x) else x.strip() == reply.strip() for x in answers))


def rouge_l(reply: str, answers: Sequence[str]) -> float:
    """ROUGE-L's F-measure, without stemming. The library's own tokenizer would drop every letter but a to z."""
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=words))
    return float(scorer.score_multi(answers, reply)["rougeL"].fmeasure)


def _normalised(text: str) -> list[str]:
    """The words of `text` as SQuAD compares them: in lower case, without punctuation or articles."""
    return _without_articles(_SPACED_WORD.findall(_PUNCTUATION.sub("", text.casefold())))


def _phrase(text: str) -> str:
    found = [token.casefold().removesuffix("'s") for token in tokens(text) if is_word(token)]
    return " ".join(_without_articles(found))


def _without_articles(found: list[str]) -> list[str]:
    """If nothing else is left, the articles stay: "A" may be the answer to a multiple-choice question."""
    return [word for word in found if word not in ("a", "an", "the")] or found
