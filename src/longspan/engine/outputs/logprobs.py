"""The log-probability of each target. The backward pass computes the logits again, a chunk at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from longspan.attention.kernel import sum_dtype
from longspan.engine.hf.embed_and_head import run_head
from longspan.engine.tiled.autograd import Gradients, GradientSums, check_leaves, node, trainable
from longspan.engine.tiled.context import CallContext, Handoff, running_stage
from longspan.engine.tiled.loss import first_guesses, losses_and_gradient
from longspan.engine.tiled.replay import ModuleState, RandomState
from longspan.engine.tiled.stream import Tile
from longspan.utils.devices import upload


class TiledLogprobs:
    """Its results are for the `count` targets of the stream, in the order of `Stream.all_targets`."""

    def __init__(self, context: CallContext, handoff: Handoff, count: int, temperature: float = 1.0) -> None:
        self.context, self.handoff, self.count, self.temperature = context, handoff, count, temperature
        self.is_first_guess: Tensor  # 1 or 0
        self.balance: Tensor | None = None  # the experts' balance loss

    def forward(self, link: Tensor | None) -> Tensor:
        context, store, aux_loss = self.context, self.handoff.store, self.handoff.aux_loss
        parameters, self.has_link = trainable(context.outer_parameters), link is not None
        trains, self.sums = self.has_link or bool(parameters), GradientSums(parameters)
        self.random_state = RandomState(context.device)
        self.state = ModuleState(context.outer_modules if trains else (), context.sharding.are_sharded)
        found = torch.zeros(2, self.count, dtype=sum_dtype(context.dtype), device=context.device)
        with torch.no_grad():
            for _, tile, hidden in self._labelled_tiles(keeps=trains):
                for rows, targets, numbers in self._chunks(tile):
                    with context.autocast():
                        logits = run_head(context.model, hidden[0, rows])
                    guesses = first_guesses(logits)
                    losses = losses_and_gradient(self._tempered(logits), targets, guesses)[0]
                    found[:, numbers] = torch.stack([-losses, guesses == targets]).to(found.dtype)
                self.handoff.progress.loss_done(tile)
        for index, tile in enumerate(context.tiles):
            if not len(tile.labelled) and (key := ("hidden", len(context.layers), index)) in store:
                store.drop(key)
        logprobs, self.is_first_guess = context.parallelism.ranks.sum(found)
        if aux_loss:
            self.balance, aux_loss.scale = aux_loss.finish(), 0.0
            if link is not None:
                self.balance = node(self.balance, link, [], self._keep_scale)
        return node(logprobs, link, parameters, self.backward) if trains else logprobs

    def backward(self, grad: Tensor) -> Gradients:
        context, store = self.context, self.handoff.store
        with running_stage(context, self.handoff), self.random_state.replayed(), self.state.replayed():
            with self.sums.installed(context.model):
                for index, tile, hidden in self._labelled_tiles(keeps=False):
                    gradient = torch.zeros_like(hidden, dtype=sum_dtype(hidden.dtype))
                    for rows, targets, numbers in self._chunks(tile):
                        chunk = hidden[0, rows].requires_grad_(self.has_link)
                        self._backpropagate(chunk, targets, grad[numbers])
                        if chunk.grad is not None:
                            gradient[0].index_add_(0, rows, chunk.grad.to(gradient.dtype))
                    if self.has_link:
                        store.put(("gradient", index), gradient.to(hidden.dtype))
            if not context.has_labels or context.sharding.are_sharded:
                self.sums.fill(but=set(map(id, context.model.get_input_embeddings().parameters())))
            return self.sums.take(context.parallelism.summing)

    def _keep_scale(self, grad: Tensor) -> Gradients:
        assert self.handoff.aux_loss
        self.handoff.aux_loss.scale = grad
        return []

    def _backpropagate(self, hidden: Tensor, targets: Tensor, grad: Tensor) -> None:
        with torch.enable_grad(), self.context.autocast():
            logits = run_head(self.context.model, hidden)
        check_leaves([logits], [hidden, *self.sums.aliases])
        if logits.requires_grad:
            edge, logits = get_gradient_edge(logits), logits.detach()  # before the logits are overwritten
            gradient = losses_and_gradient(self._tempered(logits), targets, first_guesses(logits))[1]
            gradient.mul_(grad.unsqueeze(1) / -self.temperature)
            leaves = [x for x in (hidden, *self.sums.aliases) if x.requires_grad]
            torch.autograd.backward([edge], [gradient], inputs=leaves)

    def _tempered(self, logits: Tensor) -> Tensor:
        return logits if self.temperature == 1 else logits.to(sum_dtype(logits.dtype)).div_(self.temperature)

    def _labelled_tiles(self, keeps: bool) -> Iterator[tuple[int, Tile, Tensor]]:
        """Each with its number and the last layer's output."""
        tiles, store, depth = self.context.tiles, self.handoff.store, len(self.context.layers)
        labelled = [index for index, tile in enumerate(tiles) if len(tile.labelled)]
        for index in store.ahead(labelled, lambda index: [("hidden", depth, index)]):
            yield index, tiles[index], (store.peek if keeps else store.take)(("hidden", depth, index))

    def _chunks(self, tile: Tile) -> Iterator[tuple[Tensor, ...]]:
        """Rows of the slice, their targets, and where those are in the result."""
        assert tile.target_numbers is not None
        columns = tile.labelled, tile.targets, upload(tile.target_numbers, self.context.device)
        return zip(*(x.split(self.context.loss_chunk) for x in columns), strict=True)
