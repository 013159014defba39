"""The stages of one call, in order: any vision tower, the embedding, each layer, the head."""

from functools import partial

from torch import Tensor

from longspan.engine.tiled.context import CallContext, Handoff, running_stage
from longspan.engine.tiled.embedding import TiledEmbedding
from longspan.engine.tiled.head_stage import HeadStage, split_balance
from longspan.engine.tiled.heads import Head, Output
from longspan.engine.tiled.layer import TiledLayer
from longspan.engine.tiled.tower import run_tower_stage


def run_stages(context: CallContext, handoff: Handoff, head: Head, tokens: Tensor, last_position: int) -> Output:
    """Run the forward pass. Each stage leaves an autograd node, which later runs that stage's `backward`."""

    def run_layer(depth: int, link: Tensor | None) -> Tensor | None:
        return TiledLayer(context, handoff, depth, link).forward()

    def run_all() -> Tensor:
        link = run_tower_stage(context, handoff)
        link = TiledEmbedding(context, handoff, tokens, last_position, link).forward()
        for depth, layer in enumerate(context.layers):
            link = context.sharding.layer(layer, link, partial(run_layer, depth))
        return HeadStage(context, handoff, head, link).forward()

    head.begin(context, handoff)
    with running_stage(context, handoff):
        value = context.sharding.ends(context.outer_parameters, run_all)
    return head.output(*split_balance(value, head)) if handoff.aux_loss else head.output(value, None)
