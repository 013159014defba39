"""What the objectives that sample have in common: how prompts are read and stored, and how replies become rows."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longspan.batch.row import IGNORE, BadRow, Row
from longspan.dataset.cache import Extras
from longspan.dataset.encode import Encoder
from longspan.dataset.fit import Encoded
from longspan.dataset.load import Data
from longspan.dataset.oversize import FarOver
from longspan.dataset.questions import UNKNOWN
from longspan.dataset.reading.layouts import Reading, Tokens, read_example, with_reply
from longspan.dataset.reading.messages import Conversation
from longspan.dataset.rows import Numbers, Rows
from longspan.objectives.actor import Actor
from longspan.objectives.base import Objective

Ids = NDArray[np.int32]

_STAND_IN = "(a sampled reply)"  # what `longspan data` shows in place of the reply


class Online(Objective):
    """A stored row is a prompt and one reply, with a payload. `rollout` puts sampled replies in that reply's place."""

    actor: Actor  # set by the run, once the model is loaded

    def check_data(self, data: Data, functions: Mapping[str, Callable[..., Any]]) -> None:
        """Refuse data or rewards that cannot work, before any weights load. `functions` are those given in Python."""

    def read(self, record: dict[str, Any], spelled: Mapping[str, str]) -> Reading:
        reading = read_example(with_reply(record, UNKNOWN), spelled, wants_text=True)
        if isinstance(reading.example, str):
            raise BadRow("is plain text, with no question to reply to. Give a `prompt`, or `messages`")
        if reading.weight != 1 or reading.example.weights:
            raise BadRow("has a weight other than 0 or 1, which only `sft` obeys. Remove it, or drop it with --columns")
        return reading

    def as_trained(self, rows: Rows) -> Rows:
        return WithRoom(
            rows, rows.lengths - rows.trained, self.options.max_completion_length, self.options.replies_per_row
        )

    def sample_rows(self, ids: Ids) -> list[Row]:
        raise NotImplementedError("`check_objective` keeps `verify` from objectives that sample")

    def is_cut(self, reply: Sequence[int]) -> bool:
        return reply[-1] not in self.actor.stop_tokens


def stored(encoder: Encoder, example: Tokens | Conversation, keeps_reply: bool, extras: Extras) -> Encoded:
    """Encode the example as one row, in which only the last reply is labelled and nothing follows it."""
    if isinstance(example, Conversation):
        last = len(example.messages) - 1
        reply = example.messages[last] if keeps_reply else {"role": "assistant", "content": _STAND_IN}
        example = example._replace(messages=[*example.messages[:last], reply], replies=[last], marks={}, masks={})
    try:
        whole = encoder.one_row(example)
    except FarOver as far_over:
        return Encoded([], far_over.estimate, is_estimate=True)
    is_labelled = whole.labels != IGNORE
    if not is_labelled.any():  # a row of token ids that is all prompt
        is_labelled, whole = np.append(is_labelled, True), whole._replace(ids=np.append(whole.ids, whole.ids[-1]))
    stop = len(is_labelled) - int(is_labelled[::-1].argmax())
    if is_labelled[:stop].all():
        raise BadRow(f"has no prompt before its labelled tokens. Give the prompt's tokens the label {IGNORE}")
    start = stop - int(is_labelled[:stop][::-1].argmin())
    ids = whole.ids[:stop]
    labels = np.where(np.arange(stop) < start, IGNORE, ids).astype(np.int32)
    return encoder.within_limit(whole._replace(ids=ids, labels=labels, is_plain=False))._replace(extras=[extras])


def prompt_in(row: Row) -> Ids:
    return row.ids[: len(row) - row.trained]


def joined(prompt: Ids, reply: Sequence[int] | Ids, is_trained: bool = True) -> tuple[Ids, Ids]:
    """Return the ids and labels of a prompt with its reply. The reply's tokens are those that were sampled."""
    ids = np.concatenate([prompt, np.asarray(reply, np.int32)])
    return ids, np.where((np.arange(len(ids)) >= len(prompt)) & is_trained, ids, IGNORE).astype(np.int32)


class WithRoom(Rows):
    """Rows whose lengths count the longest replies that may be sampled, so that the run is planned for those."""

    def __init__(self, rows: Rows, prompts: Numbers, longest: int, replies: int, groups: Numbers | None = None) -> None:
        """`prompts` has the length of each row's prompt, which gets `replies` replies of up to `longest` tokens."""
        self._rows, self._prompts, self._replies, self._groups = rows, prompts, replies, groups
        self.trained = np.maximum(rows.trained, longest)
        self.lengths = prompts + self.trained

    def tokens(self, shared_once: bool = False) -> Numbers:
        return self._prompts + self._replies * self.trained if shared_once else self._replies * self.lengths

    @cached_property
    def groups(self) -> Numbers:
        return self._rows.groups if self._groups is None else self._groups

    def _read(self, at: int) -> Row:
        return self._rows[at]
