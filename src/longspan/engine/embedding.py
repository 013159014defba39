"""The first stage: from tokens to the first layer's input."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from longspan.engine.ends import run_front, whole_row_frequencies
from longspan.engine.graph import Gradients, GradientSums, node, trainable
from longspan.engine.swap import swapped
from longspan.engine.walk import Walk


def embed(walk: Walk, tokens: Tensor, last_position: int) -> Tensor | None:
    """Store each tile's hidden states and record its layers' arguments. Returns a link if anything here trains.

    `tokens` is the flattened batch: ids, or embeddings that may need a gradient themselves.
    A lookup's graph holds little more than its ids, so it is kept and nothing is recomputed.
    """
    inputs = trainable(walk.outer_parameters())
    if tokens.requires_grad and torch.is_grad_enabled():
        inputs.append(tokens)
    sums = GradientSums(inputs)
    tables: list[Tensor] = []  # twins that get a few rows of gradient from a tile, not a dense vocabulary x hidden
    if inputs and inputs[-1] is tokens:
        tokens = sums.twins[-1]
        tables.append(tokens)
    edges: list[GradientEdge] = []

    with ExitStack() as stack:
        stack.enter_context(walk.autocast())
        stack.enter_context(sums.installed(walk.model))
        stack.enter_context(whole_row_frequencies(walk.model, last_position))
        for module in walk.model.modules():
            if isinstance(module, nn.Embedding) and module.weight.requires_grad and not tokens.is_floating_point():
                stack.enter_context(swapped(module, "sparse", True))
                tables.append(module.weight)
        for index, tile in enumerate(walk.tiles):
            hidden, arguments = run_front(walk.model, _rows(tokens, tile.places), tile.positions)
            walk.store.put(("hidden", 0, index), hidden)
            walk.arguments.append(arguments)
            if inputs and hidden.requires_grad:
                edges.append(get_gradient_edge(hidden))

    def backward(_: Tensor) -> Gradients:
        with walk.running():
            for table in tables:
                table.grad = torch.zeros_like(table, dtype=table.grad_dtype)
            for index in walk.store.ahead(range(len(edges)), lambda index: [("gradient", index)]):
                torch.autograd.backward(edges[index], walk.take_gradient(index), inputs=sums.twins)
        return sums.take(walk.summing)

    return node(walk.new_link(), None, inputs, backward) if edges else None


def _rows(tokens: Tensor, places: Tensor) -> Tensor:
    return nn.functional.embedding(places, tokens, sparse=True) if tokens.is_floating_point() else tokens[places]
