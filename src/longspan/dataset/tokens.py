"""A text as tokens that know their characters."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from longspan.dataset.oversize import check_size
from longspan.dataset.reading.messages import CharRange
from longspan.utils.errors import Refused

_AROUND = 32  # characters on each side of a place, which decide the tokens there


class TextTokens:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, text: str, limit: int | None, breaks: Iterable[int] = ()
    ) -> None:
        """No token spans one of `breaks`, as none spans the end of a prompt in inference.

        The template writes BOS itself. `limit` is as for `check_size`.
        """
        check_size(tokenizer, text, limit)
        self._starts = [0, *(at for at in breaks if _is_inside_token(tokenizer, text, at))]
        pieces = [_encoded(tokenizer, text[start:stop]) for start, stop in pairwise([*self._starts, len(text)])]
        if not all(piece.encodings for piece in pieces):
            raise Refused(
                "The model's tokenizer gives no offsets, which finding replies needs. Add its tokenizer.json."
            )
        self._encodings = [piece.encodings[0] for piece in pieces]
        self._firsts = [0, *accumulate(map(len, self._encodings))]
        self.ids = np.concatenate([np.array(piece["input_ids"], np.int32) for piece in pieces])

    def touching(self, span: CharRange) -> slice:
        """The tokens with a character in `span`. By bisection: a long row's offsets would take gigabytes as a list."""
        tokens = range(len(self.ids))
        first = bisect_right(tokens, span[0], key=lambda token: self._characters(token)[1])
        return slice(first, bisect_left(tokens, span[1], key=lambda token: self._characters(token)[0]))

    def within(self, span: CharRange) -> slice:
        """The tokens that have no character outside it."""
        return slice(self.touching((0, span[0])).stop, self.touching((span[1], span[1] + 1)).start)

    def is_boundary(self, token: int) -> bool:
        """Whether it begins a character."""
        return not 0 < token < len(self.ids) or self._characters(token - 1)[1] <= self._characters(token)[0]

    def _characters(self, token: int) -> CharRange:
        piece = bisect_right(self._firsts, token) - 1
        start, stop = self._encodings[piece].token_to_chars(token - self._firsts[piece])
        return self._starts[piece] + start, self._starts[piece] + stop


def _is_inside_token(tokenizer: PreTrainedTokenizerBase, text: str, at: int) -> bool:
    """False too if the halves would spell another text, as where a tokenizer puts a space before each."""
    before, after = text[max(0, at - _AROUND) : at], text[at : at + _AROUND]
    left, whole = _ids(tokenizer, before), _ids(tokenizer, before + after)
    if whole[: len(left)] == left:
        return False
    return bool(tokenizer.decode([*left, *_ids(tokenizer, after)]) == tokenizer.decode(whole))


def _ids(tokenizer: PreTrainedTokenizerBase, text: str) -> Sequence[int]:
    return _encoded(tokenizer, text)["input_ids"]


def _encoded(tokenizer: PreTrainedTokenizerBase, text: str) -> Any:
    return tokenizer(text, add_special_tokens=False, return_attention_mask=False, verbose=False)
