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

from longspan.engine.fused.inplace_ops import ENDS_IN_A_SUM, fused_forwards
from longspan.engine.hf.attention_interface import Attend, AttentionRequest, tiled_attention
from longspan.engine.hf.recurrence import mix, mixer_of
from longspan.engine.tiled.attention import AttentionCall, LayerAttention
from longspan.engine.tiled.autograd import Gradients, GradientSums, node, trainable
from longspan.engine.tiled.context import CallContext
from longspan.engine.tiled.embedding import StoredArgument
from longspan.engine.tiled.replay import RandomState
from longspan.engine.tiled.side_tensors import Pass, SharedKV, SideTensors
from longspan.errors import Refused
from longspan.swap import swapped


class _ReachedAttention(Exception):
    pass


class _Graph(NamedTuple):
    hidden: Tensor
    output: Tensor
    side: SideTensors
    request: AttentionRequest | None = None  # of a kept graph, which has the tile's keys and values


class TiledLayer:
    def __init__(self, context: CallContext, depth: int, link: Tensor | None) -> None:
        """`link` is the previous stage's, or None if nothing before this layer trains."""
        self.context, self.depth, self.link = context, depth, link
        self.module = context.layers[depth]
        self.mixer = mixer_of(self.module)
        self.parameters = trainable(self.module.parameters())
        self.trains = link is not None or bool(self.parameters)
        self.keeps_attention = self.trains and context.plan.keep_attention
        self.attention: LayerAttention | None = None  # until the layer has asked for it
        self.random_states: list[RandomState] = []
        self.carried: list[str] = []  # the names of the mixer's state
        self.mode = self._mode()
        self.kept: dict[int, _Graph] = {}  # by tile
        self.sums: GradientSums | None = None  # whose aliases the kept graphs lead to
        # After the last layer only labelled tokens matter. Of a tile without any it needs just the keys and values.
        is_last = depth == len(context.layers) - 1 and not (self.mixer or context.aux_loss)
        self.is_idle = [is_last and not x.has_labels and context.has_labels for x in context.tiles]

    def forward(self) -> Tensor | None:
        context, keeps = self.context, list(map(self._keeps_graph, range(len(self.context.tiles))))
        self.sums = GradientSums(self.parameters) if any(keeps) else None
        aliases = self.sums.installed(self.module) if self.sums else nullcontext()
        with context.prefetcher.present(self.depth, then=self.depth + 1), aliases, self._fused():
            for index in self._reading(range(len(context.tiles)), then=[("hidden", self.depth + 1, 0)]):
                self.random_states.append(RandomState(context.device))
                with torch.set_grad_enabled(keeps[index]):
                    if keeps[index]:
                        self._forward_with_graph(index)
                    else:
                        self._forward(index)
                context.progress.layer_done(context.tiles[index])
        self._discard()
        return node(context.new_link(), self.link, self.parameters, self.backward) if self.trains else None

    def backward(self, _: Tensor) -> Gradients:
        context, sums, self.sums = self.context, self.sums or GradientSums(self.parameters), None
        with context.running():
            if self._mode() != self.mode:
                raise Refused(
                    "The model's mode or adapters changed between its forward and backward pass, which recomputes "
                    "each layer. Call backward() before train(), eval() or switching adapters."
                )
            self._backpropagate_tiles(sums)
            self._discard()
        if context.sharding.are_sharded:  # every rank must reduce the same gradients, whichever experts it has used
            sums.fill()
        return sums.take(context.summing)

    def _keeps_graph(self, index: int) -> bool:
        context = self.context
        rest = 1 - context.tiles[index].start / context.tiles[-1].stop
        is_wanted = self.trains and not self.is_idle[index]
        return is_wanted and context.plan.keeps_graph(len(context.layers) - 1 - self.depth, rest)

    def _forward(self, index: int) -> None:
        store, side = self.context.store, SideTensors(self.context.store, Pass.FORWARD)
        hidden = (store.peek if self.trains else store.take)(("hidden", self.depth, index))
        if self.is_idle[index]:
            self._append(index, self._run_to_attention(index, hidden, side))
        else:
            store.put(("hidden", self.depth + 1, index), self._run(index, hidden, side, partial(self._attend, index)))

    def _forward_with_graph(self, index: int) -> None:
        context, side, requests = self.context, SideTensors(self.context.store, Pass.FORWARD), []
        hidden = context.store.take(("hidden", self.depth, index)).requires_grad_(self.link is not None)

        def attend(request: AttentionRequest) -> Tensor:
            requests.append(request)
            call, attention = AttentionCall.draw(context.tiles[index], request), self._attention(request)
            with torch.no_grad():
                results = attention.forward(call, request.q, request.sinks, request.k, request.v)
            return attention.attach(call, request, *results)

        output = self._run(index, hidden, side, attend)
        context.store.put(("hidden", self.depth + 1, index), output)
        self.kept[index] = _Graph(hidden, output, side, *requests)

    def _backpropagate_tiles(self, sums: GradientSums) -> None:
        context, built = self.context, len(self.context.tiles)
        with ExitStack() as stack:
            stack.enter_context(
                context.prefetcher.present(self.depth, then=None if self.link is None else self.depth - 1)
            )
            if len(self.kept) < len(context.tiles):
                stack.enter_context(sums.installed(self.module))
                stack.enter_context(self._fused(graph_only=True))
            for index in context.store.ahead(range(built)[::-1], self._backward_keys, [("hidden", self.depth - 1, 0)]):
                if self.attention:
                    wanted = self.attention.pages.to_rebuild(context.tiles, index, built)
                    self._rebuild_keys_and_values(wanted, index)
                    built -= len(wanted)
                if index in self.kept:
                    self._backpropagate(index, self.kept.pop(index), sums.aliases)
                else:
                    self._recompute(index, sums.aliases)

    def _recompute(self, index: int, parameters: Sequence[Tensor]) -> None:
        context, side = self.context, SideTensors(self.context.store, Pass.BACKWARD)
        hidden = context.store.take(("hidden", self.depth, index)).requires_grad_(self.link is not None)
        with torch.enable_grad(), self.random_states[index].replayed():
            if not self.is_idle[index]:
                output = self._run(index, hidden, side, partial(self._attend_again, index))
            else:
                request, output = self._run_to_attention(index, hidden, side), hidden.detach()
                gradients = self._attention(request).key_gradients(context.tiles[index])
                side.roots += zip((request.k, request.v), gradients, strict=True)
        self._backpropagate(index, _Graph(hidden, output, side), parameters)

    def _backpropagate(self, index: int, graph: _Graph, parameters: Sequence[Tensor]) -> None:
        context, (hidden, output, side, _) = self.context, graph
        side.backward(
            [] if self.is_idle[index] else [(output, context.take_gradient(index, output))], [hidden, *parameters]
        )
        if hidden.grad is not None:
            context.store.put(("gradient", index), hidden.grad)
        context.progress.layer_done(context.tiles[index], backward=True)

    def _rebuild_keys_and_values(self, indices: Sequence[int], next_tile: int) -> None:
        """Run each tile as far as attention, which costs little beside storing every layer's K/V."""
        store = self.context.store
        for index in self._reading(indices):
            if index in self.kept and (request := self.kept[index].request):
                self._append(index, request)
                continue
            with self.random_states[index].replayed():
                hidden = store.peek(("hidden", self.depth, index))
                store.prefetch([("hidden", self.depth, next_tile)])  # again, if that was it
                self._append(index, self._run_to_attention(index, hidden, SideTensors(store, Pass.AGAIN)))

    def _run(self, index: int, hidden: Tensor, side: SideTensors, attend: Attend) -> Tensor:
        """The stock layer on one tile. Checkpointing, which Trainer may have switched on, would only repeat it."""
        context, calls = self.context, 0

        def counted(request: AttentionRequest) -> Tensor:
            nonlocal calls
            if (calls := calls + 1) > 1:
                raise self._not_once("more than once")
            return attend(request)

        def argument(_: int | str, value: Any) -> Any:
            if isinstance(value, StoredArgument):
                return side.read(*value)
            return SharedKV(side, index) if isinstance(value, UserDict) else value

        args, kwargs = context.arguments[index][self.depth].map(argument)
        with ExitStack() as stack:
            stack.enter_context(context.autocast())
            stack.enter_context(tiled_attention(context.config, counted))
            stack.enter_context(swapped(self.module, "gradient_checkpointing", False))
            if context.config._experts_implementation == "auto":
                # Without gradients a GPU would get batched_mm for a short tile, which copies an expert for each token.
                stack.enter_context(swapped(context.config, "_experts_implementation_internal", "grouped_mm"))
            stack.enter_context(self._carrying(index, side))
            if context.aux_loss and side.kind is not Pass.AGAIN:
                stack.enter_context(context.aux_loss.watching(self.module, context.tiles[index], side))
            output = self.module(hidden, *args, **kwargs)
        if not (calls or self.mixer):
            raise self._not_once("not at all")
        if not isinstance(output, Tensor):
            raise Refused(f"{type(self.module).__name__} returns more than its hidden states.")
        return output

    def _run_to_attention(self, index: int, hidden: Tensor, side: SideTensors) -> AttentionRequest:
        requests = []

        def stop(request: AttentionRequest) -> Tensor:
            requests.append(request)
            raise _ReachedAttention

        with suppress(_ReachedAttention):
            self._run(index, hidden, side, stop)
        return requests.pop()

    @contextmanager
    def _carrying(self, index: int, side: SideTensors) -> Iterator[None]:
        """Give the mixer the state that the tile before has left, and keep the state that this one leaves."""
        if not (mixer := self.mixer):
            yield
            return
        context, tile, forward = self.context, self.context.tiles[index], mixer.forward

        def run(hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
            names = self.carried if index and context.tiles[index - 1].continues else ()
            before = {name: side.read(("state", self.depth, index, name)) for name in names}
            output, after = mix(
                mixer, forward, tile.documents, tile.continues, context.ranks, context.grid, before, hidden_states
            )
            self.carried = list(after)
            for name in after if tile.continues else ():
                side.write(("state", self.depth, index + 1, name), after[name])
            return output

        with swapped(mixer, "forward", run):
            yield

    def _attention(self, request: AttentionRequest) -> LayerAttention:
        self.attention = self.attention or self.context.attention_for(self.depth, request)
        return self.attention

    def _append(self, index: int, request: AttentionRequest) -> None:
        self._attention(request).append(self.context.tiles[index], request.k, request.v)

    def _attend(self, index: int, request: AttentionRequest) -> Tensor:
        call = AttentionCall.draw(self.context.tiles[index], request)
        out, lse = self._attention(request).forward(call, request.q, request.sinks, request.k, request.v)
        if self.keeps_attention:
            self.context.store.put(("out", self.depth, index), out)
            self.context.store.put(("lse", self.depth, index), lse)
        return out

    def _attend_again(self, index: int, request: AttentionRequest) -> Tensor:
        call, attention = AttentionCall.draw(self.context.tiles[index], request), self._attention(request)
        if self.keeps_attention:
            out, lse = (self.context.store.take((name, self.depth, index)) for name in ("out", "lse"))
        else:
            out, lse = attention.forward(call, request.q, request.sinks)
        return attention.attach(call, request, out, lse)

    def _fused(self, graph_only: bool = False) -> Any:
        context = self.context
        skips = graph_only and context.config.model_type in ENDS_IN_A_SUM
        return fused_forwards(self.module, context.autocast.enabled, context.dtype, skips, context.plan.liger)

    def _discard(self) -> None:
        if self.attention:
            self.attention.pages.discard()

    def _reading(self, indices: Sequence[int], then: Iterable[Hashable] = ()) -> Iterator[int]:
        """The tiles' numbers, with their inputs fetched ahead."""
        return self.context.store.ahead(indices, lambda index: [("hidden", self.depth, index)], then)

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
