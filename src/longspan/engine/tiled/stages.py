"""The stages of one call, in order."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from longspan.engine.tiled.context import CallContext, Handoff, running_stage
from longspan.engine.tiled.embedding import TiledEmbedding
from longspan.engine.tiled.layer import TiledLayer
from longspan.engine.tiled.loss import TiledLoss


def run_stages(
    context: CallContext, handoff: Handoff, tokens: Tensor, last_position: int, divisor: Tensor
) -> tuple[Tensor, Tensor]:
    """The loss, and how many labelled tokens were the model's first guess."""
    correct: list[Tensor] = []

    def find_loss(link: Tensor | None) -> Tensor:
        loss, hits = TiledLoss(context, handoff, link, divisor.where(divisor != 0, 1)).forward()
        correct.append(hits)
        return loss

    loss = run_up_to(find_loss, context, handoff, tokens, last_position)
    if handoff.aux_loss:
        loss, handoff.aux_loss.value = loss[0], loss[1].float()
    return loss, correct[0]


def run_up_to(
    last_stage: Callable[[Tensor | None], Tensor],
    context: CallContext,
    handoff: Handoff,
    tokens: Tensor,
    last_position: int,
) -> Tensor:
    """The forward pass. Each stage leaves an autograd node, which runs that stage's `backward`.

    `last_stage` is given the last layer's link, and takes that layer's output from the store.
    """

    def run_layer(depth: int, link: Tensor | None) -> Tensor | None:
        return TiledLayer(context, handoff, depth, link).forward()

    def run_all() -> Tensor:
        link = TiledEmbedding(context, handoff, tokens, last_position).forward()
        for depth, layer in enumerate(context.layers):
            link = context.sharding.layer(layer, link, partial(run_layer, depth))
        return last_stage(link)

    with running_stage(context, handoff):
        return context.sharding.ends(context.outer_parameters, run_all)
