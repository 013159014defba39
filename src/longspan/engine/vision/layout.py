"""Which tokens of a stream show which image or video, and the token types and positions that follow from that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from longspan.batch.visual import Kind, Visual
from longspan.engine.hf.vision import TOKEN_TYPES, grid_positions, has_grid_positions, placeholder_id, sees_both_ways
from longspan.utils.errors import Refused


class VisualRow(NamedTuple):
    """One document of a call that has visuals. Tensors are on the CPU."""

    ids: Tensor
    visuals: Sequence[Visual]
    positions: Tensor | None = None  # [axes, tokens], if the caller has chosen them


@dataclass(frozen=True)
class VisualLayout:
    """The visuals of a stream. Tensors have one entry for each token of the stream, and are on the CPU."""

    visuals: Sequence[Visual]  # each distinct one once
    counts: Sequence[int]  # how many placeholders each has
    sources: Tensor  # the index in `visuals` of what a token shows, or -1 for text
    offsets: Tensor  # which of that visual's placeholders the token is
    types: Tensor
    positions: Tensor  # [axes, tokens] or [tokens]
    both_ways: Sequence[range]  # runs of tokens that attend to each other in both directions, in some layers

    @classmethod
    def of(
        cls,
        model: PreTrainedModel,
        rows: Sequence[tuple[VisualRow, Tensor]],
        positions: Tensor,
        generates: bool = False,
    ) -> "VisualLayout":
        """`rows` pairs each row with its tokens' indices in the stream, and `positions` are the stream's as text."""
        from longspan.engine.selfcheck.images import check_visuals  # the check runs the engine, which imports this file

        for kind in sorted({visual.kind for row, _ in rows for visual in row.visuals}):
            check_visuals(model, kind, generates)
        sources, offsets, types = (torch.full_like(positions, x, dtype=torch.long) for x in (-1, 0, 0))
        distinct: dict[tuple[Kind, int, int], tuple[int, Visual]] = {}
        grids, positions = _GridPositions(model), positions.clone()
        for row, numbers in rows:
            for visual in row.visuals:
                own = numbers[_placeholders(model, row.ids, visual)]
                number, _ = distinct.setdefault((visual.kind, visual.digest, len(own)), (len(distinct), visual))
                sources[own], types[own] = number, TOKEN_TYPES[visual.kind]
                offsets[own] = torch.arange(len(own), device="cpu")
            if (found := grids.of(row)) is not None:
                if found.ndim > positions.ndim:
                    positions = positions.repeat(len(found), 1)
                positions[..., numbers] = found.to(positions.dtype)
            if sees_both_ways(model):
                _check_apart(row.visuals)
        return cls(
            visuals=[visual for _, visual in distinct.values()],
            counts=[count for *_, count in distinct],
            sources=sources,
            offsets=offsets,
            types=types,
            positions=positions,
            both_ways=_runs(types > 0, offsets) if sees_both_ways(model) else [],
        )

    @classmethod
    def of_prompt(cls, model: PreTrainedModel, ids: Sequence[int], visuals: Sequence[Visual]) -> "VisualLayout":
        numbers = torch.arange(len(ids), device="cpu")
        return cls.of(model, [(VisualRow(torch.tensor(ids, device="cpu"), visuals), numbers)], numbers, generates=True)

    @property
    def last_position(self) -> int:
        return int(self.positions.max())

    def filled(self, length: int) -> "VisualLayout":
        """Return the layout with text added, up to `length` tokens."""
        more = 0, length - len(self.sources)
        sources, types, positions = pad(self.sources, more, value=-1), pad(self.types, more), pad(self.positions, more)
        return replace(self, sources=sources, types=types, positions=positions)


def token_types(model: PreTrainedModel, ids: Tensor, visuals: Sequence[Visual]) -> Tensor:
    """Each token's type, as a processor gives them: see `TOKEN_TYPES`."""
    types = torch.zeros_like(ids, dtype=torch.long)
    for visual in visuals:
        types[_placeholders(model, ids, visual)] = TOKEN_TYPES[visual.kind]
    return types


class _GridPositions:
    """Asks the model for rows' positions. That is slow, so rows with the same visuals in the same places ask once."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._known: dict[tuple[tuple[int, range], ...], Tensor] = {}

    def of(self, row: VisualRow) -> Tensor | None:
        if row.positions is not None or not has_grid_positions(self._model):
            return row.positions
        if not row.visuals:  # it counts from 0 whatever its padding, like a row with which it may share a prefix
            return torch.arange(len(row.ids), device="cpu")
        stop, key = row.visuals[-1].tokens.stop, tuple((x.digest, x.tokens) for x in row.visuals)
        if key not in self._known:
            ids = torch.cat([row.ids[:stop].long(), row.ids.new_zeros(1, dtype=torch.long)])  # and one token of text
            types, layouts = token_types(self._model, ids, row.visuals), [x.layout for x in row.visuals]
            try:
                self._known[key] = grid_positions(self._model, ids, types, layouts)
            except (RuntimeError, StopIteration, TypeError) as error:
                raise Refused(
                    "A row's placeholder tokens do not fit the grids of its images, so they have no positions. Make "
                    "the tokens and the pixels in one call of the model's own processor, and cut no image's tokens."
                ) from error
        known = self._known[key]
        return torch.cat([known[:, :-1], known[:, -1:] + torch.arange(len(row.ids) - stop, device="cpu")], 1)


def _placeholders(model: PreTrainedModel, ids: Tensor, visual: Visual) -> Tensor:
    tokens, wanted = visual.tokens, placeholder_id(model.config, visual.kind)
    found = (ids[tokens.start : tokens.stop] == wanted).nonzero().flatten() + tokens.start
    if not len(found) or tokens.stop > len(ids):
        raise Refused(f"A row's {visual.kind} is cut, or its tokens are not the model's placeholder, {wanted}.")
    return found


def _check_apart(visuals: Sequence[Visual]) -> None:
    if any(one.tokens.stop == other.tokens.start for one, other in pairwise(visuals)):
        raise Refused(
            "Two images have no token between them, so this model would let the first see the second. "
            "Keep the tokens that the processor puts around each image."
        )


def _runs(is_visual: Tensor, offsets: Tensor) -> list[range]:
    """The runs of consecutive placeholders that belong to one visual."""
    goes_on = torch.cat([is_visual[:-1] & is_visual[1:] & (offsets.diff() == 1), is_visual.new_zeros(1)])
    starts, lasts = ((is_visual & ~x).nonzero().flatten().tolist() for x in (goes_on.roll(1), goes_on))
    return [range(start, last + 1) for start, last in zip(starts, lasts, strict=True)]
