"""An image or a video in a row: where its tokens are, what it shows, and how to get its pixels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Kind = Literal["image", "video"]


@dataclass(frozen=True)
class Visual:
    """One image or video. Its pixels are read only when the vision tower needs them, since a row may have hundreds."""

    kind: Kind
    digest: int  # a 63-bit hash of the content and of the processor's settings: equal digests mean equal pixels
    # From the first to the last of its placeholder tokens in the row. Separators, such as line breaks, may lie between.
    tokens: range
    # The processor's small outputs for this visual alone, such as `image_grid_thw`. Positions depend on them.
    layout: Mapping[str, NDArray[Any]]
    # Returns the processor's outputs for this visual alone, without the text's: `pixel_values` and all of `layout`.
    load: Callable[[], Mapping[str, Any]]

    def shifted(self, by: int) -> "Visual":
        """The same visual, `by` tokens later in its row."""
        return replace(self, tokens=range(self.tokens.start + by, self.tokens.stop + by))


def keys_of(ids: Sequence[int] | NDArray[np.integer[Any]], visuals: Sequence[Visual]) -> NDArray[np.int64]:
    """Return `ids` with each visual's tokens replaced by negative numbers that depend on its content.

    Two rows then have a common prefix of keys only as far as their text and their pixels are the same.
    """
    keys = np.array(ids, np.int64)
    for visual in visuals:
        keys[visual.tokens.start : visual.tokens.stop] ^= ~visual.digest
    return keys


def visuals_in(visuals: Sequence[Visual], start: int, stop: int) -> tuple[Visual, ...]:
    """The visuals of a row's tokens from `start` to `stop`, counted from `start`."""
    return tuple(visual.shifted(-start) for visual in visuals if start <= visual.tokens.start < stop)
