"""The last stage: cross-entropy of the labelled tokens, a chunk at a time. Nothing is tokens x vocabulary."""

import math

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from longspan.attention.kernel import sum_dtype
from longspan.engine.fused.liger import weighted_cross_entropy
from longspan.engine.hf.embed_and_head import run_head
from longspan.engine.tiled.autograd import Gradients, GradientSums, check_leaves, node, trainable
from longspan.engine.tiled.context import CallContext, Handoff, running_stage
from longspan.engine.tiled.replay import ModuleState, RandomState


class TiledLoss:
    """Gradients are found while a chunk's logits exist, in the forward pass, and scaled in the backward pass.

    Not so in fp16, where they stay in range only under the caller's loss scale: there the logits are computed twice.
    """

    def __init__(self, context: CallContext, handoff: Handoff, link: Tensor | None, divisor: Tensor) -> None:
        self.context, self.handoff = context, handoff
        self.link, self.divisor = link, divisor
        self.parameters = trainable(context.outer_parameters)
        self.sums = GradientSums(self.parameters)
        self.trains = link is not None or bool(self.parameters)
        dtype = context.autocast.dtype if context.autocast.enabled else context.dtype
        self.recomputes = self.trains and dtype == torch.float16
        self.random_state = RandomState(context.device)
        self.state = ModuleState(context.outer_modules if self.recomputes else (), context.sharding.are_sharded)

    def forward(self) -> tuple[Tensor, Tensor]:
        """The loss, and how many labelled tokens were the model's first guess.

        With a balance loss the first is a pair, of the loss and the balance loss. A caller may use both.
        """
        parallelism, aux_loss = self.context.parallelism, self.handoff.aux_loss
        weight = 1 / self.divisor if self.trains and not self.recomputes else None
        total, correct = map(parallelism.summing.sum, self._sweep(weight, final=not self.recomputes))
        loss = total / self.divisor
        if aux_loss:  # all ranks know all of it, so those that are summed later share it
            balance = aux_loss.finish()
            loss += aux_loss.coefficient * balance * parallelism.summing.size / parallelism.ranks.size
            loss = torch.stack([loss, balance.to(loss.dtype)])
        if self.trains:
            loss = node(loss, self.link, self.parameters, self.backward)
        return loss, correct

    def backward(self, scale: Tensor) -> Gradients:
        context, handoff, ranks = self.context, self.handoff, self.context.parallelism.summing
        if handoff.aux_loss:
            scale, own = scale
            handoff.aux_loss.scale = handoff.aux_loss.coefficient * scale + own
        with running_stage(context, handoff):
            if self.recomputes:
                with self.random_state.replayed(), self.state.replayed():
                    self._sweep(scale / self.divisor, final=True)
            # Without labels the head never ran, but like the layers it gets a gradient: zero.
            if not context.has_labels or context.sharding.are_sharded:
                self.sums.fill(but=set(map(id, context.model.get_input_embeddings().parameters())))
            if self.recomputes:
                return self.sums.take(ranks)
            handoff.pending_scales = {index: scale for index, tile in enumerate(context.tiles) if len(tile.labelled)}
            return [None if total is None else total.mul_(scale) for total in self.sums.take(ranks)]

    def _sweep(self, weight: Tensor | None, final: bool) -> tuple[Tensor, Tensor]:
        """Sum the tokens' losses and, given a `weight`, find the gradients of that sum times the weight."""
        context, store, on_losses = self.context, self.handoff.store, self.context.callbacks.on_losses
        size, depth = context.loss_chunk, len(context.layers)
        losses, hits = [torch.zeros_like(self.divisor)], [torch.zeros_like(self.divisor, dtype=torch.long)]
        with torch.no_grad(), self.sums.installed(context.model):
            for index in store.ahead(range(len(context.tiles)), lambda index: [("hidden", depth, index)]):
                tile, key = context.tiles[index], ("hidden", depth, index)
                if not len(tile.labelled):
                    if key in store:
                        store.drop(key)
                    continue
                hidden = store.take(key) if final else store.peek(key)
                # A shared token may have many targets, whose gradients are summed.
                dtype = hidden.dtype if tile.counts is None else sum_dtype(hidden.dtype)
                gradient = (
                    torch.zeros_like(hidden, dtype=dtype) if weight is not None and self.link is not None else None
                )
                for part in (slice(start, start + size) for start in range(0, len(tile.labelled), size)):
                    rows, counts = tile.labelled[part], None if tile.counts is None else tile.counts[part]
                    chunk = hidden[0, rows].requires_grad_(gradient is not None)
                    loss, hit = self._chunk(chunk, tile.targets[part], counts, weight)
                    if final and on_losses:
                        on_losses(*(_for_each_row(x, counts) for x in (tile.positions[rows], loss)))
                    losses.append((loss if counts is None else loss * counts).sum())
                    hits.append((hit if counts is None else hit * counts).sum())
                    if gradient is not None:
                        assert chunk.grad is not None
                        gradient[0].index_add_(0, rows, chunk.grad.to(dtype))
                if gradient is not None:
                    store.put(("gradient", index), gradient.to(hidden.dtype))
                if final:
                    self.handoff.progress.loss_done(tile)
        return torch.stack(losses).sum(), torch.stack(hits).sum()

    def _chunk(
        self, hidden: Tensor, targets: Tensor, counts: Tensor | None, weight: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Each target's loss, and whether it was the first guess. Its gradient counts for so many rows."""
        with torch.set_grad_enabled(weight is not None), self.context.autocast():
            logits = run_head(self.context.model, hidden)
        check_leaves([logits], [hidden, *self.sums.aliases])
        # Taken before the logits are overwritten: after that, autograd would copy their gradient through their base.
        edge = get_gradient_edge(logits) if logits.requires_grad else None
        weight = weight if edge else None
        with torch.no_grad():
            if fused := weighted_cross_entropy if self.context.plan.liger else self.context.fused_loss:
                gradient = logits.detach().contiguous()
                losses, guesses = fused(gradient, targets, weight)
            else:
                guesses = first_guesses(logits)
                losses, gradient = losses_and_gradient(logits, targets, guesses)
                gradient = gradient if weight is None else gradient.mul_(weight)
            if weight is not None and counts is not None:
                gradient.mul_(counts.unsqueeze(1))
        if weight is not None and edge:
            leaves = [x for x in (hidden, *self.sums.aliases) if x.requires_grad]
            torch.autograd.backward([edge], [gradient], inputs=leaves)
        return losses, guesses == targets


def _for_each_row(values: Tensor, counts: Tensor | None) -> Tensor:
    return values if counts is None else values.repeat_interleave(counts)


def first_guesses(logits: Tensor) -> Tensor:
    """By groups, because a CPU finds a largest value several times faster than its place."""
    if (size := math.gcd(logits.shape[1], 128)) < 16:
        return logits.argmax(-1)
    groups = logits.unflatten(1, (-1, size))
    best = groups.amax(-1).argmax(-1)
    return best * size + groups.take_along_dim(best[:, None, None], 1).squeeze(1).argmax(-1)


def losses_and_gradient(logits: Tensor, targets: Tensor, guesses: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's loss, and the gradient of their sum, which takes the place of fp32 logits."""
    wide, targets, guesses = sum_dtype(logits.dtype), targets.unsqueeze(1), guesses.unsqueeze(1)
    margins = logits.gather(1, guesses).to(wide) - logits.gather(1, targets)
    if logits.dtype == wide:
        probabilities = torch.softmax(logits, -1, out=logits.detach())
    else:
        probabilities = logits.softmax(-1, dtype=wide)
    # The largest probability cannot underflow as the target's can, so the normaliser is read from it.
    losses = margins - probabilities.gather(1, guesses).log()
    return losses.squeeze(1), probabilities.scatter_add_(1, targets, torch.full_like(losses, -1))
