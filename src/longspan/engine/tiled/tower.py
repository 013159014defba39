"""The stage before the embedding: the vision tower. It reads one image at a time, and is recomputed if it trains."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from longspan.engine.hf.vision import vision_parts
from longspan.engine.tiled.autograd import Gradients, GradientSums, check_leaves, node, trainable
from longspan.engine.tiled.context import CallContext, Handoff, running_stage
from longspan.engine.tiled.replay import ModuleState, RandomState
from longspan.engine.vision.features import Features


def run_tower_stage(context: CallContext, handoff: Handoff) -> Tensor | None:
    """Put the features into the store. Return the link for the embedding, or None if no tower trains."""
    # FSDP2 needs the same gradients from every rank, so in longspan's own loop a call without images gives zeros.
    gives_zeros = context.sharding.are_sharded and not context.parallelism.sums
    if not (handoff.features or gives_zeros):
        return None
    own = set.union(*vision_parts(context.model))
    parameters = trainable(x for x in context.model.parameters() if x in own)
    if handoff.features:
        return TiledTower(context, handoff, handoff.features, parameters).forward()
    return node(context.new_link(), None, parameters, partial(_zeros, parameters)) if parameters else None


class TiledTower:
    def __init__(self, context: CallContext, handoff: Handoff, features: Features, trained: Sequence[Tensor]) -> None:
        self.context, self.handoff, self.features, self.parameters = context, handoff, features, trained
        self.random_states: list[RandomState] = []
        self.state: ModuleState  # taken after the forward pass, in which transformers may add hooks of its own

    def forward(self) -> Tensor | None:
        context, self.features.trains = self.context, bool(self.parameters)
        # Autograd stays on in a frozen tower, so that `check_leaves` refuses a hook that uses a trained tensor.
        with self._running(), torch.set_grad_enabled(torch.is_grad_enabled() and not self.parameters):
            for numbers in self.features.rounds:
                self.random_states.append(RandomState(context.device))
                self.features.compute(numbers, lambda found: check_leaves([found], []))
                self.handoff.progress.still_working()
        if not self.parameters:
            return None
        self.state = ModuleState(context.outer_modules, context.sharding.are_sharded)
        return node(context.new_link(), None, self.parameters, self.backward)

    def backward(self, _: Tensor) -> Gradients:
        context, sums = self.context, GradientSums(self.parameters)
        with running_stage(context, self.handoff), self.state.replayed(), sums.installed(context.model):
            for numbers, random_state in zip(self.features.rounds, self.random_states, strict=True):
                with self._running(), torch.enable_grad(), random_state.replayed():
                    self.features.backpropagate(numbers, partial(_backward, sums.aliases))
                self.handoff.progress.still_working()
        if context.sharding.are_sharded:
            sums.fill()
        return sums.take(context.parallelism.summing)

    @contextmanager
    def _running(self) -> Iterator[None]:
        with self.features.running(), self.context.autocast():
            yield


def _zeros(parameters: Sequence[Tensor], _: Tensor) -> Gradients:
    return [torch.zeros_like(x, dtype=x.grad_dtype) for x in parameters]


def _backward(parameters: Sequence[Tensor], features: Tensor, gradient: Tensor) -> None:
    check_leaves([features], parameters)
    if features.requires_grad:
        with torch.autocast(features.device.type, enabled=False):
            torch.autograd.backward([features], [gradient], inputs=parameters)
