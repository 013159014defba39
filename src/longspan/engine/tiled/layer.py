"""One decoder layer, run tile by tile: forward without a graph, backward by recomputing one tile at a time.

When memory is spare, a tile keeps its autograd graph from the forward pass and is not recomputed. When memory is
short, the layer's input is not held, and a rerun of the layers before it makes it again (`engine/schedule.py`).
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from longspan.engine.hf.attention_interface import AttentionRequest
from longspan.engine.schedule import Sweep
from longspan.engine.tiled.attention import AttentionCall, LayerAttention
from longspan.engine.tiled.autograd import Gradients, GradientSums, node, trainable
from longspan.engine.tiled.context import CallContext, Handoff, KVExtent, running_stage
from longspan.engine.tiled.kv_buffer import KVBuffer, WindowKVBuffer
from longspan.engine.tiled.replay import ModuleState, RandomState
from longspan.engine.tiled.side_tensors import CARRIED, Key, Pass, SideTensors
from longspan.engine.tiled.stock_layer import StockLayer
from longspan.parallel.exchange import Exchange
from longspan.utils.errors import Refused


class _Graph(NamedTuple):
    hidden: Tensor
    output: Tensor
    side: SideTensors
    request: AttentionRequest | None = None  # set only for a kept graph; holds the tile's keys and values


class TiledLayer:
    def __init__(self, context: CallContext, handoff: Handoff, depth: int, link: Tensor | None) -> None:
        """`link` is the previous stage's autograd link, or None if nothing before this layer trains."""
        self.context, self.handoff, self.store = context, handoff, handoff.store
        self.depth, self.link = depth, link
        self.stock = StockLayer(context, handoff, depth)
        self.module = self.stock.module
        self.parameters = trainable(self.module.parameters())
        self.trains = link is not None or bool(self.parameters)
        self.is_revisited = self.trains or depth in context.schedule.rerun_counts  # whether it runs again at all
        self.has_attention = False  # whether attention's outputs are in the store
        self.attention: LayerAttention | None = None  # None until the layer first calls attention
        self.random_states: list[RandomState] = []
        self.state: ModuleState  # the modules' state at the end of the forward pass
        if (self.stock.mixers or self.stock.tempered) and context.holed_length:
            raise _holes_refused("a recurrent layer" if self.stock.mixers else "a temperature that grows with position")
        self.kept: dict[int, _Graph] = {}  # by tile
        self.sums: GradientSums | None = None  # set if any graph is kept, because kept graphs are built on its aliases
        # Only labelled tokens need the last layer's output. There, a tile with no labels is "idle": it computes only
        # its keys and values.
        only_attends = not (self.stock.mixers or self.stock.is_tokenwise or handoff.aux_loss)
        is_last = depth == len(context.layers) - 1 and only_attends
        self.is_idle = [is_last and not x.has_labels and context.has_labels for x in context.tiles]

    # Forward: tiles first to last, each attending to the keys and values of those before it.

    def forward(self) -> Tensor | None:
        context, tiles = self.context, self.context.tiles
        sweep, written = context.schedule.forward, list[Key]()
        keeps = [self._keeps_graph(index) for index in range(len(tiles))]
        with ExitStack() as stack:
            stack.enter_context(self.handoff.prefetcher.present(self.depth, then=self.depth + 1))
            if any(keeps):
                self.sums = GradientSums(self.parameters)
                stack.enter_context(self.sums.installed(self.module))
            stack.enter_context(self.stock.adapted())
            for index in self._reading(range(len(tiles)), then=[("hidden", self.depth + 1, 0)]):
                self.random_states.append(RandomState(context.device))
                # Leave autograd on in a frozen layer. It records nothing there unless a hook uses a trainable tensor,
                # which `check_leaves` then refuses.
                with torch.set_grad_enabled(keeps[index] or (torch.is_grad_enabled() and not self.trains)):
                    if keeps[index]:
                        self._forward_with_graph(index)
                    else:
                        written += self._forward(index, sweep, Pass.FORWARD)
                self.handoff.progress.layer_done(tiles[index])
        self._end_sweep(sweep, written)
        if self.is_revisited:
            self.state = ModuleState(self.module.modules(), context.sharding.are_sharded)
        return node(context.new_link(), self.link, self.parameters, self.backward) if self.trains else None

    def rerun(self, sweep: Sweep) -> None:
        """Repeat the forward pass, to make the next layer's input again."""
        tiles, written = self.context.tiles, list[Key]()
        with self.state.replayed(), self.handoff.prefetcher.present(self.depth, self.depth + 1), self.stock.adapted():
            for index in self.store.ahead(range(len(tiles)), self._rerun_keys, [("hidden", self.depth + 1, 0)]):
                with self.random_states[index].replayed():
                    written += self._forward(index, sweep, Pass.RERUN)
                self.handoff.progress.layer_done(tiles[index])
        self._end_sweep(sweep, written)

    def _forward(self, index: int, sweep: Sweep, kind: Pass) -> list[Key]:
        """Run one tile without a graph, and return the keys of the side tensors that it wrote."""
        key, side = ("hidden", self.depth, index), SideTensors(self.store, kind)
        hidden = self.store.peek(key) if self.is_revisited and self.depth in sweep.held else self.store.take(key)
        if self.is_idle[index]:
            request = self.stock.run_to_attention(index, hidden, side)
            side.check_leaves([request.k, request.v])
            self._append(index, request)
        else:
            output = self.stock.run(index, hidden, side, partial(self._attend, index, side, sweep))
            side.check_leaves([output])
            self.store.put(("hidden", self.depth + 1, index), output)
        return side.written

    def _attend(self, index: int, side: SideTensors, sweep: Sweep, request: AttentionRequest) -> Tensor:
        side.check_leaves([request.q, request.k, request.v])
        call = AttentionCall.draw(self.context.tiles[index], request)
        if self.has_attention:
            return self.store.peek(("out", self.depth, index))
        out, lse = self._attention(request).forward(call, request.q, request.sinks, request.k, request.v)
        if self._keeps_attention(sweep):
            self.store.put(("out", self.depth, index), out)
            self.store.put(("lse", self.depth, index), lse)
        return out

    def _end_sweep(self, sweep: Sweep, written: Iterable[Key]) -> None:
        self._discard_keys_and_values()
        self.has_attention |= self._keeps_attention(sweep)
        # Unless the next layer's input is held, this layer will run again, and make what it carries again too.
        if self.depth + 1 not in sweep.held:
            passed_on = set(self.handoff.returned.values())
            for key in written:
                if key[0] in CARRIED and key not in passed_on:
                    self.store.drop(key)

    def _keeps_attention(self, sweep: Sweep) -> bool:
        return self.trains and self.depth in sweep.keeps_attention

    def _rerun_keys(self, index: int) -> list[Hashable]:
        return [(name, self.depth, index) for name in ("hidden", "out")]

    def _keeps_graph(self, index: int) -> bool:
        if not self.trains or self.is_idle[index]:
            return False
        context = self.context
        rest = 1 - context.tiles[index].start / context.tiles[-1].stop
        return context.plan.keeps_graph(len(context.layers) - 1 - self.depth, rest)

    def _forward_with_graph(self, index: int) -> None:
        side, requests = SideTensors(self.store, Pass.FORWARD), []
        hidden = self.store.take(("hidden", self.depth, index)).requires_grad_(self.link is not None)

        def attend(request: AttentionRequest) -> Tensor:
            requests.append(request)
            call, attention = AttentionCall.draw(self.context.tiles[index], request), self._attention(request)
            with torch.no_grad():
                out, lse = attention.forward(call, request.q, request.sinks, request.k, request.v)
            return attention.attach(call, request, out, lse)

        output = self.stock.run(index, hidden, side, attend)
        self.store.put(("hidden", self.depth + 1, index), output)
        self.kept[index] = _Graph(hidden, output, side, *requests)

    # Backward: tiles last to first, so that a tile's dK and dV are complete when its turn comes.

    def backward(self, _: Tensor) -> Gradients:
        sums = self.sums or GradientSums(self.parameters)
        self.sums = None
        with running_stage(self.context, self.handoff), self.state.replayed():
            self._backpropagate_tiles(sums)
            self._discard_keys_and_values()
        if self.context.sharding.are_sharded:  # every rank must reduce the same gradients, whichever experts it used
            sums.fill()
        return sums.take(self.context.parallelism.summing)

    def _backpropagate_tiles(self, sums: GradientSums) -> None:
        tiles = self.context.tiles
        next_layer = None if self.link is None else self.context.schedule.next_layer(self.depth)
        rebuilt_from = len(tiles)  # the first tile whose keys and values have been rebuilt
        with ExitStack() as stack:
            stack.enter_context(self.handoff.prefetcher.present(self.depth, then=next_layer))
            if len(self.kept) < len(tiles):
                stack.enter_context(sums.installed(self.module))
                stack.enter_context(self.stock.adapted(graph_only=True))
            last_to_first = range(len(tiles))[::-1]
            for index in self.store.ahead(last_to_first, self._backward_keys, [("hidden", self.depth - 1, 0)]):
                if self.attention:
                    missing = self.attention.pages.to_rebuild(tiles, index, rebuilt_from)
                    self._rebuild_keys_and_values(missing, index)
                    rebuilt_from -= len(missing)
                if index in self.kept:
                    self._backpropagate(index, self.kept.pop(index), sums.aliases)
                else:
                    self._backpropagate(index, self._recompute(index), sums.aliases)

    def _rebuild_keys_and_values(self, indices: Sequence[int], next_tile: int) -> None:
        """Recompute these tiles' K/V by running each as far as attention. That is cheap, and saves storing K/V."""
        for index in self._reading(indices):
            if index in self.kept and (request := self.kept[index].request):
                self._append(index, request)
                continue
            with self.random_states[index].replayed():
                hidden = self.store.peek(("hidden", self.depth, index))
                # Prefetch again, in case this `peek` used up that tile's prefetched copy.
                self.store.prefetch([("hidden", self.depth, next_tile)])
                self._append(index, self.stock.run_to_attention(index, hidden, SideTensors(self.store, Pass.AGAIN)))

    def _recompute(self, index: int) -> _Graph:
        side = SideTensors(self.store, Pass.BACKWARD)
        hidden = self.store.take(("hidden", self.depth, index)).requires_grad_(self.link is not None)
        with torch.enable_grad(), self.random_states[index].replayed():
            if not self.is_idle[index]:
                return _Graph(hidden, self.stock.run(index, hidden, side, partial(self._attend_again, index)), side)
            request = self.stock.run_to_attention(index, hidden, side)
            gradients = self._attention(request).key_gradients(self.context.tiles[index])
            side.roots += zip((request.k, request.v), gradients, strict=True)
            return _Graph(hidden, hidden.detach(), side)

    def _attend_again(self, index: int, request: AttentionRequest) -> Tensor:
        call, attention = AttentionCall.draw(self.context.tiles[index], request), self._attention(request)
        if self.has_attention:
            out = self.store.take(("out", self.depth, index))
            lse = self.store.take(("lse", self.depth, index))
        else:
            out, lse = attention.forward(call, request.q, request.sinks)
        return attention.attach(call, request, out, lse)

    def _backpropagate(self, index: int, graph: _Graph, parameters: Sequence[Tensor]) -> None:
        hidden, output, side, _ = graph
        roots = [] if self.is_idle[index] else [(output, self.handoff.take_gradient(index, output))]
        side.backward(roots, [hidden, *parameters])
        if hidden.grad is not None:
            self.store.put(("gradient", index), hidden.grad)
        self.handoff.progress.layer_done(self.context.tiles[index], backward=True)

    def _backward_keys(self, index: int) -> list[Hashable]:
        return [*((name, self.depth, index) for name in ("hidden", "out", "lse")), ("gradient", index)]

    # Both passes.

    def _attention(self, request: AttentionRequest) -> LayerAttention:
        """Return this layer's `LayerAttention`. It is built at the first request, which gives the heads and window."""
        if self.attention:
            return self.attention
        context, exchanges, grid = self.context, self.handoff.exchanges, self.context.parallelism.grid
        heads = request.q.shape[1], request.k.shape[1]
        if heads not in exchanges:
            exchanges[heads] = Exchange(context.parallelism.ranks, grid, *heads, context.device)
        reach = request.window or request.chunk
        if reach and reach < context.holed_length:
            raise _holes_refused(f"attention that is limited to {reach} tokens")
        buffer: KVBuffer | WindowKVBuffer | None = WindowKVBuffer(reach, context.tiles) if reach else None
        if not isinstance(buffer, WindowKVBuffer) or not buffer.is_small:
            reach = None
            buffer = KVBuffer(context.tiles[-1].stop, context.plan.page_size(grid.size), self.store)
        self.handoff.kv_extents[self.depth] = KVExtent(2 * exchanges[heads].most_kv_heads * request.k.shape[2], reach)
        self.attention = LayerAttention(
            buffer, context.plan.attn_impl, exchanges[heads], context.sparse_kernel, context.plan.overlap_groups
        )
        return self.attention

    def _append(self, index: int, request: AttentionRequest) -> None:
        self._attention(request).append(self.context.tiles[index], request.k, request.v)

    def _discard_keys_and_values(self) -> None:
        if self.attention:
            self.attention.pages.discard()

    def _reading(self, indices: Sequence[int], then: Iterable[Hashable] = ()) -> Iterator[int]:
        """Yield `indices`, while prefetching the next tile's input from the store."""
        return self.store.ahead(indices, lambda index: [("hidden", self.depth, index)], then)


def _holes_refused(what: str) -> Refused:
    return Refused(
        "attention_mask hides tokens between real ones. The tiled engine drops hidden tokens, which would change the "
        f"result because this model has {what}. Move each row's padding to its end or its start."
    )
