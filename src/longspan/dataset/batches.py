"""Which rows each step trains on, and how rows become a batch."""

import heapq
import math
from collections.abc import Callable, Sequence

import numpy as np

from longspan.batch.row import Row
from longspan.dataset.rows import Numbers, Rows, best_fit
from longspan.options.schema import SamplerOptions

_PART_ROWS, _PART_TOKENS = 1024, 2**25


class Steps:
    """Chooses the rows of each optimizer step.

    The choice depends only on the seed and the step's number, so a resumed run needs no saved position in the data. An
    epoch's last step may be short; no row is dropped.
    """

    def __init__(self, rows: Rows, options: SamplerOptions, size: int | None = None) -> None:
        """`size` is the number of rows in a step, summed over all data-parallel groups."""
        self._rows, self._options = rows, options
        self.size = size or options.rows_per_step
        self.per_epoch = math.ceil(len(rows) / self.size)
        self.total = options.max_steps or math.ceil(round(options.num_train_epochs * self.per_epoch, 6)) or 1
        self._epoch, self._order = -1, np.arange(len(rows))

    def rows(self, step: int) -> list[Row]:
        """Return the rows of a step. Steps are counted from 0."""
        return [self._rows[at] for at in self.numbers(step)]

    def used_from(self, step: int) -> Numbers:
        """Return the indices of the rows that the run will still train on after `step` finished steps."""
        # Two epochs' steps always include one whole epoch.
        steps = range(step, min(self.total, step + 2 * self.per_epoch))
        return np.unique(np.concatenate([np.zeros(0, np.int64), *map(self.numbers, steps)]))

    def numbers(self, step: int) -> Numbers:
        """Return the indices of the rows of a step. Steps are counted from 0."""
        epoch, index = divmod(step, self.per_epoch)
        if epoch != self._epoch:
            # NumPy promises that RandomState's stream never changes.
            draw = np.random.RandomState([self._options.seed_of_data, epoch % 2**32])
            shuffled = draw.permutation if self._options.dataset_shuffle else np.arange
            self._order, self._epoch = shuffled(len(self._rows)), epoch
            if self._options.group_by_prefix is True:
                self._order = _in_groups(self._order, self._rows.groups, self.size, shuffled)
        return self._order[index * self.size : (index + 1) * self.size]

    def tokens(self, step: int) -> int:
        """Count the tokens in the first `step` steps."""
        epoch, index = divmod(step, self.per_epoch)
        lengths = self._rows.tokens()
        return epoch * int(lengths.sum()) + sum(int(lengths[self.numbers(x)].sum()) for x in range(step - index, step))

    def epoch(self, step: int) -> float:
        """Return how many epochs are done after `step` steps, such as 1.5."""
        epoch, index = divmod(step, self.per_epoch)
        return epoch + index * self.size / len(self._rows)


def _in_groups(order: Numbers, groups: Numbers, size: int, shuffled: Callable[[int], Numbers]) -> Numbers:
    """Reorder an epoch's rows so that rows with a shared prefix (a group) fall in the same step where possible.

    A group with more than `size` rows is first cut into pieces of `size` rows.
    """
    ranks = shuffled(int(groups.max()) + 1)[groups[order]]
    order, ranks = order[np.argsort(ranks, kind="stable")], np.sort(ranks)
    begins = (np.arange(len(order)) - np.searchsorted(ranks, ranks)) % size == 0
    pieces = begins.cumsum() - 1
    steps = best_fit(np.bincount(pieces), size)[pieces]
    # The steps that are not full go last, and their rows are divided again into steps of `size`.
    order = order[np.lexsort((steps, np.bincount(steps)[steps] < size))]
    whole = len(order) // size
    return np.concatenate([order[: whole * size].reshape(whole, size)[shuffled(whole)].ravel(), order[whole * size :]])


def in_parts(rows: Rows, least: int) -> list[Numbers]:
    """Divide the rows' indices into parts that fit in RAM, with rows that share a prefix next to each other.

    This is for passes over the data in which order does not matter. A part has at least `least` rows, except the last.
    """
    size = max(least, min(_PART_ROWS, _PART_TOKENS // int(rows.lengths.max(initial=1))))
    order = np.argsort(rows.groups, kind="stable")
    return [order[start : start + size] for start in range(0, len(rows), size)]


def largest_batch(rows: Rows, size: int, shared_once: bool = False) -> int:
    """Return the most tokens that a batch of `size` rows can have.

    With `shared_once`, the prompt of a preference pair counts once, and not once for each reply.
    """
    return int(np.sort(rows.tokens(shared_once))[-size:].sum())


def deal(rows: Sequence[Row], groups: int) -> list[Sequence[Row]]:
    """Divide rows among the data-parallel groups: longest first, each to the group with the fewest tokens so far."""
    if groups == 1:
        return [rows]
    hands: list[list[Row]] = [[] for _ in range(groups)]
    loads = [(0, group) for group in range(groups)]
    for row in sorted(rows, key=lambda row: len(row) if row.trained else 0, reverse=True):
        tokens, group = loads[0]
        hands[group].append(row)
        heapq.heapreplace(loads, (tokens + len(row), group))
    return list(hands)


def split(rows: Sequence[Row], size: int) -> list[Sequence[Row]]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]
