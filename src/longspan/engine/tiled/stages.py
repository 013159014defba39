"""The stages of one call, in order."""

from functools import partial

from torch import Tensor

from longspan.engine.tiled.context import CallContext, Handoff, running_stage
from longspan.engine.tiled.embedding import TiledEmbedding
from longspan.engine.tiled.layer import TiledLayer
from longspan.engine.tiled.loss import TiledLoss


def run_stages(
    context: CallContext, handoff: Handoff, tokens: Tensor, last_position: int, divisor: Tensor
) -> tuple[Tensor, Tensor]:
    """The loss, and how many labelled tokens were the model's first guess.

    This is the forward pass. Each stage leaves an autograd node, which runs that stage's `backward`.
    """
    correct: list[Tensor] = []

    def run_layer(depth: int, link: Tensor | None) -> Tensor | None:
        return TiledLayer(context, handoff, depth, link).forward()

    def run_all() -> Tensor:
        link = TiledEmbedding(context, handoff, tokens, last_position).forward()
        for depth, layer in enumerate(context.layers):
            link = context.sharding.layer(layer, link, partial(run_layer, depth))
        loss, hits = TiledLoss(context, handoff, link, divisor.where(divisor != 0, 1)).forward()
        correct.append(hits)
        return loss

    with running_stage(context, handoff):
        loss = context.sharding.ends(context.outer_parameters, run_all)
    if handoff.aux_loss:
        loss, handoff.aux_loss.value = loss[0], loss[1].float()
    return loss, correct[0]
