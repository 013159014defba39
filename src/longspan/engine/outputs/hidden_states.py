"""The backbone's last hidden states, and its routers' logits. Their gradients go back into the store."""

from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from longspan.engine.hf.embed_and_head import run_final_norm
from longspan.engine.hf.structure import count_experts, text_config
from longspan.engine.tiled.autograd import Gradients, GradientSums, check_leaves, node, trainable
from longspan.engine.tiled.context import CallContext, Handoff, running_stage
from longspan.engine.tiled.moe_aux_loss import RouterLogits
from longspan.engine.tiled.replay import ModuleState, RandomState
from longspan.parallel.exchange import own_slice, whole_tile


def held_by_caller(model: PreTrainedModel, tokens: int, routes: bool) -> int:
    """Bytes of the results for a batch of `tokens`, padding included, and of what the caller makes of them.

    They are whole on every rank. TRL holds the hidden states, a copy of the labelled ones, and that copy's gradient
    both in fp32 and rounded. With `routes` the same goes for the routers' logits.
    """
    config = text_config(model)
    logits = config.num_hidden_layers * count_experts(config) if routes else 0
    return tokens * (config.hidden_size + logits) * (3 * model.dtype.itemsize + 4)


class TiledHiddenStates:
    """Its results have a row for each token of the stream, and for the few that fill up the last tile."""

    def __init__(self, context: CallContext, handoff: Handoff) -> None:
        self.context, self.handoff, self.depth = context, handoff, len(context.layers)
        self._sharing = context.parallelism.ranks, context.parallelism.grid
        self.router_logits: list[Tensor] = []

    def forward(self, link: Tensor | None) -> Tensor:
        context, store = self.context, self.handoff.store
        parameters, self.has_link = trainable(context.outer_parameters), link is not None
        trains, self.sums = self.has_link or bool(parameters), GradientSums(parameters)
        self.random_state = RandomState(context.device)
        self.state = ModuleState(context.outer_modules if trains else (), context.sharding.are_sharded)
        whole: Tensor | None = None
        with torch.no_grad(), context.autocast():
            for index in store.ahead(range(len(context.tiles)), lambda index: [("hidden", self.depth, index)]):
                hidden = (store.peek if trains else store.take)(("hidden", self.depth, index))
                part = whole_tile(*self._sharing, run_final_norm(context.model, hidden[0]))
                whole = part.new_empty(context.tiles[-1].stop, *part.shape[1:]) if whole is None else whole
                whole[context.tiles[index].start : context.tiles[index].stop] = part
        if routers := self.handoff.router_logits:
            self.router_logits = [self._logits_of(routers, router, link) for router in list(routers.logits)]
        assert whole is not None
        return node(whole, link, parameters, self.backward) if trains else whole

    def backward(self, grad: Tensor) -> Gradients:
        context, store = self.context, self.handoff.store
        with running_stage(context, self.handoff), self.random_state.replayed(), self.state.replayed():
            with self.sums.installed(context.model):
                for index in store.ahead(range(len(context.tiles)), lambda index: [("hidden", self.depth, index)]):
                    tile, hidden = context.tiles[index], store.take(("hidden", self.depth, index))
                    with torch.enable_grad(), context.autocast():
                        output = run_final_norm(context.model, hidden.requires_grad_(self.has_link)[0])
                    check_leaves([output], leaves := [x for x in (hidden, *self.sums.aliases) if x.requires_grad])
                    if output.requires_grad:
                        output.backward(own_slice(*self._sharing, grad[tile.start : tile.stop]), inputs=leaves)
                    if hidden.grad is not None:
                        store.put(("gradient", index), hidden.grad)
            return self.sums.take(context.parallelism.summing)

    def _logits_of(self, routers: RouterLogits, router: nn.Module, link: Tensor | None) -> Tensor:
        whole = torch.cat([whole_tile(*self._sharing, logits) for logits in routers.logits.pop(router).values()])
        return whole if link is None else node(whole, link, [], partial(self._keep_gradient, routers, router))

    def _keep_gradient(self, routers: RouterLogits, router: nn.Module, grad: Tensor) -> Gradients:
        tiles = self.context.tiles
        routers.gradients[router] = {x.start: own_slice(*self._sharing, grad[x.start : x.stop]) for x in tiles}
        return []
