"""The stages of one call, in order: any vision tower, the embedding, each layer, the head."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from longspan.engine.schedule import EMBEDDING, Sweep
from longspan.engine.tiled.autograd import Gradients, node
from longspan.engine.tiled.context import CallContext, Handoff, running_stage
from longspan.engine.tiled.embedding import TiledEmbedding
from longspan.engine.tiled.head_stage import HeadStage, split_balance
from longspan.engine.tiled.heads import Head, Output
from longspan.engine.tiled.layer import TiledLayer
from longspan.engine.tiled.tower import run_tower_stage


def run_stages(context: CallContext, handoff: Handoff, head: Head, tokens: Tensor, last_position: int) -> Output:
    """Run the forward pass. Each stage leaves an autograd node, which later runs that stage's `backward`."""
    layers: list[TiledLayer] = []

    def run_layer(depth: int, link: Tensor | None) -> Tensor | None:
        layers.append(TiledLayer(context, handoff, depth, link))
        return layers[-1].forward()

    def run_all() -> Tensor:
        embedding = TiledEmbedding(context, handoff, tokens, last_position, run_tower_stage(context, handoff))
        link = embedding.forward()
        for depth, layer in enumerate(context.layers):
            link = context.sharding.layer(layer, link, partial(run_layer, depth))
            # A node of its own, after the layer's, so that its backward pass comes just before the layer's.
            if link is not None and (sweep := context.schedule.reruns.get(depth)):
                link = node(context.new_link(), link, [], partial(_rerun, embedding, layers[:depth], sweep))
        return HeadStage(context, handoff, head, link).forward()

    head.begin(context, handoff)
    with running_stage(context, handoff):
        value = context.sharding.ends(context.outer_parameters, run_all)
    return head.output(*split_balance(value, head)) if handoff.aux_loss else head.output(value, None)


def _rerun(embedding: TiledEmbedding, layers: Sequence[TiledLayer], sweep: Sweep, _: Tensor) -> Gradients:
    """Make the inputs again that the backward pass needs next."""
    context = embedding.context
    with running_stage(context, embedding.handoff):
        for depth in sweep.layers:
            if depth == EMBEDDING:
                embedding.rerun()
                continue
            with context.sharding.gathered(context.layers[depth]):
                layers[depth].rerun(sweep)
    return []
