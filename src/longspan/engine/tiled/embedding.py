"""The first stage: embed each tile's tokens, and record the other arguments that the model passes to each layer."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from longspan.engine.hf.embed_and_head import Arguments, run_embedding, whole_row_frequencies
from longspan.engine.tiled.autograd import Gradients, GradientSums, node, trainable
from longspan.engine.tiled.context import CallContext, Handoff, running_stage
from longspan.engine.tiled.replay import ModuleState, RandomState
from longspan.engine.tiled.side_tensors import Key, Pass, SideTensors
from longspan.utils.errors import Refused
from longspan.utils.swap import swapped


class StoredArgument(NamedTuple):
    """A placeholder for a layer's argument whose tensor is in the store."""

    key: Key
    needs_gradient: bool


class TiledEmbedding:
    def __init__(
        self, context: CallContext, handoff: Handoff, tokens: Tensor, last_position: int, link: Tensor | None
    ) -> None:
        """`tokens` is the flattened batch: ids, or embeddings that may need a gradient themselves.

        `link` comes from the vision tower, if that trains.
        """
        self.context, self.handoff, self.link = context, handoff, link
        self.tokens, self.last_position = tokens, last_position
        self.inputs = trainable(context.outer_parameters)
        takes_gradient = tokens.requires_grad and torch.is_grad_enabled()
        if takes_gradient:
            self.inputs.append(tokens)
        self.sums = GradientSums(self.inputs)
        if takes_gradient:
            self.tokens = self.sums.aliases[-1]
        self.random_states: list[RandomState] = []
        is_revisited = self.inputs or link is not None or context.schedule.reruns
        self.state = ModuleState(context.outer_modules if is_revisited else (), context.sharding.are_sharded)
        self._version = None if tokens.is_inference() else tokens._version

    def forward(self) -> Tensor | None:
        """Store each tile's hidden states and record its layers' arguments.

        Returns the link for the next stage (see `autograd.py`), or None if nothing in this stage needs a gradient.
        """
        context, store = self.context, self.handoff.store
        trains = False
        with self._running():
            for index in range(len(context.tiles)):
                self.random_states.append(RandomState(context.device))
                side = SideTensors(store, Pass.FORWARD)
                with _made_leaves(context.model) as leaves:
                    hidden, arguments = self._run(index, side)
                side.check_leaves([hidden], [*self.sums.aliases, *leaves])
                store.put(("hidden", 0, index), hidden)
                self.handoff.arguments.append(arguments)
                trains |= hidden.requires_grad or any(map(_needs_gradient, arguments))
        if not (trains and self.inputs) and self.link is None:
            return None
        return node(context.new_link(), self.link, self.inputs, self.backward)

    def rerun(self) -> None:
        """Make the first layer's input again, since it was not held."""
        if self._version is not None and self.tokens._version != self._version:
            raise Refused(
                "input_ids or inputs_embeds changed between the forward and the backward pass, so the layers' inputs "
                "cannot be made again. Call backward() before writing to that tensor."
            )
        store = self.handoff.store
        with self.state.replayed(), self._running():
            for index in range(len(self.context.tiles)):
                with self.random_states[index].replayed():
                    store.put(("hidden", 0, index), self._run(index, SideTensors(store, Pass.AGAIN))[0])

    def backward(self, _: Tensor) -> Gradients:
        context, handoff = self.context, self.handoff
        with running_stage(context, handoff), self.state.replayed(), torch.enable_grad(), self._running() as tables:
            for table in tables:
                table.grad = torch.zeros_like(table, dtype=table.grad_dtype)
            for index in handoff.store.ahead(range(len(context.tiles)), lambda index: [("gradient", index)]):
                side = SideTensors(handoff.store, Pass.BACKWARD)
                with self.random_states[index].replayed(), _made_leaves(context.model) as leaves:
                    hidden = self._run(index, side)[0]
                side.backward([(hidden, handoff.take_gradient(index, hidden))], [*self.sums.aliases, *leaves])
        return self.sums.take(context.parallelism.summing)

    @contextmanager
    def _running(self) -> Iterator[list[Tensor]]:
        """Set the model up to embed tiles, and yield the aliases of the embedding tables that train.

        These tables get a sparse gradient from each tile: a few rows, not a dense [vocabulary, hidden] tensor.
        """
        model = self.context.model
        tables = [self.tokens] if self.tokens.requires_grad else []
        with ExitStack() as stack:
            stack.enter_context(self.sums.installed(model))
            stack.enter_context(whole_row_frequencies(model, self.last_position))
            if not self.tokens.is_floating_point():
                for module in model.modules():
                    if isinstance(module, nn.Embedding) and any(module.weight is x for x in self.sums.aliases):
                        stack.enter_context(swapped(module, "sparse", True))
                        tables.append(module.weight)
            yield tables

    def _run(self, index: int, side: SideTensors) -> tuple[Tensor, list[Arguments]]:
        context, tile = self.context, self.context.tiles[index]
        if self.tokens.is_floating_point():
            rows = nn.functional.embedding(tile.places, self.tokens, sparse=True)
        else:
            rows = self.tokens[tile.places]
        positions, visuals = tile.positions, None
        if features := self.handoff.features:
            positions, visuals = features.positions(index), features.of_tile(index, side.read)
        with context.autocast():
            hidden, calls = run_embedding(context.model, rows, positions, visuals)
        common = {id(x) for x in tree_leaves(calls[0])} & {id(x) for x in tree_leaves(calls[-1])}

        def keep(depth: int, name: int | str, value: Any) -> Any:
            is_activation = isinstance(value, Tensor) and value.is_floating_point()
            if is_activation and (value.requires_grad or id(value) not in common):
                key = "argument", depth, index, name
                side.write(key, value)
                return StoredArgument(key, value.requires_grad)
            if isinstance(value, tuple) and any(getattr(x, "requires_grad", False) for x in value):
                raise Refused(
                    f"{type(context.model).__name__} passes its layers a tuple of trainable tensors, such as position "
                    "tables, which cannot get gradients in tiles."
                )
            return value

        return hidden, [calls[each].map(partial(keep, depth)) for depth, each in enumerate(context.depths)]


@contextmanager
def _made_leaves(model: PreTrainedModel) -> Iterator[list[Tensor]]:
    """Collect the embedding outputs that `enable_input_require_grads` turns into leaves. Their gradient is unused."""
    leaves: list[Tensor] = []

    def note(_: nn.Module, __: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.requires_grad and output.is_leaf:
            leaves.append(output)

    with ExitStack() as hooks:
        for module in model.get_input_embeddings().modules():
            hooks.enter_context(module.register_forward_hook(note))
        yield leaves


def _needs_gradient(arguments: Arguments) -> bool:
    values = (*arguments.args, *arguments.kwargs.values())
    return any(isinstance(x, StoredArgument) and x.needs_gradient for x in values)
