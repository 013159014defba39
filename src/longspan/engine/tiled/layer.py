"""One decoder layer, run tile by tile: forward without a graph, backward by recomputing one tile at a time.

Where memory is spare, a tile keeps its graph instead.
"""

from collections import UserDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longspan.engine.fused.inplace_ops import ENDS_IN_A_SUM, shortcuts
from longspan.engine.hf.attention_interface import Attend, Request, tiled_attention
from longspan.engine.hf.recurrence import mix, mixer_of
from longspan.engine.tiled.attention import Call, LayerAttention
from longspan.engine.tiled.autograd import Gradients, GradientSums, node, trainable
from longspan.engine.tiled.context import Walk
from longspan.engine.tiled.embedding import Stored
from longspan.engine.tiled.replay import RandomState
from longspan.engine.tiled.side_tensors import Pass, Ports, Shared
from longspan.errors import Refused
from longspan.swap import swapped


class _ReachedAttention(Exception):
    pass


class _Graph(NamedTuple):
    hidden: Tensor
    output: Tensor
    ports: Ports
    request: Request | None = None  # of a kept graph, which has the tile's keys and values


class TiledLayer:
    def __init__(self, walk: Walk, depth: int, link: Tensor | None) -> None:
        """`link` is the previous stage's, or None if nothing before this layer trains."""
        self.walk, self.depth, self.link = walk, depth, link
        self.module = walk.layers[depth]
        self.mixer = mixer_of(self.module)
        self.parameters = trainable(self.module.parameters())
        self.trains = link is not None or bool(self.parameters)
        self.keeps_attention = self.trains and walk.settings.keep_attention
        self.attention: LayerAttention | None = None  # until the layer has asked for it
        self.random_states: list[RandomState] = []
        self.carried: list[str] = []  # the names of the mixer's state
        self.mode = self._mode()
        self.kept: dict[int, _Graph] = {}  # by tile
        self.sums: GradientSums | None = None  # whose twins the kept graphs lead to
        # After the last layer only labelled tokens matter. Of a tile without any it needs just the keys and values.
        is_last = depth == len(walk.layers) - 1 and not (self.mixer or walk.balance)
        self.is_idle = [is_last and not x.has_labels and walk.has_labels for x in walk.tiles]

    def forward(self) -> Tensor | None:
        walk, keeps = self.walk, list(map(self._keeps_graph, range(len(self.walk.tiles))))
        self.sums = GradientSums(self.parameters) if any(keeps) else None
        twins = self.sums.installed(self.module) if self.sums else nullcontext()
        with walk.arrivals.present(self.depth, then=self.depth + 1), twins, self._shortcuts():
            for index in self._reading(range(len(walk.tiles)), then=[("hidden", self.depth + 1, 0)]):
                self.random_states.append(RandomState(walk.device))
                with torch.set_grad_enabled(keeps[index]):
                    if keeps[index]:
                        self._forward_with_graph(index)
                    else:
                        self._forward(index)
                walk.progress.layer_done(walk.tiles[index])
        self._discard()
        return node(walk.new_link(), self.link, self.parameters, self.backward) if self.trains else None

    def backward(self, _: Tensor) -> Gradients:
        walk, sums, self.sums = self.walk, self.sums or GradientSums(self.parameters), None
        with walk.running():
            if self._mode() != self.mode:
                raise Refused(
                    "The model's mode or adapters changed between its forward and backward pass, which recomputes "
                    "each layer. Call backward() before train(), eval() or switching adapters."
                )
            self._backpropagate_tiles(sums)
            self._discard()
        if walk.units.are_sharded:  # every rank must reduce the same gradients, whichever experts it has used
            sums.fill()
        return sums.take(walk.summing)

    def _keeps_graph(self, index: int) -> bool:
        walk = self.walk
        rest = 1 - walk.tiles[index].start / walk.tiles[-1].stop
        is_wanted = self.trains and not self.is_idle[index]
        return is_wanted and walk.settings.keeps_graph(len(walk.layers) - 1 - self.depth, rest)

    def _forward(self, index: int) -> None:
        store, ports = self.walk.store, Ports(self.walk.store, Pass.FORWARD)
        hidden = (store.peek if self.trains else store.take)(("hidden", self.depth, index))
        if self.is_idle[index]:
            self._append(index, self._run_to_attention(index, hidden, ports))
        else:
            store.put(("hidden", self.depth + 1, index), self._run(index, hidden, ports, partial(self._attend, index)))

    def _forward_with_graph(self, index: int) -> None:
        walk, ports, requests = self.walk, Ports(self.walk.store, Pass.FORWARD), []
        hidden = walk.store.take(("hidden", self.depth, index)).requires_grad_(self.link is not None)

        def attend(request: Request) -> Tensor:
            requests.append(request)
            call, attention = Call.draw(walk.tiles[index], request), self._attention(request)
            with torch.no_grad():
                results = attention.forward(call, request.q, request.sinks, request.k, request.v)
            return attention.attach(call, request, *results)

        output = self._run(index, hidden, ports, attend)
        walk.store.put(("hidden", self.depth + 1, index), output)
        self.kept[index] = _Graph(hidden, output, ports, *requests)

    def _backpropagate_tiles(self, sums: GradientSums) -> None:
        walk, built = self.walk, len(self.walk.tiles)
        with ExitStack() as stack:
            stack.enter_context(walk.arrivals.present(self.depth, then=None if self.link is None else self.depth - 1))
            if len(self.kept) < len(walk.tiles):
                stack.enter_context(sums.installed(self.module))
                stack.enter_context(self._shortcuts(graph_only=True))
            for index in walk.store.ahead(range(built)[::-1], self._backward_keys, [("hidden", self.depth - 1, 0)]):
                if self.attention:
                    wanted = self.attention.pages.to_rebuild(walk.tiles, index, built)
                    self._rebuild_keys_and_values(wanted, index)
                    built -= len(wanted)
                if index in self.kept:
                    self._backpropagate(index, self.kept.pop(index), sums.twins)
                else:
                    self._recompute(index, sums.twins)

    def _recompute(self, index: int, parameters: Sequence[Tensor]) -> None:
        walk, ports = self.walk, Ports(self.walk.store, Pass.BACKWARD)
        hidden = walk.store.take(("hidden", self.depth, index)).requires_grad_(self.link is not None)
        with torch.enable_grad(), self.random_states[index].replayed():
            if not self.is_idle[index]:
                output = self._run(index, hidden, ports, partial(self._attend_again, index))
            else:
                request, output = self._run_to_attention(index, hidden, ports), hidden.detach()
                gradients = self._attention(request).key_gradients(walk.tiles[index])
                ports.roots += zip((request.k, request.v), gradients, strict=True)
        self._backpropagate(index, _Graph(hidden, output, ports), parameters)

    def _backpropagate(self, index: int, graph: _Graph, parameters: Sequence[Tensor]) -> None:
        walk, (hidden, output, ports, _) = self.walk, graph
        ports.backward(
            [] if self.is_idle[index] else [(output, walk.take_gradient(index, output))], [hidden, *parameters]
        )
        if hidden.grad is not None:
            walk.store.put(("gradient", index), hidden.grad)
        walk.progress.layer_done(walk.tiles[index], backward=True)

    def _rebuild_keys_and_values(self, indices: Sequence[int], next_tile: int) -> None:
        """Run each tile as far as attention, which costs little beside storing every layer's K/V."""
        store = self.walk.store
        for index in self._reading(indices):
            if index in self.kept and (request := self.kept[index].request):
                self._append(index, request)
                continue
            with self.random_states[index].replayed():
                hidden = store.peek(("hidden", self.depth, index))
                store.prefetch([("hidden", self.depth, next_tile)])  # again, if that was it
                self._append(index, self._run_to_attention(index, hidden, Ports(store, Pass.AGAIN)))

    def _run(self, index: int, hidden: Tensor, ports: Ports, attend: Attend) -> Tensor:
        """The stock layer on one tile. Checkpointing, which Trainer may have switched on, would only repeat it."""
        walk, calls = self.walk, 0

        def counted(request: Request) -> Tensor:
            nonlocal calls
            if (calls := calls + 1) > 1:
                raise self._not_once("more than once")
            return attend(request)

        def argument(_: int | str, value: Any) -> Any:
            if isinstance(value, Stored):
                return ports.read(*value)
            return Shared(ports, index) if isinstance(value, UserDict) else value

        args, kwargs = walk.arguments[index][self.depth].map(argument)
        with ExitStack() as stack:
            stack.enter_context(walk.autocast())
            stack.enter_context(tiled_attention(walk.config, counted))
            stack.enter_context(swapped(self.module, "gradient_checkpointing", False))
            if walk.config._experts_implementation == "auto":
                # Without gradients a GPU would get batched_mm for a short tile, which copies an expert for each token.
                stack.enter_context(swapped(walk.config, "_experts_implementation_internal", "grouped_mm"))
            stack.enter_context(self._carrying(index, ports))
            if walk.balance and ports.kind is not Pass.AGAIN:
                stack.enter_context(walk.balance.watching(self.module, walk.tiles[index], ports))
            output = self.module(hidden, *args, **kwargs)
        if not (calls or self.mixer):
            raise self._not_once("not at all")
        if not isinstance(output, Tensor):
            raise Refused(f"{type(self.module).__name__} returns more than its hidden states.")
        return output

    def _run_to_attention(self, index: int, hidden: Tensor, ports: Ports) -> Request:
        requests = []

        def stop(request: Request) -> Tensor:
            requests.append(request)
            raise _ReachedAttention

        with suppress(_ReachedAttention):
            self._run(index, hidden, ports, stop)
        return requests.pop()

    @contextmanager
    def _carrying(self, index: int, ports: Ports) -> Iterator[None]:
        """Give the mixer the state that the tile before has left, and keep the state that this one leaves."""
        if not (mixer := self.mixer):
            yield
            return
        walk, tile, forward = self.walk, self.walk.tiles[index], mixer.forward

        def run(hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
            names = self.carried if index and walk.tiles[index - 1].continues else ()
            before = {name: ports.read(("state", self.depth, index, name)) for name in names}
            output, after = mix(
                mixer, forward, tile.documents, tile.continues, walk.ranks, walk.grid, before, hidden_states
            )
            self.carried = list(after)
            for name in after if tile.continues else ():
                ports.write(("state", self.depth, index + 1, name), after[name])
            return output

        with swapped(mixer, "forward", run):
            yield

    def _attention(self, request: Request) -> LayerAttention:
        self.attention = self.attention or self.walk.attention_for(self.depth, request)
        return self.attention

    def _append(self, index: int, request: Request) -> None:
        self._attention(request).append(self.walk.tiles[index], request.k, request.v)

    def _attend(self, index: int, request: Request) -> Tensor:
        call = Call.draw(self.walk.tiles[index], request)
        out, lse = self._attention(request).forward(call, request.q, request.sinks, request.k, request.v)
        if self.keeps_attention:
            self.walk.store.put(("out", self.depth, index), out)
            self.walk.store.put(("lse", self.depth, index), lse)
        return out

    def _attend_again(self, index: int, request: Request) -> Tensor:
        call, attention = Call.draw(self.walk.tiles[index], request), self._attention(request)
        if self.keeps_attention:
            out, lse = (self.walk.store.take((name, self.depth, index)) for name in ("out", "lse"))
        else:
            out, lse = attention.forward(call, request.q, request.sinks)
        return attention.attach(call, request, out, lse)

    def _shortcuts(self, graph_only: bool = False) -> Any:
        walk = self.walk
        skips = graph_only and walk.config.model_type in ENDS_IN_A_SUM
        return shortcuts(self.module, walk.autocast.enabled, walk.dtype, skips, walk.settings.liger)

    def _discard(self) -> None:
        if self.attention:
            self.attention.pages.discard()

    def _reading(self, indices: Sequence[int], then: Iterable[Hashable] = ()) -> Iterator[int]:
        """The tiles' numbers, with their inputs fetched ahead."""
        return self.walk.store.ahead(indices, lambda index: [("hidden", self.depth, index)], then)

    def _backward_keys(self, index: int) -> list[Hashable]:
        return [*((name, self.depth, index) for name in ("hidden", "out", "lse")), ("gradient", index)]

    def _mode(self) -> list[object]:
        """What a recomputation relies on and a caller can switch: dropout, and PEFT's choice of adapters."""
        switches = ("training", "_active_adapter", "_disable_adapters")
        return [vars(module).get(name) for module in self.module.modules() for name in switches]

    def _not_once(self, how: str) -> Refused:
        return Refused(
            f"Layer {self.depth} called transformers' attention interface {how}, so its tiles would not see each "
            "other. Undo whatever patched its attention, or run the model unprepared."
        )
