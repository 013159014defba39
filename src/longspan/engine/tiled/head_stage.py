"""The last stage of a call: one loop over tiles and chunks, which serves every head in `heads.py`."""

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from longspan.attention.kernel import sum_dtype
from longspan.engine.tiled.autograd import Gradients, GradientSums, check_leaves, node, trainable
from longspan.engine.tiled.context import CallContext, Handoff, running_stage
from longspan.engine.tiled.heads import Head
from longspan.engine.tiled.replay import ModuleState, RandomState
from longspan.engine.tiled.stream import Tile


class HeadStage:
    """Runs a head on the last layer's output. Logits are not kept, so in general the backward pass recomputes them.

    A scalar loss avoids that: its gradients are computed in the forward pass, while a chunk's logits exist, and the
    backward pass only scales them. fp16 cannot use this shortcut, because its gradients stay in range only under the
    loss scale, which is not known until the backward pass.
    """

    def __init__(self, context: CallContext, handoff: Handoff, head: Head, link: Tensor | None) -> None:
        self.context, self.handoff, self.head, self.link = context, handoff, head, link
        self.parameters = trainable(context.outer_parameters)
        self.sums = GradientSums(self.parameters)
        self.trains = link is not None or bool(self.parameters)
        dtype = context.autocast.dtype if context.autocast.enabled else context.dtype
        self.recomputes = self.trains and (not head.is_scalar or dtype == torch.float16)
        self.random_state = RandomState(context.device)
        self.state = ModuleState(context.outer_modules if self.recomputes else (), context.sharding.are_sharded)

    def forward(self) -> Tensor:
        """Return the head's result, with any load-balancing loss appended so that one autograd node serves both."""
        takes_shortcut = self.trains and not self.recomputes
        one = torch.ones((), device=self.context.device) if takes_shortcut else None
        self._sweep(one, is_forward=True)
        value = self.head.result(self.link)
        if aux_loss := self.handoff.aux_loss:
            value = torch.cat([value.reshape(-1), aux_loss.finish().to(value.dtype).reshape(1)])
        return node(value, self.link, self.parameters, self.backward) if self.trains else value

    def backward(self, gradient: Tensor) -> Gradients:
        context, handoff, ranks = self.context, self.handoff, self.context.parallelism.summing
        if handoff.aux_loss:
            gradient, handoff.aux_loss.scale = split_balance(gradient, self.head)
        with running_stage(context, handoff):
            if self.recomputes:
                with self.random_state.replayed(), self.state.replayed():
                    self._sweep(gradient, is_forward=False)
            # Without labels the LM head never ran. Like the layers, it still gets a gradient: zero.
            if self.head.uses_lm_head and (not context.has_labels or context.sharding.are_sharded):
                self.sums.fill(but=set(map(id, context.model.get_input_embeddings().parameters())))
            if self.recomputes:
                return self.sums.take(ranks)
            handoff.pending_scales = {index: gradient for index, x in enumerate(context.tiles) if len(x.labelled)}
            return [None if total is None else total.mul_(gradient) for total in self.sums.take(ranks)]

    def _sweep(self, gradient: Tensor | None, is_forward: bool) -> None:
        """Run the head on every chunk. Given the `gradient` of its result, also store the hidden states' gradient."""
        context, store, depth = self.context, self.handoff.store, len(self.context.layers)
        with torch.no_grad(), self.sums.installed(context.model):
            for index in store.ahead(range(len(context.tiles)), lambda index: [("hidden", depth, index)]):
                tile, key = context.tiles[index], ("hidden", depth, index)
                if not (chunks := list(self.head.chunks(tile))):
                    if key in store:
                        store.drop(key)
                    continue
                hidden = store.peek(key) if is_forward and self.recomputes else store.take(key)
                # A token in a shared prefix may have many targets, whose gradients are summed.
                dtype = hidden.dtype if tile.counts is None else sum_dtype(hidden.dtype)
                has_gradient = gradient is not None and self.link is not None
                total = torch.zeros_like(hidden, dtype=dtype) if has_gradient else None
                for rows, part in chunks:
                    self._read(chunk := hidden[0, rows].requires_grad_(has_gradient), tile, part, gradient)
                    if total is not None and chunk.grad is not None:
                        total[0].index_add_(0, rows, chunk.grad.to(dtype))
                if total is not None:
                    store.put(("gradient", index), total.to(hidden.dtype))
                if is_forward:
                    self.handoff.progress.loss_done(tile)

    def _read(self, hidden: Tensor, tile: Tile, part: slice, gradient: Tensor | None) -> None:
        with torch.set_grad_enabled(gradient is not None), self.context.autocast():
            projected = self.head.project(hidden)
        check_leaves([projected], [hidden, *self.sums.aliases])
        # Taken before the head overwrites the logits: after that, autograd would copy their gradient.
        edge = get_gradient_edge(projected) if projected.requires_grad else None
        found = self.head.read(projected.detach(), tile, part, gradient)
        if edge and found is not None:
            leaves = [x for x in (hidden, *self.sums.aliases) if x.requires_grad]
            torch.autograd.backward([edge], [found], inputs=leaves)


def split_balance(both: Tensor, head: Head) -> tuple[Tensor, Tensor]:
    """Split the output of `HeadStage.forward` into the head's result and the load-balancing loss."""
    return both[0] if head.is_scalar else both[:-1], both[-1]
