"""The stages of one call, in order."""

from functools import partial

from torch import Tensor

from longspan.engine.tiled.context import Walk
from longspan.engine.tiled.embedding import TiledEmbedding
from longspan.engine.tiled.layer import TiledLayer
from longspan.engine.tiled.loss import TiledLoss


def run_stages(walk: Walk, tokens: Tensor, last_position: int, divisor: Tensor) -> tuple[Tensor, Tensor]:
    """The loss, and how many labelled tokens were the model's first guess."""
    results: list[Tensor] = []

    def stages() -> Tensor:
        link = TiledEmbedding(walk, tokens, last_position).forward()
        for depth, layer in enumerate(walk.layers):
            link = walk.units.layer(layer, link, partial(_layer, walk, depth))
        results.extend(TiledLoss(walk, link, divisor.where(divisor != 0, 1)).forward())
        return results[0]

    with walk.running():
        return walk.units.ends(walk.outer_parameters, stages), results[1]


def _layer(walk: Walk, depth: int, link: Tensor | None) -> Tensor | None:
    return TiledLayer(walk, depth, link).forward()
