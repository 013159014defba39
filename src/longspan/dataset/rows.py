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
    """`lengths` and `trained` say of every row what would otherwise take reading it."""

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
        """In each row. `lengths` has only the longer of a pair, and this has both."""
        return self.lengths

    @cached_property
    def groups(self) -> Numbers:
        """Numbers from 0 that are equal for the rows which `--group_by_prefix` puts in one step."""
        return prefix_groups(self, self.lengths)

    def fingerprint(self) -> str:
        """Of the tokens, the labels and their order."""
        digest = hashlib.sha256()
        for row in self:
            digest.update(len(row).to_bytes(8, "little") + row.keys.tobytes() + row.labels.tobytes())
            digest.update(b"" if row.weights is None else row.weights.tobytes())
            digest.update(b"" if row.is_desirable is None else bytes([row.is_desirable]))
        return digest.hexdigest()


class Stored(Rows):
    def __init__(self, entries: Sequence[Entry], chosen: Numbers | None = None) -> None:
        """`chosen` are numbers among all rows of all entries."""
        self._entries, self._firsts = entries, np.cumsum([0, *(len(entry.index) for entry in entries)])
        self._chosen = np.arange(self._firsts[-1]) if chosen is None else chosen
        chosen_lengths, self.trained = self.column("chosen"), self.column("trained")
        self.lengths = np.maximum(chosen_lengths, self.column("length") - chosen_lengths)

    def tokens(self, shared_once: bool = False) -> Numbers:
        return self.column("length") - shared_once * self.column("shared")

    def column(self, name: str) -> Numbers:
        return np.concatenate([np.zeros(0, np.int64), *(entry.index[name] for entry in self._entries)])[self._chosen]

    def where(self, mask: NDArray[np.bool_] | Numbers) -> "Stored":
        """The rows that a mask keeps, or that numbers name, which may repeat."""
        rows = Stored(self._entries, self._chosen[mask])
        if "beginnings" in vars(self):  # which take a pass over all rows to find
            rows.beginnings = self.beginnings[mask]
        return rows

    def once_each(self) -> "Stored":
        return Stored(self._entries, np.unique(self._chosen))

    @property
    def sources(self) -> Numbers:
        """The number of each row's entry."""
        return np.searchsorted(self._firsts, self._chosen, "right") - 1

    @property
    def records(self) -> Numbers:
        """Numbers from 0, in the files' order, that are equal for the rows which one record has given."""
        return np.unique(self.sources * 2**32 + self.column("record"), return_inverse=True)[1]

    @cached_property
    def beginnings(self) -> Numbers:
        """Numbers that are equal for rows with a long beginning in common."""
        distinct = self.once_each()
        return prefix_groups(distinct, distinct.lengths)[np.searchsorted(distinct._chosen, self._chosen)]

    @cached_property
    def groups(self) -> Numbers:
        """A row's repeats are in other groups than itself, or one step would have them all."""
        order, repeat = np.argsort(self._chosen, kind="stable"), np.zeros(len(self), np.int64)
        repeat[order] = np.arange(len(self)) - np.searchsorted(self._chosen[order], self._chosen[order])
        return np.unique(repeat * 2**32 + self.beginnings, return_inverse=True)[1]

    @property
    def untokenised(self) -> NDArray[np.bool_]:
        """The rows that have only a place and an estimated length."""
        return self.column("offset") == UNTOKENISED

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
    """Rows put together into packs of up to `limit` tokens: the longest first, each into the fullest pack with room."""

    def __init__(self, rows: Rows, limit: int, grouped: bool = False) -> None:
        """If `grouped`, a group's rows come one after another, where its longest would."""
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
        """A pack is in the group of its longest row."""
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
        return Row(np.concatenate([row.ids for row in rows]), labels, place, positions, weights)


def best_fit(sizes: Numbers, limit: int) -> Numbers:
    """The number of a bin for each size in turn: the fullest that has room, or else a new one."""
    bins, count = np.zeros(len(sizes), np.int64), 0
    with_room: dict[int, list[int]] = {}
    rooms: list[int] = []  # the keys, sorted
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
