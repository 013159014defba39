"""The stages of one call, in order."""

from torch import Tensor

from longspan.engine.embedding import embed
from longspan.engine.layer import TiledLayer
from longspan.engine.loss import TiledLoss
from longspan.engine.walk import Walk


def run_stages(
    walk: Walk, tokens: Tensor, last_position: int, divisor: Tensor, has_labels: bool
) -> tuple[Tensor, Tensor]:
    """The loss, and how many labelled tokens were the model's first guess."""
    with walk.emptied_on_error():
        link = embed(walk, tokens, last_position)
        for depth in range(len(walk.layers)):
            link = TiledLayer(walk, depth, link).forward()
        return TiledLoss(walk, link, divisor.where(divisor != 0, 1), has_labels).forward()
