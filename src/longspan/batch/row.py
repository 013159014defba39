"""A row is one training example, or several that do not see each other: a pack, or a chosen and a rejected reply."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

IGNORE = -100  # the label of a token that is not trained on, as in transformers


class BadRow(ValueError):
    """What is wrong with one row, and the remedy. Whoever reads the file adds the place."""


@dataclass(frozen=True)
class Row:
    ids: NDArray[np.int32]
    labels: NDArray[np.int32]  # unshifted; IGNORE where nothing is trained
    place: str  # file and line
    positions: NDArray[np.int32] | None = None  # of a pack: they begin anew with each document
    weights: NDArray[np.float32] | None = None  # of each label, if some do not count once
    is_desirable: bool | None = None  # for a reply that is marked good or bad
    mismatched: "Row | None" = None  # for such a row: its prompt with another row's reply
    media_keys: NDArray[np.int64] | None = None  # in place of `ids` in `keys`, if some tokens are placeholders

    @property
    def keys(self) -> NDArray[np.int32] | NDArray[np.int64]:
        """What each token stands for. Rows share computation, and a cached score, only where their keys are equal.

        For text the keys are the ids. Two different images have the same placeholder ids, so they need other keys.
        """
        return self.ids if self.media_keys is None else self.media_keys

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def trained(self) -> int:
        """How many tokens count in the loss. Nothing predicts the first."""
        return int((self.labels[1:] != IGNORE).sum())

    def documents(self) -> list["Row"]:
        """The rows of a pack or a pair, or else itself."""
        if self.positions is None:
            return [self]
        parts = (slice(*edges) for edges in pairwise([*np.flatnonzero(self.positions == 0), len(self)]))
        columns = {"ids": self.ids, "labels": self.labels, "weights": self.weights, "media_keys": self.media_keys}
        given: dict[str, Any] = {name: column for name, column in columns.items() if column is not None}
        return [Row(place=self.place, **{name: column[part] for name, column in given.items()}) for part in parts]
