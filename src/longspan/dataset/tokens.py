"""Tokenises a text, and maps between character positions and tokens. A shared document is tokenised once."""

import threading
from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from longspan.dataset.oversize import ALWAYS_TOKENISED, check_size
from longspan.dataset.reading.messages import CharRange
from longspan.utils.errors import Refused

_AROUND = 32  # this many characters on each side of a position decide how it is tokenised
_SHORTEST = 1024  # characters: a shorter document is tokenised again with each question
_MARGIN = 16  # this many tokens at each end of a document may depend on the text around it
_AGREEING = 4  # two tokenisations are joined only where they agree on this many tokens on each side
_LEAST_HELD, _MOST_HELD = 2**20, 2**26  # characters of documents whose tokens stay in RAM, at about 4 bytes each


class _Piece(NamedTuple):
    """Consecutive tokens of a text."""

    ids: NDArray[np.int32]
    characters: Callable[[int], CharRange]  # where a token is in the text that was tokenised
    start: int = 0  # where that text begins in the whole text

    def part(self, first: int, stop: int | None = None) -> "_Piece":
        return _Piece(self.ids[first:stop], lambda token: self.characters(first + token), self.start)

    def span(self, token: int) -> CharRange:
        start, stop = self.characters(token)
        return self.start + start, self.start + stop

    def token_at(self, position: int) -> int:
        return bisect_left(range(len(self.ids)), position, key=lambda token: self.span(token)[0])


class DocumentTokens:
    """Tokenises a document once, for all the questions about it. Several threads may use it at once."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, self._lock = tokenizer, threading.Lock()
        self._held: OrderedDict[str, Future[_Piece]] = OrderedDict()
        self._size, self._room = 0, _LEAST_HELD
        self._dropped: set[int] = set()  # the hashes of documents that were held

    def ids(self, document: str) -> NDArray[np.int32] | None:
        """Return the tokens that every row with this document has, if it has been tokenised."""
        found = self._held.get(document.strip())
        return found.result().ids[_MARGIN:-_MARGIN] if found and found.done() and not found.exception() else None

    def spliced(self, text: str, start: int, stop: int, document: str) -> list[_Piece] | None:
        """Return the tokens of `text[start:stop]` without tokenising the middle of `document`, which it holds.

        Only the text around the document is tokenised, with a little of the document. The pieces are joined where both
        tokenisations agree on several tokens in a row. None if they do not, or if the document is short.
        """
        document = document.strip()
        if len(document) < _SHORTEST or (at := text.find(document, start, stop)) < 0:
            return None
        own = self._tokenised(document)._replace(start=at)
        first, last = _MARGIN, len(own.ids) - _MARGIN
        if last - first < 4 * _MARGIN:
            return None
        head = _piece(self.tokenizer, text, start, own.span(first + _MARGIN)[1])
        tail = _piece(self.tokenizer, text, own.span(last - _MARGIN)[0], stop)
        begins, ends = head.token_at(own.span(first)[0]), tail.token_at(own.span(last)[0])
        first, last = own.token_at(own.span(first)[0]), own.token_at(own.span(last)[0])
        if not (_agree(head, begins, own, first) and _agree(tail, ends, own, last)):
            return None
        return [head.part(0, begins), own.part(first, last), tail.part(ends)]

    def _tokenised(self, document: str) -> _Piece:
        mine = Future[_Piece]()
        with self._lock:
            future = self._held.setdefault(document, mine)
            self._held.move_to_end(document)
            if future is mine:
                self._make_room(document)
        if future is mine:
            try:
                encoded = _encoded(self.tokenizer, document)
                spans = np.array(encoded.encodings[0].offsets, np.int32)  # far smaller than the tokenizer's own object
                mine.set_result(_Piece(np.array(encoded["input_ids"], np.int32), lambda x: tuple(spans[x].tolist())))
            except BaseException as error:
                mine.set_exception(error)
        return future.result()

    def _make_room(self, document: str) -> None:
        """Drop the documents that were used longest ago. More are held only if the rows return to dropped ones."""
        self._size += len(document)
        if hash(document) in self._dropped:
            self._room = min(2 * self._room, _MOST_HELD)
        while self._size > self._room and len(self._held) > 1:
            dropped, _ = self._held.popitem(last=False)
            self._size -= len(dropped)
            self._dropped.update([hash(dropped)] if len(self._dropped) < _MOST_HELD // _SHORTEST else [])


class TextTokens:
    def __init__(
        self, documents: DocumentTokens, text: str, limit: int | None, breaks: Iterable[int] = (), document: str = ""
    ) -> None:
        """Tokenise `text` so that no token crosses a position in `breaks`.

        The breaks are where replies start: in inference, no token can cross the end of the prompt. BOS is not added,
        because the chat template writes it. `limit` is passed to `check_size`. `document` is a part of the text that
        other texts may have too.
        """
        tokenizer = documents.tokenizer
        if not tokenizer.is_fast:
            raise Refused(
                "The model's tokenizer gives no offsets, which are needed to find the replies in the text. "
                "Add its tokenizer.json."
            )
        if not (len(text) - len(document) < ALWAYS_TOKENISED and documents.ids(document) is not None):
            check_size(tokenizer, text, limit)
        self._pieces: list[_Piece] = []
        for start, stop in pairwise([0, *(at for at in breaks if _is_inside_token(tokenizer, text, at)), len(text)]):
            self._pieces += documents.spliced(text, start, stop, document) or [_piece(tokenizer, text, start, stop)]
        self._firsts = [0, *accumulate(len(piece.ids) for piece in self._pieces)]
        self.ids = np.concatenate([piece.ids for piece in self._pieces])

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
        return self._pieces[piece].span(token - self._firsts[piece])


def _piece(tokenizer: PreTrainedTokenizerBase, text: str, start: int, stop: int) -> _Piece:
    encoded = _encoded(tokenizer, text[start:stop])
    return _Piece(np.array(encoded["input_ids"], np.int32), encoded.encodings[0].token_to_chars, start)


def _agree(one: _Piece, at: int, other: _Piece, other_at: int) -> bool:
    """Whether the tokens on both sides of the two positions are the same tokens of the same characters."""
    steps = range(-_AGREEING, _AGREEING)
    return _AGREEING <= at <= len(one.ids) - _AGREEING and all(
        one.ids[at + x] == other.ids[other_at + x] and one.span(at + x) == other.span(other_at + x) for x in steps
    )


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


def tokenised(tokenizer: PreTrainedTokenizerBase, text: str, add_special_tokens: bool, limit: int | None = None) -> Any:
    check_size(tokenizer, text, limit)
    return tokenizer(text, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False)


def boundaries_in(encoding: Any) -> Callable[[int], bool]:
    def is_boundary(token: int) -> bool:
        previous, present = encoding.token_to_chars(token - 1), encoding.token_to_chars(token)
        return not previous or not present or previous[1] <= present[0]

    return is_boundary
