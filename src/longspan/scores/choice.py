"""Finds the options of a multiple-choice question, and the one that a reply chooses."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from string import ascii_uppercase

from longspan.scores.text import contains, exact_match

Options = Mapping[str, str]  # each option's text, by its label

_LETTER = re.compile(r"(?<!\S)\(?([A-Z])[.):]\s")
_LABEL = re.compile(r"(?m)^\s*\(?(\w{1,3})[.):]\s")
_CONCLUSION = r"(?i:(?:answer(?: is| would be)?|choose|\\boxed|答案[是为]?|选择?)[\s:：*({\[]*(?:option )?)"  # noqa: RUF001


def options_in(prompt: str, answer: str, texts: Sequence[str] = ()) -> Options:
    """Return the question's options, or none if `answer` does not choose among any.

    `texts` are the options, if the row lists them. Otherwise they may be written in the prompt, as "A. Paris B. Rome".
    """
    if texts:
        labels = _LABEL.findall(prompt)[-len(texts) :]
        options = dict(zip(labels if len(set(labels)) == len(texts) else ascii_uppercase, texts, strict=False))
        return options if chosen(answer, options) else {}
    options = {}
    for mark, after in pairwise([*_LETTER.finditer(prompt), None]):
        assert mark
        if mark[1] == "A":  # only the last list counts, since the document may have lists of its own
            options = {}
        if mark[1] == ascii_uppercase[len(options) % 26]:
            options[mark[1]] = prompt[mark.end() : after and after.start()].strip().partition("\n")[0]
    return options if len(options) > 1 and chosen(answer, dict.fromkeys(options, "")) else {}


def chosen(reply: str, options: Options) -> frozenset[str]:
    """Return the labels that the reply chooses: by their letters, or else by an option's text. Empty if none."""
    reply, label = reply.strip(), rf"(?:{'|'.join(map(re.escape, options))})"
    if same := [name for name in options if name.casefold() == reply.strip("*(). ").casefold()]:
        return frozenset(same)
    # "A" before a word is an article, and "I" a pronoun, unless the word is "is" or "because".
    one = rf"(?<![A-Za-z0-9])(?![AI] (?!is\b|because\b|and\b|or\b)[a-z]){label}(?![A-Za-z0-9']|[.,][0-9])"
    several = rf"{one}(?:\)?(?:\s*(?:[,/&、]|and|or))+\s*\(?{one})*"
    if re.fullmatch(rf"{label}+", reply) and all(len(name) == 1 for name in options) and reply.isalpha():
        return frozenset(reply)
    if concluded := re.findall(rf"{_CONCLUSION}({several})", reply):
        return frozenset(re.findall(one, concluded[-1]))
    listed = set(re.findall(rf"(?m)^[\s*(]*({label})[.):]", reply))
    if len(listed) > 1:  # the reply only repeats the options
        return frozenset()
    if opening := re.match(rf"[*(\[]*({several})(?= is (?!not|wrong|incorrect)| because|[^\w ]| [-(]|$)", reply):
        return frozenset(re.findall(one, opening[1]))
    by_text = [name for name, text in options.items() if text and contains(reply, [text])]
    # "New York" also contains the option "York".
    longest = [x for x in by_text if not any(_is_part(options[x], options[y]) for y in by_text)]
    marked = re.findall(rf"(?:(?i:option|choice) |\(|\*\*|\bis )({one})", reply)
    return next((frozenset(found) for found in (marked, longest) if len(set(found)) == 1), frozenset())


def _is_part(text: str, other: str) -> bool:
    return bool(contains(other, [text])) and not exact_match(other, [text])
