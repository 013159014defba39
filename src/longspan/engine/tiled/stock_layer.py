"""The model's own decoder layer, called on one tile with the arguments and the state that belong to that tile."""

from collections import UserDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from longspan.engine.fused.inplace_ops import ENDS_IN_A_SUM, fused_forwards
from longspan.engine.hf.attention_interface import Attend, AttentionRequest, tiled_attention
from longspan.engine.hf.quantised import exact_quantised_layers
from longspan.engine.hf.recurrence import State, mix_run, mixer_of
from longspan.engine.tiled.context import CallContext, Handoff
from longspan.engine.tiled.embedding import StoredArgument
from longspan.engine.tiled.side_tensors import Pass, SharedKV, SideTensors
from longspan.errors import Refused
from longspan.parallel.exchange import own_slice, whole_tile
from longspan.swap import swapped


class _ReachedAttention(Exception):
    pass


class StockLayer:
    def __init__(self, context: CallContext, handoff: Handoff, depth: int) -> None:
        self._context, self._handoff, self._depth = context, handoff, depth
        self.module = context.layers[depth]
        self.mixer = mixer_of(self.module)
        self._state_names: dict[int, list[str]] = {}  # of the mixer, by how many tokens of the stream are before it

    @contextmanager
    def adapted(self, graph_only: bool = False) -> Iterator[None]:
        """For a whole pass over the tiles. With `graph_only`, nobody reads the layer's output."""
        context = self._context
        skips_output = graph_only and context.config.model_type in ENDS_IN_A_SUM
        fused = fused_forwards(self.module, context.autocast.enabled, context.dtype, skips_output, context.plan.liger)
        with fused, exact_quantised_layers(self.module):
            yield

    def run(self, index: int, hidden: Tensor, side: SideTensors, attend: Attend) -> Tensor:
        """The layer's output for tile `index`. Its attention is answered by `attend`."""
        context, routers = self._context, self._handoff.aux_loss or self._handoff.router_logits
        calls = 0

        def attend_once(request: AttentionRequest) -> Tensor:
            nonlocal calls
            calls += 1
            if calls > 1:
                raise self._not_once("more than once")
            return attend(request)

        def argument(_: int | str, value: Any) -> Any:
            if isinstance(value, StoredArgument):
                return side.read(*value)
            return SharedKV(side, index) if isinstance(value, UserDict) else value

        args, kwargs = self._handoff.arguments[index][self._depth].map(argument)
        with ExitStack() as stack:
            stack.enter_context(context.autocast())
            stack.enter_context(tiled_attention(context.config, attend_once))
            # Trainer may have switched checkpointing on, which would only repeat the tile.
            stack.enter_context(swapped(self.module, "gradient_checkpointing", False))
            if context.config._experts_implementation == "auto":
                # Without gradients a GPU would get batched_mm for a short tile, which copies an expert for each token.
                stack.enter_context(swapped(context.config, "_experts_implementation_internal", "grouped_mm"))
            if self.mixer:
                stack.enter_context(swapped(self.mixer, "forward", partial(self._mix, self.mixer.forward, index, side)))
            if routers and side.kind is not Pass.AGAIN:
                stack.enter_context(routers.watching(self.module, context.tiles[index], side))
            output = self.module(hidden, *args, **kwargs)
        if not (calls or self.mixer):
            raise self._not_once("not at all")
        if not isinstance(output, Tensor):
            raise Refused(f"{type(self.module).__name__} returns more than its hidden states.")
        return output

    def run_to_attention(self, index: int, hidden: Tensor, side: SideTensors) -> AttentionRequest:
        """The tile's queries, keys and values. The rest of the layer does not run."""
        requests = []

        def stop(request: AttentionRequest) -> Tensor:
            requests.append(request)
            raise _ReachedAttention

        with suppress(_ReachedAttention):
            self.run(index, hidden, side, stop)
        return requests.pop()

    def _mix(
        self, forward: Callable[..., Tensor], index: int, side: SideTensors, hidden_states: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        """Run the mixer on each run of the tile from the state before it, and keep the states that later tiles need."""
        assert self.mixer
        context, states = self._context, dict[int, State]()
        tile, ranks, grid = context.tiles[index], context.parallelism.ranks, context.parallelism.grid
        whole, outputs = whole_tile(ranks, grid, hidden_states[0]).unsqueeze(0), []
        for start, stop, source, is_kept in context.mixer_runs[index]:
            if source is not None and source not in states:
                states[source] = {x: side.read(("state", self._depth, source, x)) for x in self._state_names[source]}
            run = whole[:, start - tile.start : stop - tile.start]
            output, after = mix_run(self.mixer, forward, run, {} if source is None else states[source])
            outputs.append(output)
            if stop in context.forks:
                states[stop] = after
            if is_kept:
                self._state_names[stop] = list(after)
                for name, state in after.items():
                    side.write(("state", self._depth, stop, name), state)
        return own_slice(ranks, grid, torch.cat(outputs)).unsqueeze(0)

    def _not_once(self, how: str) -> Refused:
        return Refused(
            f"Layer {self._depth} called transformers' attention interface {how}, so its tiles would not see each "
            "other. Undo whatever patched its attention, or run the model unprepared."
        )
