"""A run's rows, which stay on disk until a step needs them."""

import hashlib
from abc import abstractmethod
from bisect import bisect_left, insort
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longspan.batch.row import IGNORE, Row
from longspan.dataset.cache import UNTOKENISED, Entry
from longspan.dataset.sharing.groups import prefix_groups
from longspan.utils.text import some

Numbers = NDArray[np.int64]


class Rows(Sequence[Row]):
    """A sequence of rows. `lengths` and `trained` give each row's token and label count without reading the row."""

    lengths: Numbers
    trained: Numbers

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, at: Any) -> Any:
        return (
            [self._read(x) for x in range(len(self))[at]] if isinstance(at, slice) else self._read(range(len(self))[at])
        )

    @abstractmethod
    def _read(self, at: int) -> Row: ...

    def tokens(self, shared_once: bool = False) -> Numbers:
        """Return each row's token count. For a preference pair this counts both sequences, and `lengths` the longer.

        With `shared_once`, the prefix that the two sequences share counts once.
        """
        return self.lengths

    @cached_property
    def groups(self) -> Numbers:
        """A group number for each row, from 0. `--group_by_prefix` puts the rows of a group in the same step."""
        return prefix_groups(self, self.lengths)

    def fingerprint(self) -> str:
        """Return a hash of all rows' tokens, labels and weights, and of their order."""
        digest = hashlib.sha256()
        for row in self:
            digest.update(len(row).to_bytes(8, "little") + row.keys.tobytes() + row.labels.tobytes())
            digest.update(b"" if row.weights is None else row.weights.tobytes())
            digest.update(b"" if row.is_desirable is None else bytes([row.is_desirable]))
            digest.update(b"" if row.payload is None else row.payload.tobytes())
        return digest.hexdigest()


class Stored(Rows):
    """Rows that are read from the token cache."""

    def __init__(self, entries: Sequence[Entry], chosen: Numbers | None = None) -> None:
        """`chosen` selects rows by their index among the rows of all `entries` together. None selects all."""
        self._entries, self._firsts = entries, np.cumsum([0, *(len(entry.index) for entry in entries)])
        self._chosen = np.arange(self._firsts[-1]) if chosen is None else chosen
        chosen_lengths, self.trained = self.column("chosen"), self.column("trained")
        self.lengths = np.maximum(chosen_lengths, self.column("length") - chosen_lengths)

    def tokens(self, shared_once: bool = False) -> Numbers:
        return self.column("length") - shared_once * self.column("shared")

    def column(self, name: str) -> Numbers:
        return np.concatenate([np.zeros(0, np.int64), *(entry.index[name] for entry in self._entries)])[self._chosen]

    def where(self, mask: NDArray[np.bool_] | Numbers) -> "Stored":
        """Select rows by a boolean mask or by indices. An index may repeat."""
        rows = Stored(self._entries, self._chosen[mask])
        if "beginnings" in vars(self):  # reuse them, since finding them takes a pass over all rows
            rows.beginnings = self.beginnings[mask]
        return rows

    def once_each(self) -> "Stored":
        return Stored(self._entries, np.unique(self._chosen))

    @property
    def sources(self) -> Numbers:
        """For each row, the index of the source (the cache entry) that it came from."""
        return np.searchsorted(self._firsts, self._chosen, "right") - 1

    @property
    def records(self) -> Numbers:
        """For each row, the number of the record that it came from. Records are numbered from 0 in file order."""
        return np.unique(self.sources * 2**32 + self.column("record"), return_inverse=True)[1]

    @cached_property
    def beginnings(self) -> Numbers:
        """A number for each row, which is equal for rows that share a long prefix."""
        distinct = self.once_each()
        return prefix_groups(distinct, distinct.lengths)[np.searchsorted(distinct._chosen, self._chosen)]

    @cached_property
    def groups(self) -> Numbers:
        """Like `beginnings`, but each repeat of a row is in another group, or all its repeats would share one step."""
        order, repeat = np.argsort(self._chosen, kind="stable"), np.zeros(len(self), np.int64)
        repeat[order] = np.arange(len(self)) - np.searchsorted(self._chosen[order], self._chosen[order])
        return np.unique(repeat * 2**32 + self.beginnings, return_inverse=True)[1]

    @property
    def untokenised(self) -> NDArray[np.bool_]:
        """A mask of the rows that were too long to tokenise. They have only an origin and an estimated length."""
        return self.column("offset") == UNTOKENISED

    @property
    def has_visuals(self) -> NDArray[np.bool_]:
        return self.column("visuals_offset") != UNTOKENISED

    def place(self, at: int) -> str:
        entry, row = self._locate(at)
        return entry.place(row)

    def _read(self, at: int) -> Row:
        entry, row = self._locate(at)
        return entry.row(row)

    def _locate(self, at: int) -> tuple[Entry, int]:
        entry = int(np.searchsorted(self._firsts, self._chosen[at], "right")) - 1
        return self._entries[entry], int(self._chosen[at] - self._firsts[entry])


