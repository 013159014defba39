"""Formats rows and their lengths for display."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from rich.text import Text
from transformers import PreTrainedTokenizerBase

from longspan.batch.row import IGNORE, Row
from longspan.batch.visual import Visual
from longspan.dataset.rows import Numbers, Rows
from longspan.dataset.visuals.vision import pixels_of
from longspan.utils.text import counted, printable

_EDGE_TOKENS = 24  # tokens shown at each end of a long run of trained or untrained tokens
_EDGE_STRETCHES = 3  # such runs shown at each end of a long conversation
_PREVIEWS = 4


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

    def stretch(start: int, stop: int) -> Text:
        text, done = "", start
        inside = [visual for visual in row.visuals if start <= visual.tokens.start < stop]
        for at, visual in enumerate(inside):
            if is_whole or at in (0, len(inside) - 1):
                text += decoded(row.ids[done : visual.tokens.start].tolist())
                text += printable(f"[{pixels_of(visual).media.name}: {len(visual.tokens):,} tokens]")
            elif at == 1:
                text += f" … {len(inside) - 2:,} more … "
            done = visual.tokens.stop
        text += decoded(row.ids[done:stop].tolist())
        return Text(f"⟦{text}⟧", "green") if trained[start] else Text(text, "dim")

    trained = row.labels != IGNORE
    stretches = [stretch(*edges) for edges in pairwise([0, *(np.flatnonzero(np.diff(trained)) + 1), len(row)])]
    if len(stretches) > 2 * _EDGE_STRETCHES and not is_whole:
        stretches[_EDGE_STRETCHES:-_EDGE_STRETCHES] = [Text(" … ", "dim")]
    return Text(verdict) + Text().join(stretches)


def describe_lengths(rows: Rows) -> str:
    lengths = np.sort(rows.lengths)
    return (
        f"{counted(len(rows), 'row')} of {lengths[0]:,} to {lengths[-1]:,} tokens, median "
        f"{lengths[(len(rows) - 1) // 2]:,}; {rows.trained.sum():,} of {rows.tokens().sum():,} tokens labelled"
    )


def describe_visuals(visuals: Sequence[Visual]) -> str:
    said = []
    for kind in sorted({visual.kind for visual in visuals}):
        sizes = list({x.digest: len(x.tokens) for x in visuals if x.kind == kind}.values())
        each = f"{min(sizes):,} to {max(sizes):,}" if min(sizes) < max(sizes) else f"{sizes[0]:,}"
        said.append(f"{counted(len(sizes), kind)} of {each} tokens")
    return "; ".join(said)


def previews(row: Row) -> dict[str, Any]:
    """Count the row's images, and give the name, the number of tokens and a thumbnail of the first few."""
    visuals = row.documents()[0].visuals
    first = ((pixels_of(visual), len(visual.tokens)) for visual in visuals[:_PREVIEWS])
    images = [{**pixels.vision.preview(pixels.media), "tokens": tokens} for pixels, tokens in first]
    return {"images": images, "image_count": len(visuals)}


def histogram(lengths: Numbers, limit: int | None) -> list[dict[str, int]]:
    """Count the lengths in bins whose edges are the powers of two and `limit`."""
    low, high = int(lengths.min()) - 1, int(lengths.max())
    inner = {2**power for power in range(high.bit_length())} | {limit or 0}
    edges = [low, *sorted(edge for edge in inner if low < edge < high), high]
    return [
        {"from": start + 1, "to": stop, "rows": int(np.count_nonzero((lengths > start) & (lengths <= stop)))}
        for start, stop in pairwise(edges)
    ]
