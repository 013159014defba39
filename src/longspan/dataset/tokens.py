"""Tokenises a text, and maps between character positions and tokens."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from longspan.dataset.oversize import check_size
from longspan.dataset.reading.messages import CharRange
from longspan.utils.errors import Refused

_AROUND = 32  # this many characters on each side of a position decide how it is tokenised


class TextTokens:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, text: str, limit: int | None, breaks: Iterable[int] = ()
    ) -> None:
        """Tokenise `text` so that no token crosses a position in `breaks`.

        The breaks are where replies start: in inference, no token can cross the end of the prompt. BOS is not added,
        because the chat template writes it. `limit` is passed to `check_size`.
        """
        check_size(tokenizer, text, limit)
        self._starts = [0, *(at for at in breaks if _is_inside_token(tokenizer, text, at))]
        pieces = [_encoded(tokenizer, text[start:stop]) for start, stop in pairwise([*self._starts, len(text)])]
        if not all(piece.encodings for piece in pieces):
            raise Refused(
                "The model's tokenizer gives no offsets, which are needed to find the replies in the text. "
                "Add its tokenizer.json."
            )
        self._encodings = [piece.encodings[0] for piece in pieces]
        self._firsts = [0, *accumulate(map(len, self._encodings))]
        self.ids = np.concatenate([np.array(piece["input_ids"], np.int32) for piece in pieces])

    def touching(self, span: CharRange) -> slice:
        """Return the tokens that have at least one character in `span`.

        It uses bisection, because a list of all offsets of a long row would take gigabytes.
        """
        tokens = range(len(self.ids))
        first = bisect_right(tokens, span[0], key=lambda token: self._characters(token)[1])
        return slice(first, bisect_left(tokens, span[1], key=lambda token: self._characters(token)[0]))

    def within(self, span: CharRange) -> slice:
        """Return the tokens whose characters all lie in `span`."""
        return slice(self.touching((0, span[0])).stop, self.touching((span[1], span[1] + 1)).start)

    def is_boundary(self, token: int) -> bool:
        """Whether the token starts a new character. One character, such as an emoji, can take several tokens."""
        return not 0 < token < len(self.ids) or self._characters(token - 1)[1] <= self._characters(token)[0]

    def _characters(self, token: int) -> CharRange:
        piece = bisect_right(self._firsts, token) - 1
        start, stop = self._encodings[piece].token_to_chars(token - self._firsts[piece])
        return self._starts[piece] + start, self._starts[piece] + stop


def _is_inside_token(tokenizer: PreTrainedTokenizerBase, text: str, at: int) -> bool:
    """Whether position `at` falls inside a token, and the text can safely be tokenised in two halves there.

    That is not safe if the halves decode to a different text, as with a tokenizer that puts a space before each input.
    """
    before, after = text[max(0, at - _AROUND) : at], text[at : at + _AROUND]
    left, whole = _ids(tokenizer, before), _ids(tokenizer, before + after)
    if whole[: len(left)] == left:
        return False
    return bool(tokenizer.decode([*left, *_ids(tokenizer, after)]) == tokenizer.decode(whole))


def _ids(tokenizer: PreTrainedTokenizerBase, text: str) -> Sequence[int]:
    return _encoded(tokenizer, text)["input_ids"]


def _encoded(tokenizer: PreTrainedTokenizerBase, text: str) -> Any:
    return tokenizer(text, add_special_tokens=False, return_attention_mask=False, verbose=False)
