"""One decoder layer, run tile by tile: forward without a graph, backward by recomputing one tile at a time."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from longspan.engine.attention import Call, LayerAttention
from longspan.engine.bridge import Attend, tiled_attention
from longspan.engine.graph import Gradients, GradientSums, node, trainable
from longspan.engine.pages import Pages
from longspan.engine.replay import RandomState
from longspan.engine.shortcuts import shortcuts
from longspan.engine.swap import swapped
from longspan.engine.walk import Walk
from longspan.errors import Refused


class _ReachedAttention(Exception):
    pass


class TiledLayer:
    def __init__(self, walk: Walk, depth: int, link: Tensor | None) -> None:
        """`link` is the previous stage's, or None if nothing before this layer trains."""
        self.walk, self.depth, self.link = walk, depth, link
        self.module = walk.model.base_model.layers[depth]
        self.parameters = trainable(self.module.parameters())
        self.trains = link is not None or bool(self.parameters)
        self.keeps_attention = self.trains and walk.settings.keep_attention
        pages = Pages(walk.tiles[-1].stop, walk.settings.page_size(walk.exchange.grid.size), walk.store)
        self.attention = LayerAttention(pages, walk.settings.attn_impl, walk.exchange)
        self.random_states: list[RandomState] = []
        self.mode = self._mode()

    def forward(self) -> Tensor | None:
        walk, store = self.walk, self.walk.store
        weights = walk.arrivals.present(self.depth, then=self.depth + 1)
        with torch.no_grad(), weights, shortcuts(self.module, walk.autocast.enabled, walk.model.dtype):
            for index in self._reading(then=[("hidden", self.depth + 1, 0)]):
                hidden = (store.peek if self.trains else store.take)(("hidden", self.depth, index))
                self.random_states.append(RandomState(walk.device))
                store.put(("hidden", self.depth + 1, index), self._run(index, hidden, partial(self._attend, index)))
                walk.progress.layer_done(walk.tiles[index])
        self.attention.pages.discard()
        return node(walk.new_link(), self.link, self.parameters, self.backward) if self.trains else None

    def backward(self, _: Tensor) -> Gradients:
        walk, sums = self.walk, GradientSums(self.parameters)
        with walk.running():
            if self._mode() != self.mode:
                raise Refused(
                    "The model's mode or adapters changed between its forward and backward pass, which recomputes "
                    "each layer. Call backward() before train(), eval() or switching adapters."
                )
            weights = walk.arrivals.present(self.depth, then=None if self.link is None else self.depth - 1)
            with (
                weights,
                sums.installed(self.module),
                shortcuts(self.module, walk.autocast.enabled, walk.model.dtype, graph_only=True),
            ):
                self._rebuild_keys_and_values()
                last_to_first = range(len(walk.tiles))[::-1]
                for index in walk.store.ahead(last_to_first, self._backward_keys, [("hidden", self.depth - 1, 0)]):
                    self._backpropagate(index, sums.twins)
                    walk.progress.layer_done(walk.tiles[index], backward=True)
            self.attention.pages.discard()
        if walk.units.are_sharded:  # every rank must reduce the same gradients, whichever experts it has used
            sums.fill()
        return sums.take(walk.summing)

    def _backpropagate(self, index: int, parameters: Sequence[Tensor]) -> None:
        store = self.walk.store
        hidden = store.take(("hidden", self.depth, index)).requires_grad_(self.link is not None)
        with torch.enable_grad(), self.random_states[index].replayed():
            output = self._run(index, hidden, partial(self._attend_again, index))
        gradient = self.walk.take_gradient(index)
        if output.requires_grad:  # not if the layer's only trainable parameters are an inactive adapter's
            output.backward(gradient, inputs=[x for x in (hidden, *parameters) if x.requires_grad])
        if hidden.grad is not None:
            store.put(("gradient", index), hidden.grad)

    def _run(self, index: int, hidden: Tensor, attend: Attend) -> Tensor:
        """The stock layer on one tile. Checkpointing, which Trainer may have switched on, would only repeat it."""
        calls = 0

        def counted(q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float) -> Tensor:
            nonlocal calls
            calls += 1
            return attend(q, k, v, scale, dropout)

        walk = self.walk
        args, kwargs = walk.arguments[index][self.depth]
        with walk.autocast(), tiled_attention(walk.model.config), swapped(self.module, "gradient_checkpointing", False):
            output = self.module(hidden, *args, **kwargs, longspan_attend=counted)
        if calls != 1:
            raise Refused(
                f"Layer {self.depth} called transformers' attention interface {calls} times, not once, so its tiles "
                "would not see each other. Undo whatever patched its attention, or run the model unprepared."
            )
        return output

    def _attend(self, index: int, q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float) -> Tensor:
        call = Call.draw(self.walk.tiles[index], scale, dropout)
        out, lse = self.attention.forward(call, q, k, v)
        if self.keeps_attention:
            self.walk.store.put(("out", self.depth, index), out)
            self.walk.store.put(("lse", self.depth, index), lse)
        return out

    def _attend_again(self, index: int, q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float) -> Tensor:
        call = Call.draw(self.walk.tiles[index], scale, dropout)
        if self.keeps_attention:
            out, lse = (self.walk.store.take((name, self.depth, index)) for name in ("out", "lse"))
        else:
            out, lse = self.attention.forward(call, q)
        return self.attention.attach(call, q, k, v, out, lse)

    def _rebuild_keys_and_values(self) -> None:
        """Run each tile as far as attention, which costs little beside storing every layer's K/V."""
        store = self.walk.store
        for index in self._reading(then=self._backward_keys(len(self.walk.tiles) - 1)[1:]):
            with self.random_states[index].replayed(), suppress(_ReachedAttention):
                self._run(index, store.peek(("hidden", self.depth, index)), partial(self._append_only, index))

    def _append_only(self, index: int, q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float) -> Tensor:
        self.attention.append(self.walk.tiles[index], k, v)
        raise _ReachedAttention

    def _reading(self, then: Iterable[Hashable]) -> Iterator[int]:
        """The tiles' numbers, first to last, with their inputs fetched ahead."""
        return self.walk.store.ahead(range(len(self.walk.tiles)), lambda index: [("hidden", self.depth, index)], then)

    def _backward_keys(self, index: int) -> list[Hashable]:
        return [*((name, self.depth, index) for name in ("hidden", "out", "lse")), ("gradient", index)]

    def _mode(self) -> list[object]:
        """What a recomputation relies on and a caller can switch: dropout, and PEFT's choice of adapters."""
        switches = ("training", "_active_adapter", "_disable_adapters")
        return [vars(module).get(name) for module in self.module.modules() for name in switches]