class Packed(Rows):
    """Rows joined into packs of up to `limit` tokens. The longest go first, each into the fullest pack with room."""

    def __init__(self, rows: Rows, limit: int, grouped: bool = False) -> None:
        """With `grouped`, rows that share a prefix are packed one after another, when the longest has its turn."""
        order = np.argsort(-rows.lengths, kind="stable")
        if grouped:
            firsts = np.unique(rows.groups[order], return_index=True)[1]
            order = order[np.argsort(firsts[rows.groups[order]], kind="stable")]
        packs = np.zeros(len(rows), np.int64)
        packs[order] = best_fit(rows.lengths[order], limit)
        count = int(packs.max(initial=-1)) + 1
        self._rows, self._order = rows, np.argsort(packs, kind="stable")
        self._edges = np.searchsorted(packs[self._order], np.arange(count + 1))
        self.lengths, self.trained = (
            np.bincount(packs, x, count).astype(np.int64) for x in (rows.lengths, rows.trained)
        )

    @cached_property
    def groups(self) -> Numbers:
        """A pack belongs to the prefix group of its longest row."""
        rows = np.split(self._order, self._edges[1:-1])
        longest = [each[self._rows.lengths[each].argmax()] for each in rows]
        return np.unique(self._rows.groups[longest], return_inverse=True)[1]

    def _read(self, at: int) -> Row:
        rows = [self._rows[x] for x in self._order[self._edges[at] : self._edges[at + 1]]]
        positions = np.concatenate([np.arange(len(row), dtype=np.int32) for row in rows])
        labels = np.concatenate([row.labels for row in rows])
        labels[positions == 0] = IGNORE  # or one document's last token would learn to predict the next one's first
        place = some([row.place for row in rows], 3)
        weights = None
        if any(row.weights is not None for row in rows):
            weights = np.concatenate([np.ones(len(x), np.float32) if x.weights is None else x.weights for x in rows])
        starts = np.flatnonzero(positions == 0).tolist()
        visuals = tuple(
            visual.shifted(start) for row, start in zip(rows, starts, strict=True) for visual in row.visuals
        )
        return Row(np.concatenate([row.ids for row in rows]), labels, place, positions, weights, visuals=visuals)


def best_fit(sizes: Numbers, limit: int) -> Numbers:
    """Best-fit bin packing: return a bin number for each size, the fullest bin with room or else a new bin."""
    bins, count = np.zeros(len(sizes), np.int64), 0
    with_room: dict[int, list[int]] = {}
    rooms: list[int] = []  # the keys of `with_room`, sorted
    for at, size in enumerate(map(int, sizes)):
        if (fitting := bisect_left(rooms, size)) < len(rooms):
            bins[at] = with_room[room := rooms[fitting]].pop()
            if not with_room[room]:
                del with_room[room], rooms[fitting]
        else:
            bins[at], room, count = count, limit, count + 1
        if room - size not in with_room:
            insort(rooms, room - size)
        with_room.setdefault(room - size, []).append(int(bins[at]))
    return bins
