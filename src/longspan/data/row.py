"""A row is one training example, or with packing several that do not see each other."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from longspan.labels import IGNORE


class BadRow(ValueError):
    """What is wrong with one row, and the remedy. Whoever reads the file adds the place."""


class Correction(str):
    """A note that is kept back until it is needed: release 0.1.0 read such a row otherwise, so its runs will differ."""


@dataclass(frozen=True)
class Row:
    ids: NDArray[np.int32]
    labels: NDArray[np.int32]  # unshifted; IGNORE where nothing is trained
    place: str  # file and line
    positions: NDArray[np.int32] | None = None  # of a pack: they begin anew with each document

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def trained(self) -> int:
        """How many tokens count in the loss. Nothing predicts the first."""
        return int((self.labels[1:] != IGNORE).sum())

    def documents(self) -> list["Row"]:
        """The rows of a pack, or else itself."""
        if self.positions is None:
            return [self]
        edges = np.flatnonzero(self.positions == 0)[1:]
        return [
            Row(x, y, self.place) for x, y in zip(np.split(self.ids, edges), np.split(self.labels, edges), strict=True)
        ]
