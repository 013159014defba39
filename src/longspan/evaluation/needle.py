"""The needle-in-a-haystack test: hide one fact at some depth in a long text, and ask the model for it."""

import itertools
import random
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from longspan.batch.row import BadRow
from longspan.dataset.reading.messages import Conversation
from longspan.evaluation.trained import Trained
from longspan.utils.errors import Refused

_THINGS = ("harbour", "orchard", "archive", "bridge", "mill", "market", "garden", "tower", "library", "station")
_STATES = ("was repainted", "stayed open", "lay quiet", "drew a crowd", "was inspected", "changed hands", "was swept")
_TIMES = ("in the spring", "after the rain", "before dawn", "last winter", "during the fair", "at the end of the week")
_KEYS = ("amber", "cobalt", "crimson", "ivory", "jade", "saffron", "silver", "violet")
_SENTENCE_END = re.compile(r"[.!?。！？]\s*|\n")  # noqa: RUF001
_NEAR = 400  # a needle is moved to the end of a sentence, if one is within this many characters


class Needle(NamedTuple):
    length: int  # the requested prompt length in tokens; the real prompt may be a few tokens shorter
    depth: float
    code: str
    ids: list[int]


class Haystack:
    def __init__(self, trained: Trained, text: str | None, longest: int) -> None:
        self._encoder, self._seed = trained.encoder, trained.blueprint.options.seed
        tokenizer, draw = trained.encoder.tokenizer, random.Random(self._seed)
        if text is None:  # a sentence has more than five tokens
            parts = ((draw.choice(x) for x in (_THINGS, _STATES, _TIMES)) for _ in range(longest // 5))
            text = " ".join(f"The {' '.join(each)}." for each in parts)
        self._text, self._tokens = text, tokenizer(text, add_special_tokens=False, verbose=False)
        if (count := len(self._tokens["input_ids"])) + self._frame() < longest:
            raise Refused(
                f"--haystack has {count:,} tokens, too few for a prompt of {longest:,}. Lower --needle_lengths."
            )

    def needles(self, lengths: Sequence[int], depths: Sequence[float], trials: int) -> Iterator[Needle]:
        for length, depth, trial in itertools.product(lengths, depths, range(trials)):
            draw = random.Random(f"{self._seed} {length} {depth} {trial}")
            key, code, room = draw.choice(_KEYS), str(draw.randrange(100_000, 1_000_000)), length - self._frame()
            while (over := len(ids := self._prompt(room, depth, key, code)) - length) > 0 and room > 0:
                room -= over
            yield Needle(length, depth, code, ids)

    def check(self, length: int) -> None:
        if length < (least := self._frame() + 16):
            raise Refused(f"The needle and its question alone take most of {length} tokens. Use lengths from {least}.")

    def _frame(self) -> int:
        return len(self._prompt(0, 0, _KEYS[0], "999999"))

    def _prompt(self, tokens: int, depth: float, key: str, code: str) -> list[int]:
        def after(count: int) -> int:
            return self._tokens.token_to_chars(count - 1).end if count > 0 else 0

        tokens = min(tokens, len(self._tokens["input_ids"]))
        text, at = self._text[: after(tokens)], after(round(depth * tokens))
        if at and (end := _SENTENCE_END.search(text, at - 1, at + _NEAR)):
            at = end.end()
        document = f"{text[:at]} The {key} code is {code}. {text[at:]}".strip()
        if not self._encoder.tokenizer.chat_template:
            return self._encoder.prompt(f"{document}\n\nThe {key} code is")
        content = f"{document}\n\nWhat is the {key} code?"
        try:
            return self._encoder.prompt(Conversation([{"role": "user", "content": content}], []))
        except BadRow as error:
            raise Refused(f"A needle's prompt {error}.") from None
