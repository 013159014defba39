"""Estimate how much of a call is done. Tiles are weighted by FLOPs, because late tiles attend to more keys."""

from collections.abc import Callable, Sequence

from transformers import PreTrainedConfig

from longspan.engine.hf.structure import sizes_of
from longspan.engine.tiled.stream import Tile

_BACKWARD_COST = 2.3  # a layer's backward pass takes as long as this many forward passes


class ProgressTracker:
    def __init__(
        self,
        config: PreTrainedConfig,
        tiles: Sequence[Tile],
        backward: bool,
        report: Callable[[float], None] | None,
        extra_passes: float = 0,
    ) -> None:
        self._config, self._linear = config, 3 * (config.hidden_size + sizes_of(config).mlp)
        self._report = report
        self._done = 0.0
        passes = config.num_hidden_layers * (1 + extra_passes + _BACKWARD_COST if backward else 1)
        self._total = sum(passes * self._layer_cost(tile) + self._loss_cost(tile) for tile in tiles)

    def layer_done(self, tile: Tile, backward: bool = False) -> None:
        self._advance(self._layer_cost(tile) * (_BACKWARD_COST if backward else 1))

    def loss_done(self, tile: Tile) -> None:
        self._advance(self._loss_cost(tile))

    def still_working(self) -> None:
        """Report the same fraction again, so that a long run of the vision tower is not taken for a stall."""
        self._advance(0)

    def _advance(self, cost: float) -> None:
        self._done += cost
        if self._report:
            self._report(min(self._done / self._total, 1.0))

    # A cost is the number of multiply-adds, divided by the hidden size.

    def _layer_cost(self, tile: Tile) -> float:
        team = 0
        for origin, start, stop in tile.spans:
            shared = sum(map(len, tile.ancestors.get(origin, ())))
            team += (stop - start) * (self._linear + start + stop + 2 * (shared - origin))
        return team * len(tile.places) / sum(stop - start for _, start, stop in tile.spans)

    def _loss_cost(self, tile: Tile) -> float:
        return 2 * len(tile.labelled) * self._config.vocab_size
