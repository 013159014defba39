"""The token types and positions that come with the pixels in a call of a prepared model."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from longspan.batch.visual import Visual, visuals_in
from longspan.engine.hf.vision import TYPE_ARGUMENTS, has_grid_positions, sees_both_ways, types_argument
from longspan.engine.tiled.stream import Stream
from longspan.engine.vision.layout import VisualRow, token_types
from longspan.utils.errors import Refused


class VisualCall(NamedTuple):
    """A padded batch with images or videos. Its tokens are numbered as in the flattened batch."""

    ids: Tensor
    visuals: Sequence[Visual]
    text_positions: Tensor | None  # the caller's positions along the row, which also say where documents begin
    grid: Tensor | None  # the caller's positions for time, height and width: [axes, tokens]

    @classmethod
    def take(
        cls, model: PreTrainedModel, visuals: Sequence[Visual], ids: Tensor, positions: Any, arguments: dict[str, Any]
    ) -> "VisualCall":
        """Remove the token types from `arguments`. The engine derives its own, so those that matter must agree."""
        flat, given = ids.flatten().cpu(), {name: arguments.pop(name, None) for name in TYPE_ARGUMENTS}
        if sees_both_ways(model) or (has_grid_positions(model) and positions is None):
            for name, types in types_argument(model, token_types(model, flat, visuals)).items():
                if given[name] is None or not torch.equal(given[name].flatten().cpu().long(), types):
                    raise Refused(
                        f"This model needs `{name}` with its images: 1 at an image's placeholders, 2 at a video's and "
                        "0 elsewhere. Pass the processor's whole output."
                    )
        if not (has_grid_positions(model) and isinstance(positions, Tensor)):
            return cls(flat, visuals, positions, None)
        # As in the stock model, one row of positions serves for every axis, and a fourth row comes before the axes.
        each = (positions if positions.ndim == 3 else positions.expand(3, *ids.shape)).cpu().expand(-1, *ids.shape)
        text = positions if positions.ndim < 3 else each[0] if len(each) == 4 else None
        return cls(flat, visuals, text, each[-3:].flatten(1))

    def rows(self, stream: Stream) -> list[VisualRow]:
        """Return a row for each document of `stream`, which is this batch without its padding."""
        places, visuals = stream.places.tolist(), []
        for visual in self.visuals:
            start = bisect_left(places, visual.tokens.start)
            if places[start : start + len(visual.tokens)] == list(visual.tokens):
                visuals.append(replace(visual, tokens=range(start, start + len(visual.tokens))))
        rows = []
        for start, stop in pairwise([*stream.origins, len(stream)]):
            own, shown = stream.places[start:stop], visuals_in(visuals, start, stop)
            shown = tuple(visual for visual in shown if visual.tokens.stop <= len(own))
            rows.append(VisualRow(self.ids[own], shown, None if self.grid is None else self.grid[:, own]))
        if sum(len(row.visuals) for row in rows) < len(self.visuals):
            raise Refused(
                "An image's tokens are hidden by attention_mask, or divided between two rows or packed documents. "
                "Keep each image whole, in one document."
            )
        return rows
