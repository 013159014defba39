"""What a call computes from the last layer's output: the loss, log-probabilities, or the hidden states themselves.

A head sees one chunk of tokens at a time, so no tensor is ever tokens x vocabulary. `head_stage.py` runs the loop over
tiles and chunks. A head collects the results of one call, so each call needs a new one.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from longspan.attention.kernel import sum_dtype
from longspan.engine.fused.liger import weighted_cross_entropy
from longspan.engine.hf.embed_and_head import run_final_norm, run_head
from longspan.engine.hf.structure import count_experts, text_config
from longspan.engine.tiled.autograd import Gradients, node
from longspan.engine.tiled.context import CallContext, Handoff
from longspan.engine.tiled.moe_aux_loss import MoeAuxLoss, RouterLogits
from longspan.engine.tiled.stream import Tile
from longspan.parallel.exchange import own_slice, whole_tile
from longspan.utils.devices import upload


class Output(NamedTuple):
    """The result of a call. It is a tuple, in which DDP and FSDP find the tensors to put their hooks on."""

    value: Tensor  # the loss, the log-probabilities or the hidden states, under autograd
    # Whether targets were the most likely token: a count with the loss, or 1 or 0 per target with log-probabilities.
    correct: Tensor | None = None
    balance: Tensor | None = None  # the experts' load-balancing loss, if it was asked for
    router_logits: Sequence[Tensor] = ()


class Head(ABC):
    divisor: Tensor | int = 1  # what the summed loss is divided by. Ranks that share a call check that they agree on it
    is_scalar = False  # a scalar's gradients can be computed in the forward pass, and scaled later
    uses_lm_head = True
    needs_vocabulary = True  # it reads logits over the vocabulary, which a classifier lacks

    def __init__(self, routers: bool = False) -> None:
        """With `routers`, a mixture of experts also returns its load-balancing loss."""
        self.routers = routers

    def reserved_bytes(self, model: PreTrainedModel) -> int:
        """Device memory that the call's plan must leave free for the result."""
        return 0

    def begin(self, context: CallContext, handoff: Handoff) -> None:
        """Called before the first layer runs."""
        self.context = context
        if self.routers:
            parallelism = context.parallelism
            handoff.aux_loss = MoeAuxLoss(context.model, parallelism.ranks, context.balance_batches, parallelism.grid)

    def chunks(self, tile: Tile) -> Iterator[tuple[Tensor, slice]]:
        """Yield, for each chunk, its tokens' indices in this rank's slice and its part of `tile.targets`."""
        size = self.context.loss_chunk
        for start in range(0, len(tile.labelled), size):
            yield tile.labelled[start : start + size], slice(start, start + size)

    def project(self, hidden: Tensor) -> Tensor:
        """Run the model's own code after the last layer: the final norm and the LM head.

        Autograd differentiates this.
        """
        return run_head(self.context.model, hidden)

    @abstractmethod
    def read(self, projected: Tensor, tile: Tile, part: slice, gradient: Tensor | None) -> Tensor | None:
        """Record a chunk's results. Given the `gradient` of the whole result, return the gradient of `projected`.

        It may overwrite `projected`.
        """

    @abstractmethod
    def result(self, link: Tensor | None) -> Tensor:
        """Return the head's value, once every chunk has been read. `link` is the last layer's autograd link."""

    @abstractmethod
    def output(self, value: Tensor, balance: Tensor | None) -> Output:
        """Build the caller's `Output`. `value` is what `result` returned, now joined to the autograd graph."""


