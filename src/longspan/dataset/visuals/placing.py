"""Finds the images and videos among a row's tokens.

The row was tokenised with each run of placeholder tokens written only once. Here the runs get their full length.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longspan.batch.row import BadRow
from longspan.batch.visual import Kind, Visual
from longspan.dataset.tokens import TextTokens
from longspan.dataset.visuals.media import Media
from longspan.dataset.visuals.vision import Vision


class Placed:
    """Arguments count the tokens as `tokens` has them, and results count them with the runs at full length."""

    def __init__(self, vision: Vision, media: Sequence[Media], tokens: TextTokens) -> None:
        self._media, self._tokens, self._expansions = media, tokens, vision.expansions(media)
        holders = np.flatnonzero(np.isin(tokens.ids, list(vision.placeholders.values())))
        if len(holders) != len(runs := [run for expansion in self._expansions for run in expansion.runs]):
            raise BadRow("has one of the model's own marks for a picture in its text. Remove it")
        self._repeats = np.ones(len(tokens.ids), np.int64)
        self._repeats[holders] = runs
        self._starts = np.append(0, self._repeats.cumsum())
        ends = accumulate(len(expansion.runs) for expansion in self._expansions)
        self.visuals = tuple(
            vision.visual(each, x.layout, self._full(holders[end - len(x.runs)], holders[end - 1] + 1))
            for each, x, end in zip(media, self._expansions, ends, strict=True)
        )

    def repeated(self, column: NDArray[Any]) -> NDArray[Any]:
        return column.repeat(self._repeats)

    def boundaries(self, text: str, frame: Callable[[Kind], tuple[str, str] | None]) -> Callable[[int], bool]:
        """Return the test of whether a cut may fall before a token, which it may not inside a visual.

        `frame` gives the text that the chat template writes before and after a visual. That counts as inside too.
        """
        is_inside, stop = np.zeros(self._starts[-1] + 1, bool), 0
        for media, expansion in zip(self._media, self._expansions, strict=True):
            start, (before, after) = text.index(expansion.text, stop), frame(media.kind) or ("", "")
            stop = start + len(expansion.text)
            start -= len(before) * text.endswith(before, 0, start)
            stop += len(after) * text.startswith(after, stop)
            inside = text[start:stop]  # Gemma's line breaks around an image share their tokens with the next image's
            own = self._tokens.touching((stop - len(inside.lstrip()), start + len(inside.rstrip())))
            is_inside[self._starts[own.start] + 1 : self._starts[own.stop]] = True
        return lambda at: not is_inside[at] and self._tokens.is_boundary(int(self._starts.searchsorted(at)))

    def stretches(self, short: Iterable[range], is_boundary: Callable[[int], bool]) -> list[range]:
        """Return the ranges that may be cut, narrowed so that none begins or ends inside a visual."""
        found = []
        for stretch in (self._full(each.start, each.stop) for each in short if each):
            edges = range(stretch.start, stretch.stop + 1)
            found.append(range(next(filter(is_boundary, edges), 0), next(filter(is_boundary, edges[::-1]), 0)))
        return found

    def _full(self, start: int, stop: int) -> range:
        return range(int(self._starts[start]), int(self._starts[stop]))


def kept_visuals(visuals: Sequence[Visual], kept: NDArray[np.bool_] | slice) -> tuple[Visual, ...]:
    """Return the visuals that a cut leaves, at their new positions. `kept` marks the tokens that it leaves."""
    if not visuals or isinstance(kept, slice):
        return tuple(visuals)
    removed = (~kept).cumsum()
    if not (left := tuple(x.shifted(-int(removed[x.tokens.start])) for x in visuals if kept[x.tokens.start])):
        raise BadRow(
            "would be cut to max_length by removing all its images. Raise --max_length, lower --max_pixels, or use "
            "--truncation_strategy delete"
        )
    return left
