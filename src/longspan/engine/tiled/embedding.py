"""The first stage: from tokens to the first layer's input, and to any inputs that layers have of their own."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from longspan.engine.hf.embed_and_head import Arguments, run_front, whole_row_frequencies
from longspan.engine.tiled.autograd import Gradients, GradientSums, node, trainable
from longspan.engine.tiled.context import Walk
from longspan.engine.tiled.replay import RandomState
from longspan.engine.tiled.side_tensors import Key, Pass, Ports
from longspan.errors import Refused
from longspan.swap import swapped


class Stored(NamedTuple):
    """Stands for a layer's argument that waits in the store."""

    key: Key
    needs_gradient: bool


class TiledEmbedding:
    def __init__(self, walk: Walk, tokens: Tensor, last_position: int) -> None:
        """`tokens` is the flattened batch: ids, or embeddings that may need a gradient themselves."""
        self.walk, self.tokens, self.last_position = walk, tokens, last_position
        self.inputs = trainable(walk.outer_parameters)
        if takes_gradient := tokens.requires_grad and torch.is_grad_enabled():
            self.inputs.append(tokens)
        self.sums = GradientSums(self.inputs)
        if takes_gradient:
            self.tokens = self.sums.twins[-1]
        self.random_states: list[RandomState] = []

    def forward(self) -> Tensor | None:
        """Store each tile's hidden states and record its layers' arguments. Returns a link if anything here trains."""
        walk, trains = self.walk, False
        with self._running():
            for index in range(len(walk.tiles)):
                self.random_states.append(RandomState(walk.device))
                hidden, arguments = self._run(index, Ports(walk.store, Pass.FORWARD))
                walk.store.put(("hidden", 0, index), hidden)
                walk.arguments.append(arguments)
                stored = (x for each in arguments for x in (*each.args, *each.kwargs.values()) if isinstance(x, Stored))
                trains |= hidden.requires_grad or any(x.needs_gradient for x in stored)
        return node(walk.new_link(), None, self.inputs, self.backward) if trains and self.inputs else None

    def backward(self, _: Tensor) -> Gradients:
        walk = self.walk
        with walk.running(), torch.enable_grad(), self._running() as tables:
            for table in tables:
                table.grad = torch.zeros_like(table, dtype=table.grad_dtype)
            for index in walk.store.ahead(range(len(walk.tiles)), lambda index: [("gradient", index)]):
                with self.random_states[index].replayed():
                    hidden = self._run(index, ports := Ports(walk.store, Pass.BACKWARD))[0]
                ports.backward([(hidden, walk.take_gradient(index, hidden))], self.sums.twins)
        return self.sums.take(walk.summing)

    @contextmanager
    def _running(self) -> Iterator[list[Tensor]]:
        """Gives the twins that get a few rows of gradient from a tile, and not a dense vocabulary x hidden."""
        model, tables = self.walk.model, [self.tokens] * self.tokens.requires_grad
        with ExitStack() as stack:
            stack.enter_context(self.sums.installed(model))
            stack.enter_context(whole_row_frequencies(model, self.last_position))
            for module in model.modules() if not self.tokens.is_floating_point() else ():
                if isinstance(module, nn.Embedding) and any(module.weight is twin for twin in self.sums.twins):
                    stack.enter_context(swapped(module, "sparse", True))
                    tables.append(module.weight)
            yield tables

    def _run(self, index: int, ports: Ports) -> tuple[Tensor, list[Arguments]]:
        walk, tile, tokens = self.walk, self.walk.tiles[index], self.tokens
        rows = (
            nn.functional.embedding(tile.places, tokens, sparse=True)
            if tokens.is_floating_point()
            else tokens[tile.places]
        )
        with walk.autocast():
            hidden, calls = run_front(walk.model, rows, tile.positions)
        common = {id(x) for x in tree_leaves(calls[0])} & {id(x) for x in tree_leaves(calls[-1])}

        def keep(depth: int, name: int | str, value: Any) -> Any:
            if (
                isinstance(value, Tensor)
                and value.is_floating_point()
                and (value.requires_grad or id(value) not in common)
            ):
                ports.write(key := ("argument", depth, index, name), value)
                return Stored(key, value.requires_grad)
            if isinstance(value, tuple) and any(getattr(x, "requires_grad", False) for x in value):
                raise Refused(f"The layers of {type(walk.model).__name__} are passed trainable tables.")
            return value

        return hidden, [calls[each].map(partial(keep, depth)) for depth, each in enumerate(walk.depths)]
