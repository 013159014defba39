"""Turns a reply's tokens into text as they arrive. transformers' `TextStreamer` would wait for the next space."""

import time
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers.generation import BaseStreamer

_INCOMPLETE = "\ufffd"  # what the first bytes of a character decode to


class Stream(BaseStreamer):
    """Calls `on_text` after every token with the characters that it completes, which may be none.

    `times` records when the prompt and each new token arrived.
    """

    def __init__(self, tokenizer: Any, on_text: Callable[[str], None]) -> None:
        self._tokenizer, self._on_text = tokenizer, on_text
        self.times: list[float] = []
        # A token's text can depend on the one before it, as with a leading space. So the tokens of the previous piece
        # are decoded again with the new ones. `_sent` counts the characters of both that `on_text` already has.
        self._previous: list[int] = []
        self._new: list[int] = []
        self._sent = 0

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())
        if self._tokenizer is None or len(self.times) == 1:  # `generate` puts the prompt first
            return
        self._new += value.flatten().tolist()
        text = self._decode(self._previous + self._new)
        piece = text.rstrip(_INCOMPLETE)[self._sent :]
        self._sent += len(piece)
        if piece and self._sent == len(text):
            self._previous, self._new, self._sent = self._new, [], len(self._decode(self._new))
        self._on_text(piece)

    def end(self) -> None:
        new, self._new = self._new, []
        if new and (rest := self._decode(self._previous + new)[self._sent :]):
            self._on_text(rest)

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)
