"""The stages of one call, in order."""

from functools import partial

from torch import Tensor

from longspan.engine.tiled.context import CallContext
from longspan.engine.tiled.embedding import TiledEmbedding
from longspan.engine.tiled.layer import TiledLayer
from longspan.engine.tiled.loss import TiledLoss


def run_stages(context: CallContext, tokens: Tensor, last_position: int, divisor: Tensor) -> tuple[Tensor, Tensor]:
    """The loss, and how many labelled tokens were the model's first guess."""
    results: list[Tensor] = []

    def stages() -> Tensor:
        link = TiledEmbedding(context, tokens, last_position).forward()
        for depth, layer in enumerate(context.layers):
            link = context.sharding.layer(layer, link, partial(_layer, context, depth))
        results.extend(TiledLoss(context, link, divisor.where(divisor != 0, 1)).forward())
        return results[0]

    with context.running():
        return context.sharding.ends(context.outer_parameters, stages), results[1]


def _layer(context: CallContext, depth: int, link: Tensor | None) -> Tensor | None:
    return TiledLayer(context, depth, link).forward()
