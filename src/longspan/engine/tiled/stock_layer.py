"""The model's own decoder layer, called on one tile with the arguments and the state that belong to that tile."""

from collections import UserDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from torch import Tensor

from longspan.engine.fused.inplace_ops import ENDS_IN_A_SUM, fused_forwards
from longspan.engine.hf.attention_interface import Attend, AttentionRequest, tiled_attention
from longspan.engine.hf.quantised import exact_quantised_layers
from longspan.engine.hf.recurrence import mix, mixer_of
from longspan.engine.tiled.context import CallContext, Handoff
from longspan.engine.tiled.embedding import StoredArgument
from longspan.engine.tiled.side_tensors import Pass, SharedKV, SideTensors
from longspan.errors import Refused
from longspan.swap import swapped


class _ReachedAttention(Exception):
    pass


class StockLayer:
    def __init__(self, context: CallContext, handoff: Handoff, depth: int) -> None:
        self._context, self._handoff, self._depth = context, handoff, depth
        self.module = context.layers[depth]
        self.mixer = mixer_of(self.module)
        self._state_names: list[str] = []  # of the mixer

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
        context, aux_loss = self._context, self._handoff.aux_loss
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
            if aux_loss and side.kind is not Pass.AGAIN:
                stack.enter_context(aux_loss.watching(self.module, context.tiles[index], side))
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
        """Give the mixer the state that the tile before has left, and keep the state that this one leaves."""
        assert self.mixer
        tiles, parallelism = self._context.tiles, self._context.parallelism
        tile, before = tiles[index], {}
        if index > 0 and tiles[index - 1].continues:
            before = {name: side.read(("state", self._depth, index, name)) for name in self._state_names}
        ranks, grid = parallelism.ranks, parallelism.grid
        output, after = mix(self.mixer, forward, tile.documents, tile.continues, ranks, grid, before, hidden_states)
        self._state_names = list(after)
        if tile.continues:
            for name, state in after.items():
                side.write(("state", self._depth, index + 1, name), state)
        return output

    def _not_once(self, how: str) -> Refused:
        return Refused(
            f"Layer {self._depth} called transformers' attention interface {how}, so its tiles would not see each "
            "other. Undo whatever patched its attention, or run the model unprepared."
        )
