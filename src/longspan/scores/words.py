"""Splits text into words in any script, and gives each number one spelling."""

import unicodedata
from collections.abc import Iterator
from decimal import Decimal

import regex

# Scripts in which spaces do not separate words (or, in Korean, a word from its endings). Each character is a word.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
CHARACTER = rf"[[{UNSPACED}]&&\p{{L}}]\p{{M}}*"
_LETTER = rf"[\p{{L}}\p{{M}}--[{UNSPACED}]]"
_WORD = regex.compile(rf"(?V1){CHARACTER}|(?:{_LETTER}|\p{{N}})+")
_DIGITS = r"(?:(?<![^\s(=:*])-\p{Sc}?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?"
_TOKEN = regex.compile(
    rf"(?V1)\d+(?:\.\d+){{2,}}|(?P<digits>{_DIGITS})(?:(?:st|nd|rd|th)\b)?"  # 2.1.2 is a version, and not a quantity
    rf"|{CHARACTER}|{_LETTER}+(?:'{_LETTER}+|\+\+|#)?|[%,;:.!?。、\n]"
)
_SAME = str.maketrans("\N{RIGHT SINGLE QUOTATION MARK}\N{MINUS SIGN}", "'-")

_ONES = "zero one two three four five six seven eight nine"
_TEENS = "ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMERALS = {
    **{word: at for at, word in enumerate(f"{_ONES} {_TEENS}".split())},
    **{word: 10 * at for at, word in enumerate(_TENS.split(), 2)},
    **{character: at for at, character in enumerate("零一二三四五六七八九")},
    "两": 2,
}
_SCALES = {"hundred": 100, "thousand": 1000, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALES |= {"十": 10, "百": 100, "千": 1000, "万": 10**4, "萬": 10**4, "亿": 10**8, "億": 10**8}


def words(text: str) -> list[str]:
    """The runs of letters and digits in `text`, in lower case."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def tokens(text: str) -> Iterator[str]:
    """Yield the words of `text` as they are written, its numbers, and the marks that end a clause.

    "$3,700.00", "3700" and "three thousand seven hundred" all give "3700".
    """
    parts: list[Decimal] = []  # of the number that is being read, such as 3000 and 700
    text = unicodedata.normalize("NFKC", text).translate(_SAME)
    for found in _TOKEN.finditer(text.replace("per cent", "%").replace("hundred and ", "hundred ")):
        word = found[0].casefold()
        if word in _SCALES:
            scale = _SCALES[word]
            parts = [*(x for x in parts if x >= scale), (sum(x for x in parts if x < scale) or Decimal(1)) * scale]
        elif word in _NUMERALS and parts and _may_follow(parts[-1], _NUMERALS[word]):
            parts += [Decimal(_NUMERALS[word])] if _NUMERALS[word] else []
        else:
            yield from _spelled(parts)
            if found["digits"]:
                parts = [Decimal(regex.sub(r"[,\p{Sc}]", "", found["digits"]))]
            elif word in _NUMERALS:
                parts = [Decimal(_NUMERALS[word])]
            else:
                parts = []
                yield "percent" if word == "%" else found[0]
    yield from _spelled(parts)


def is_word(token: str) -> bool:
    return any(map(str.isalnum, token))


def is_number(token: str) -> bool:
    return token[-1].isdigit()


def _may_follow(part: Decimal, numeral: int) -> bool:
    """Whether `numeral` fits into the zeros that `part` ends with, as five does after twenty."""
    return part > numeral and f"{part:f}".endswith("0" * len(str(numeral)))


def _spelled(parts: list[Decimal]) -> list[str]:
    text = f"{sum(parts) if len(parts) > 1 else parts[0]:f}" if parts else ""
    return [text.rstrip("0").rstrip(".") if "." in text else text] if text else []
