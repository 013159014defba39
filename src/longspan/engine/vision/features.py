"""Run the tower on a stream's visuals, and give each tile the features of its own placeholders.

The ranks take the visuals in turn. After each round, one collective sends every feature to the rank whose slice has its
token, so each rank stores only those of its own tokens. Their gradients go back the same way.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from longspan.attention.kernel import sum_dtype
from longspan.engine.hf.quantised import exact_quantised_layers
from longspan.engine.hf.structure import decoder_of, text_config
from longspan.engine.hf.vision import TileVisuals, run_tower, tower_apart
from longspan.engine.offload.store import Store
from longspan.engine.vision.inputs import loaded_inputs, pieces_of
from longspan.engine.vision.layout import VisualLayout
from longspan.parallel.ranks import Ranks
from longspan.utils.devices import upload
from longspan.utils.errors import Refused

Key = tuple[str, int, int, int]  # "features", the level (see `run_tower`), the tile and the visual
Read = Callable[[Key, bool], Tensor]  # reads a key from the store, with or without a gradient


class _Part(NamedTuple):
    """The placeholders of one visual in one slice."""

    tile: int
    offsets: Tensor  # which of the visual's placeholders they are


class Features:
    def __init__(
        self,
        model: PreTrainedModel,
        layout: VisualLayout,
        slices: Sequence[Sequence[Tensor]],
        ranks: Ranks,
        store: Store,
        device: torch.device,
    ) -> None:
        """`slices[tile][rank]` has the stream indices of the tokens that this rank runs in this tile."""
        self.layout, self._model, self._ranks, self._store, self._device = layout, model, ranks, store, device
        self._parts: dict[int, list[list[_Part]]] = {}  # by visual, then by rank
        self._shown: list[list[int]] = []  # by tile: the visuals in this rank's slice
        self._rows: list[Tensor] = []  # by tile: where their placeholders are in the slice, visual after visual
        self._own = [each[ranks.rank] for each in slices]
        self.rounds_until: list[int] = []  # by tile: how many of `rounds` it and all earlier tiles need
        for tile, each in enumerate(slices):
            for rank, numbers in enumerate(each):
                self._note(tile, rank, numbers)
            self.rounds_until.append(-(-len(self._parts) // ranks.size))
        order = list(self._parts)
        # Each round has a visual for each rank, except that the last may have fewer.
        self.rounds = [order[first : first + ranks.size] for first in range(0, len(order), ranks.size)]
        self.levels = 0  # how many features a token has; known once the tower has run
        self.trains = False  # whether the features that tiles read need a gradient

    def _note(self, tile: int, rank: int, numbers: Tensor) -> None:
        sources, rows = self.layout.sources[numbers].sort(stable=True)
        shown, counts = sources[sources >= 0].unique_consecutive(return_counts=True)
        rows = rows[sources >= 0]
        for number, own in zip(shown.tolist(), numbers[rows].split(counts.tolist()), strict=True):
            parts = self._parts.setdefault(number, [[] for _ in range(self._ranks.size)])
            parts[rank].append(_Part(tile, self.layout.offsets[own]))
        if rank == self._ranks.rank:
            self._shown.append(shown.tolist())
            self._rows.append(upload(rows, self._device))

    # What the decoder reads.

    def positions(self, tile: int) -> Tensor:
        return upload(self.layout.positions[..., self._own[tile]], self._device)

    def of_tile(self, tile: int, read: Read) -> TileVisuals:
        types = upload(self.layout.types[self._own[tile]], self._device)
        return TileVisuals(types, self._rows[tile], self._read(0, tile, read))

    def after_layer(self, depth: int, tile: int, hidden: Tensor, read: Read) -> Tensor:
        """Return a layer's output with the features that the model adds there, as Qwen3-VL does."""
        features = self._read(depth + 1, tile, read)
        return hidden if features is None else hidden.index_add(1, self._rows[tile], features[None].to(hidden.dtype))

    def all_keys(self) -> Iterator[Key]:
        for tile, shown in enumerate(self._shown):
            yield from (("features", level, tile, number) for level in range(self.levels) for number in shown)

    def _read(self, level: int, tile: int, read: Read) -> Tensor | None:
        if level >= self.levels or not self._shown[tile]:
            return None
        return torch.cat([read(("features", level, tile, number), self.trains) for number in self._shown[tile]])

    # The tower. Every rank must make the same calls.

    @contextmanager
    def running(self) -> Iterator[None]:
        """Set the model up for `compute` and `backpropagate`."""
        decoder = set(decoder_of(self._model).modules())
        modules = [x for x in self._model.modules() if x not in decoder]
        with ExitStack() as stack:
            stack.enter_context(tower_apart(self._model, modules))
            stack.enter_context(exact_quantised_layers(self._model))
            yield

    def compute(self, numbers: Sequence[int], check: Callable[[Tensor], None] = lambda _: None) -> None:
        """Run one of `rounds`, and put this rank's features into the store. `check` sees the tower's results."""
        own = None
        try:
            if self._ranks.rank < len(numbers):
                own = torch.cat([*self._run(numbers[self._ranks.rank])])
                check(own)
        except Refused:
            self._agree(-1)
            raise
        self.levels = self._agree(0 if own is None else own.shape[1])
        outgoing = [[] for _ in range(self._ranks.size)] if own is None else self._dealt(numbers[self._ranks.rank], own)
        wanted = [self._parts[number][self._ranks.rank] for number in numbers]
        for number, parts, tensors in zip(numbers, wanted, self._exchanged(outgoing, wanted), strict=False):
            for part, tensor in zip(parts, tensors, strict=True):
                for level in range(self.levels):
                    self._store.put(("features", level, part.tile, number), tensor[:, level].clone())

    def backpropagate(self, numbers: Sequence[int], backward: Callable[[Tensor, Tensor], None]) -> None:
        """Run one of `rounds` again, and call `backward(features, their gradient)` for each piece of this rank's."""
        rank = self._ranks.rank
        outgoing = [[self._take_gradient(number, part) for part in self._parts[number][rank]] for number in numbers]
        wanted = self._parts[numbers[rank]] if rank < len(numbers) else []
        incoming = self._exchanged(outgoing, wanted)
        if not wanted:
            return
        shape, start = self._shape(self.layout.counts[numbers[rank]]), 0
        total = torch.zeros(shape, dtype=sum_dtype(self._model.dtype), device=self._device)
        for parts, tensors in zip(wanted, incoming, strict=True):
            for part, tensor in zip(parts, tensors, strict=True):
                total.index_add_(0, upload(part.offsets, self._device), tensor.to(total.dtype))
        del outgoing, incoming
        for features in self._run(numbers[rank]):
            backward(features, total[start : start + len(features)].to(features.dtype))
            start += len(features)

    def _run(self, number: int) -> Iterator[Tensor]:
        model, visual = self._model, self.layout.visuals[number]
        for piece in pieces_of(model, visual.kind, loaded_inputs(model, visual), self.layout.counts[number]):
            inputs = {name: upload(x, self._device) for name, x in piece.inputs.items()}
            yield run_tower(model, visual.kind, inputs, piece.tokens).to(model.dtype)

    def _agree(self, levels: int) -> int:
        """Tell the ranks that ran no visual how many levels features have, and all ranks if one has failed (-1)."""
        (found,) = self._ranks.compare([levels], self._device)
        if min(found) < 0 <= levels:
            raise Refused(f"Rank {found.index(-1)} of the group could not read its image, and says why.")
        return int(max(found))

    def _dealt(self, number: int, features: Tensor) -> list[list[Tensor]]:
        return [[features[upload(x.offsets, self._device)] for x in parts] for parts in self._parts[number]]

    def _exchanged(self, outgoing: Sequence[Sequence[Tensor]], wanted: Sequence[Sequence[_Part]]) -> list[list[Tensor]]:
        """Send `outgoing[r]` to rank r, and receive a tensor for each of `wanted[r]`. Either list may end early."""
        if self._ranks.size == 1:
            return [list(outgoing[0])]
        shapes = [[self._shape(len(part.offsets)) for part in parts] for parts in wanted]
        none, like = [()] * self._ranks.size, torch.empty(0, dtype=self._model.dtype, device=self._device)
        return self._ranks.all_to_all([*outgoing, *none][: len(none)], [*shapes, *none][: len(none)], like)

    def _take_gradient(self, number: int, part: _Part) -> Tensor:
        """Drop a part's features, and return their gradient. It is zero at a level that no loss depends on."""
        store, shape = self._store, self._shape(len(part.offsets))
        found = torch.zeros(shape, dtype=self._model.dtype, device=self._device)
        for level in range(self.levels):
            store.drop(key := ("features", level, part.tile, number))
            if ("gradient", *key) in store:
                found[:, level] = store.take(("gradient", *key))
        return found

    def _shape(self, tokens: int) -> tuple[int, int, int]:
        return tokens, self.levels, text_config(self._model).hidden_size
