"""A row is one training example. It may hold documents that do not attend to each other: a pack, or two replies."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longspan.batch.visual import Visual, keys_of, visuals_in

IGNORE = -100  # the label of a token that is not trained on, as in transformers


class BadRow(ValueError):
    """Says what is wrong with one row, and the remedy. The code that reads the file adds the file name and line."""


def as_payload(values: Sequence[float]) -> NDArray[np.int32] | None:
    """The inverse of `Row.values`."""
    return np.array(values, "<f4").view("<i4") if len(values) else None


@dataclass(frozen=True)
class Row:
    ids: NDArray[np.int32]
    labels: NDArray[np.int32]  # unshifted; IGNORE where nothing is trained
    place: str  # file and line
    # Only in a pack or a pair: positions, which restart at 0 with each document.
    positions: NDArray[np.int32] | None = None
    weights: NDArray[np.float32] | None = None  # each label's weight in the loss; None if all weights are 1
    is_desirable: bool | None = None  # whether the reply is marked good or bad, if the data says so
    mismatched: "Row | None" = None  # this row's prompt with another row's reply, if the objective needs that
    media_keys: NDArray[np.int64] | None = None  # used as `keys` if some tokens are placeholders, as for an image
    visuals: tuple[Visual, ...] = ()  # the row's images and videos, in the order of their tokens
    payload: NDArray[np.int32] | None = None  # what else the objective has stored with the row, such as its answers

    @property
    def keys(self) -> NDArray[np.int32] | NDArray[np.int64]:
        """What each token stands for. Rows share computation, and a cached score, only where their keys are equal.

        For text the keys are the ids. Two different images have the same placeholder ids, so they need other keys.
        """
        if self.media_keys is not None:
            return self.media_keys
        return keys_of(self.ids, self.visuals) if self.visuals else self.ids

    @property
    def values(self) -> NDArray[np.float32]:
        """The payload as numbers, for an objective that stores such: a classifier's label, or a pair's margin."""
        return np.zeros(0, np.float32) if self.payload is None else self.payload.view("<f4")

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def trained(self) -> int:
        """How many tokens count in the loss. The first token never does, because no token predicts it."""
        return int((self.labels[1:] != IGNORE).sum())

    def documents(self) -> list["Row"]:
        """Split a pack or a pair into one row per document. Any other row is returned alone."""
        if self.positions is None:
            return [self]
        edges = pairwise([*np.flatnonzero(self.positions == 0).tolist(), len(self)])
        columns = {"ids": self.ids, "labels": self.labels, "weights": self.weights, "media_keys": self.media_keys}
        given: dict[str, Any] = {name: column for name, column in columns.items() if column is not None}
        whole = partial(Row, place=self.place, payload=self.payload)
        return [
            whole(visuals=visuals_in(self.visuals, start, stop), **{key: x[start:stop] for key, x in given.items()})
            for start, stop in edges
        ]
