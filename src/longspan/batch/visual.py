"""An image or a video in a row: where its tokens are, what it shows, and how to get its pixels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import NDArray


@dataclass(frozen=True)
class Visual:
    """One image or video. Its pixels are read only when the vision tower needs them, since a row may have hundreds."""

    kind: Literal["image", "video"]
    digest: int  # a 63-bit hash of the content and of the processor's settings: equal digests mean equal pixels
    # From the first to the last of its placeholder tokens in the row. Separators, such as line breaks, may lie between.
    tokens: range
    # The processor's small outputs for this visual alone, such as `image_grid_thw`. Positions depend on them.
    layout: Mapping[str, NDArray[Any]]
    # Returns the processor's outputs for this visual alone, without the text's: `pixel_values` and all of `layout`.
    load: Callable[[], Mapping[str, NDArray[Any]]]
