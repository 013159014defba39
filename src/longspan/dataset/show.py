"""Formats rows and their lengths for display."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from rich.text import Text
from transformers import PreTrainedTokenizerBase

from longspan.batch.row import IGNORE, Row
from longspan.dataset.rows import Numbers, Rows
from longspan.utils.text import counted, printable

_EDGE_TOKENS = 24  # tokens shown at each end of a long run of trained or untrained tokens
_EDGE_STRETCHES = 3  # such runs shown at each end of a long conversation


def marked(row: Row, tokenizer: PreTrainedTokenizerBase | None, is_whole: bool = False) -> Text:
    """Return the row with trained text in ⟦ ⟧. Unless `is_whole`, it is one line with long passages shortened."""
    if len(pair := row.documents()) == 2:
        chosen, rejected = (marked(each, tokenizer, is_whole) for each in pair)
        return Text.assemble("chosen:   ", chosen, "\nrejected: ", rejected)
    verdict = {None: "", True: "desirable: ", False: "undesirable: "}[row.is_desirable]

    def decoded(ids: Sequence[int]) -> str:
        if len(ids) > 3 * _EDGE_TOKENS and not is_whole:
            head, tail = decoded(ids[:_EDGE_TOKENS]), decoded(ids[-_EDGE_TOKENS:])
            return f"{head} … {len(ids) - 2 * _EDGE_TOKENS:,} tokens … {tail}"
        words = " ".join(map(str, ids)) if tokenizer is None else tokenizer.decode(ids)
        return printable(words if is_whole else words.replace("\n", "\\n"))

    trained = row.labels != IGNORE
    edges = np.flatnonzero(np.diff(trained)) + 1
    stretches = [
        Text(f"⟦{decoded(ids.tolist())}⟧", "green") if mask[0] else Text(decoded(ids.tolist()), "dim")
        for ids, mask in zip(np.split(row.ids, edges), np.split(trained, edges), strict=True)
    ]
    if len(stretches) > 2 * _EDGE_STRETCHES and not is_whole:
        stretches[_EDGE_STRETCHES:-_EDGE_STRETCHES] = [Text(" … ", "dim")]
    return Text(verdict) + Text().join(stretches)


def describe_lengths(rows: Rows) -> str:
    lengths = np.sort(rows.lengths)
    return (
        f"{counted(len(rows), 'row')} of {lengths[0]:,} to {lengths[-1]:,} tokens, median "
        f"{lengths[(len(rows) - 1) // 2]:,}; {rows.trained.sum():,} of {rows.tokens().sum():,} tokens labelled"
    )


def histogram(lengths: Numbers, limit: int | None) -> list[dict[str, int]]:
    """Count the lengths in bins whose edges are the powers of two and `limit`."""
    low, high = int(lengths.min()) - 1, int(lengths.max())
    inner = {2**power for power in range(high.bit_length())} | {limit or 0}
    edges = [low, *sorted(edge for edge in inner if low < edge < high), high]
    return [
        {"from": start + 1, "to": stop, "rows": int(np.count_nonzero((lengths > start) & (lengths <= stop)))}
        for start, stop in pairwise(edges)
    ]
