"""A row is one training example, or several that do not see each other: a pack, or a chosen and a rejected reply."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray


class BadRow(ValueError):
    """What is wrong with one row, and the remedy. Whoever reads the file adds the place."""


@dataclass(frozen=True)
class Row:
    ids: NDArray[np.int32]
    labels: NDArray[np.int32]  # unshifted; IGNORE where nothing is trained
    place: str  # file and line
    positions: NDArray[np.int32] | None = None  # of a pack: they begin anew with each document
    weights: NDArray[np.float32] | None = None  # of each label, if some do not count once
    is_desirable: bool | None = None  # for KTO
    mismatched: "Row | None" = None  # for KTO: its prompt with another row's reply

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
        weights = self.weights
        return [
            Row(self.ids[x], self.labels[x], self.place, None, None if weights is None else weights[x]) for x in parts
        ]


IGNORE = -100  # the label of a token that is not trained on, as in transformers
