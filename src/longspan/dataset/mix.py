"""Repeats and mixes rows, for `--interleave_prob` and for `name#N` where N is more than the source has."""

import random
from collections.abc import Sequence

import numpy as np

from longspan.dataset.rows import Numbers, Stored
from longspan.dataset.sources.find import Name
from longspan.options.schema import DatasetOptions
from longspan.utils.errors import Refused
from longspan.utils.notices import notify
from longspan.utils.text import counted

MOST_ROWS = 10**8  # the limit after repeating, because each repeat takes some RAM


def repeated(rows: Stored, names: Sequence[Name], records: Sequence[int], seed: int) -> Stored:
    """Repeat the rows of each source whose `#N` asks for more records than it has. `records` has the sources' sizes.

    For example, `#250` on 100 records uses each record twice, and 50 random ones a third time.
    """
    parts, sources, numbers = [np.zeros(0, np.int64)], rows.sources, rows.column("record")
    for source, (name, total) in enumerate(zip(names, records, strict=True)):
        own = np.flatnonzero(sources == source)
        if not name.sample or name.sample <= total:
            parts.append(own)
            continue
        times, rest = divmod(name.sample, total)
        _check_size(times * len(own), str(name))
        once_more = np.isin(numbers[own], random.Random(seed).sample(range(total), rest))
        parts += [np.tile(own, times), own[once_more]]
        notify(f"{name.place} has {counted(total, 'row')}, and rows repeat to make {name.sample:,}.")
    return rows.where(np.concatenate(parts))


def interleaved(rows: Stored, names: Sequence[Name], options: DatasetOptions) -> Stored:
    """Mix the sources' rows at random, in the proportions of `interleave_prob`. Each source keeps its own order."""
    owns = [np.flatnonzero(rows.sources == source) for source in range(len(names))]
    if empty := [name for name, own in zip(names, owns, strict=True) if not len(own)]:
        raise Refused(f"No training row of {empty[0]} is left to mix. Leave it out of --dataset and --interleave_prob.")
    shares = np.array(options.interleave_prob) / sum(options.interleave_prob)
    totals = [len(own) / share for own, share in zip(owns, shares, strict=True)]
    total = min(totals) if options.stopping_strategy == "first_exhausted" else max(totals)
    _check_size(total, "--interleave_prob")
    counts = [max(1, round(total * share)) for share in shares]
    draw = np.random.RandomState(options.seed_of_data)  # NumPy promises that its stream never changes
    turns, mixed = draw.permutation(np.repeat(np.arange(len(names)), counts)), np.zeros(sum(counts), np.int64)
    for source, (name, own, count) in enumerate(zip(names, owns, counts, strict=True)):
        mixed[turns == source] = _drawn(own, count, draw)
        if count < len(own):
            notify(
                f"--interleave_prob leaves out {len(own) - count:,} of {counted(len(own), 'row')} of {name}. "
                "To repeat the other sources instead, add --stopping_strategy all_exhausted."
            )
        elif count > len(own):
            notify(f"--interleave_prob repeats the {counted(len(own), 'row')} of {name} to make {count:,}.")
    return rows.where(mixed)


def _drawn(own: Numbers, count: int, draw: np.random.RandomState) -> Numbers:
    times, rest = divmod(count, len(own))
    return np.concatenate([np.tile(own, times), np.sort(draw.permutation(own)[:rest])])


def _check_size(rows: float, cause: str) -> None:
    if rows > MOST_ROWS:
        raise Refused(f"{cause} would make over {MOST_ROWS:,} rows. Ask for fewer, and raise --num_train_epochs.")