class CrossEntropy(Head):
    """The summed cross-entropy of all targets, divided by `divisor`."""

    is_scalar = True

    def __init__(self, divisor: Tensor | int, routers: bool = False, balance_weight: float = 0.0) -> None:
        """With `routers`, the load-balancing loss times `balance_weight` is added."""
        super().__init__(routers)
        self.divisor, self.balance_weight = divisor, balance_weight

    def begin(self, context: CallContext, handoff: Handoff) -> None:
        super().begin(context, handoff)
        divisor = upload(torch.as_tensor(self.divisor).reshape(()), context.device).to(sum_dtype(context.dtype))
        self._divisor = divisor.where(divisor != 0, 1)
        self._losses, self._hits = [torch.zeros_like(divisor)], [torch.zeros_like(divisor, dtype=torch.long)]

    def read(self, projected: Tensor, tile: Tile, part: slice, gradient: Tensor | None) -> Tensor | None:
        targets, weight = tile.targets[part], None if gradient is None else gradient / self._divisor
        if fused := weighted_cross_entropy if self.context.plan.liger else self.context.fused_loss:
            found = projected.contiguous()
            losses, guesses = fused(found, targets, weight)
        else:
            guesses = first_guesses(projected)
            losses, found = losses_and_gradient(projected, targets, guesses)
            found = found if weight is None else found.mul_(weight)
        hits = guesses == targets
        if tile.counts is not None:  # a target in a shared prefix counts once for each row that has it
            counts = tile.counts[part]
            losses, hits = losses * counts, hits * counts
            found = found if weight is None else found.mul_(counts.unsqueeze(1))
        self._losses.append(losses.sum())
        self._hits.append(hits.sum())
        return found

    def result(self, link: Tensor | None) -> Tensor:
        ranks = self.context.parallelism.summing
        total, self._correct = (ranks.sum(torch.stack(parts).sum()) for parts in (self._losses, self._hits))
        return total / self._divisor

    def output(self, value: Tensor, balance: Tensor | None) -> Output:
        if balance is not None:
            parallelism = self.context.parallelism
            value = value + self.balance_weight * part_of(balance, parallelism.ranks.size // parallelism.summing.size)
        return Output(value, self._correct, None if balance is None else balance.float())


class Logprobs(Head):
    """The log-probability of each target, in the order of `Stream.all_targets`. Every rank gets them all."""

    def __init__(self, routers: bool = False, temperature: float = 1.0) -> None:
        super().__init__(routers)
        self._temperature = temperature

    def begin(self, context: CallContext, handoff: Handoff) -> None:
        super().begin(context, handoff)
        self._found = torch.zeros(2, context.target_count, dtype=sum_dtype(context.dtype), device=context.device)

    def read(self, projected: Tensor, tile: Tile, part: slice, gradient: Tensor | None) -> Tensor | None:
        targets, numbers = tile.targets[part], upload(tile.target_numbers[part], self.context.device)
        guesses = first_guesses(projected)
        if self._temperature != 1:
            projected = projected.to(sum_dtype(projected.dtype)).div_(self._temperature)
        losses, found = losses_and_gradient(projected, targets, guesses)
        if gradient is not None:
            return found.mul_(gradient[numbers].unsqueeze(1) / -self._temperature)
        self._found[:, numbers] = torch.stack([-losses, guesses == targets]).to(self._found.dtype)
        return None

    def result(self, link: Tensor | None) -> Tensor:
        logprobs, self._correct = self.context.parallelism.ranks.sum(self._found)
        return logprobs

    def output(self, value: Tensor, balance: Tensor | None) -> Output:
        return Output(value, self._correct, balance)


class HiddenStates(Head):
    """The backbone's output: a hidden state for each token of the stream, and for the last tile's padding.

    With `routers` it also returns the MoE routers' logits, from which the caller computes a load-balancing loss.
    """

    uses_lm_head = needs_vocabulary = False

    def __init__(self, padded_tokens: int, routers: bool = False) -> None:
        super().__init__(routers)
        self._padded_tokens = padded_tokens
        self._whole: Tensor | None = None

    def reserved_bytes(self, model: PreTrainedModel) -> int:
        """Leave room for what TRL holds: the result, a copy of its labelled tokens, and that copy's gradient.

        The gradient is held twice, in fp32 and in the model's dtype.
        """
        config = text_config(model)
        logits = config.num_hidden_layers * count_experts(config) if self.routers else 0
        return self._padded_tokens * (config.hidden_size + logits) * (3 * model.dtype.itemsize + 4)

    def begin(self, context: CallContext, handoff: Handoff) -> None:
        self.context, self._sharing = context, (context.parallelism.ranks, context.parallelism.grid)
        self._watched = handoff.router_logits = RouterLogits(context.model) if self.routers else None

    def chunks(self, tile: Tile) -> Iterator[tuple[Tensor, slice]]:
        yield torch.arange(len(tile.places), device=self.context.device), slice(tile.start, tile.stop)

    def project(self, hidden: Tensor) -> Tensor:
        return run_final_norm(self.context.model, hidden)

    def read(self, projected: Tensor, tile: Tile, part: slice, gradient: Tensor | None) -> Tensor | None:
        if gradient is not None:
            return own_slice(*self._sharing, gradient[part])
        if self._whole is None:
            self._whole = projected.new_empty(self.context.tiles[-1].stop, *projected.shape[1:])
        self._whole[part] = whole_tile(*self._sharing, projected)
        return None

    def result(self, link: Tensor | None) -> Tensor:
        watched, whole, self._whole = self._watched, self._whole, None
        self._logits = [self._logits_of(watched, router, link) for router in list(watched.logits)] if watched else []
        assert whole is not None
        return whole

    def output(self, value: Tensor, balance: Tensor | None) -> Output:
        logits, self._logits = self._logits, []  # autograd keeps this head alive until the backward pass
        return Output(value, router_logits=logits)

    def at(self, output: Output, tokens: Tensor) -> Output:
        """Return the `output` of only these tokens."""
        index = upload(tokens, self.context.device)
        return Output(output.value[index], router_logits=[logits[index] for logits in output.router_logits])

    def _logits_of(self, watched: RouterLogits, router: nn.Module, link: Tensor | None) -> Tensor:
        whole = torch.cat([whole_tile(*self._sharing, logits) for logits in watched.logits.pop(router).values()])
        return whole if link is None else node(whole, link, [], partial(self._keep_gradient, watched, router))

    def _keep_gradient(self, watched: RouterLogits, router: nn.Module, grad: Tensor) -> Gradients:
        tiles = self.context.tiles
        watched.gradients[router] = {x.start: own_slice(*self._sharing, grad[x.start : x.stop]) for x in tiles}
        return []


def part_of(whole: Tensor, ranks: int) -> Tensor:
    """Return `whole` with its value divided by `ranks` and its gradient unchanged.

    Use it when every rank has the full value but only its own part of the gradient. Summing over the ranks then gives
    the right value and the right gradient.
    """
    return whole if ranks == 1 else whole - whole.detach() * (1 - 1 / ranks)


def first_guesses(logits: Tensor) -> Tensor:
    """Return `logits.argmax(-1)`. It finds the best group of logits first, since on a CPU `amax` is much faster."""
    if (size := math.gcd(logits.shape[1], 128)) < 16:
        return logits.argmax(-1)
    groups = logits.unflatten(1, (-1, size))
    best = groups.amax(-1).argmax(-1)
    return best * size + groups.take_along_dim(best[:, None, None], 1).squeeze(1).argmax(-1)


def losses_and_gradient(logits: Tensor, targets: Tensor, guesses: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's cross-entropy, and the gradient of their sum. The gradient overwrites fp32 `logits`."""
    wide, targets, guesses = sum_dtype(logits.dtype), targets.unsqueeze(1), guesses.unsqueeze(1)
    margins = logits.gather(1, guesses).to(wide) - logits.gather(1, targets)
    if logits.dtype == wide:
        probabilities = torch.softmax(logits, -1, out=logits.detach())
    else:
        probabilities = logits.softmax(-1, dtype=wide)
    # The target's probability may underflow to 0, but the largest cannot. So compute the loss from the largest.
    losses = margins - probabilities.gather(1, guesses).log()
    return losses.squeeze(1), probabilities.scatter_add_(1, targets, torch.full_like(losses, -1))
