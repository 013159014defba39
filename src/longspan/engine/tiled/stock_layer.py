"""The model's own decoder layer, called on one tile with the arguments and the state that belong to that tile."""

from collections import UserDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from longspan.engine.fused.experts import own_experts
from longspan.engine.fused.inplace_ops import ENDS_IN_A_SUM, fused_forwards, without_queries
from longspan.engine.hf.attention_interface import Attend, AttentionRequest, tiled_attention
from longspan.engine.hf.dequantising import experts_held
from longspan.engine.hf.indexer import indexer_of
from longspan.engine.hf.layer_results import Returned, result_length
from longspan.engine.hf.quantised import exact_quantised_layers
from longspan.engine.hf.recurrence import mixers_of
from longspan.engine.hf.temperature import counting_from, tempered_in
from longspan.engine.tiled.carried.indexer import TiledIndexer
from longspan.engine.tiled.carried.mixer import TiledMixer
from longspan.engine.tiled.context import CallContext, Handoff
from longspan.engine.tiled.embedding import StoredArgument
from longspan.engine.tiled.side_tensors import Pass, SharedKV, SideTensors
from longspan.engine.tiled.stream import depths_in
from longspan.parallel.exchange import own_slice
from longspan.utils.devices import upload
from longspan.utils.errors import Refused
from longspan.utils.swap import swapped

_TOKENWISE = "mlp", "moe"  # kinds of layers in which no token sees another


class _ReachedAttention(Exception):
    pass


class StockLayer:
    def __init__(self, context: CallContext, handoff: Handoff, depth: int) -> None:
        self._context, self._handoff, self._depth = context, handoff, depth
        self.module = context.layers[depth]
        self.mixers = [TiledMixer(context, x, depth, number) for number, x in enumerate(mixers_of(self.module))]
        self._indexer = TiledIndexer(context, indexer, depth) if (indexer := indexer_of(self.module)) else None
        self.tempered = tempered_in(self.module)
        kinds = getattr(context.config, "layer_types", None)
        self.is_tokenwise = kinds is not None and kinds[context.depths[depth]] in _TOKENWISE

    @contextmanager
    def adapted(self, graph_only: bool = False) -> Iterator[None]:
        """Install the fused and quantised forwards for a whole pass over the tiles.

        `graph_only` says that only the autograd graph is needed, so the value of the layer's output may be skipped.
        """
        context, plan = self._context, self._context.plan
        skips_output = graph_only and context.config.model_type in ENDS_IN_A_SUM
        fused = fused_forwards(self.module, context.autocast.enabled, context.dtype, skips_output, plan.liger, plan.fla)
        experts = own_experts(self.module, context.config, plan.experts, graph_only)
        with fused, experts, exact_quantised_layers(self.module), experts_held(self.module):
            yield

    def run(self, index: int, hidden: Tensor, side: SideTensors, attend: Attend) -> Tensor:
        """Return the layer's output for tile `index`. When the layer calls attention, `attend` computes it."""
        calls = 0

        def attend_once(request: AttentionRequest) -> Tensor:
            nonlocal calls
            calls += 1
            if calls > 1:
                raise self._not_once("more than once")
            return attend(request)

        result = self._call(index, hidden, side, attend_once, attends=True)
        if not (calls or self.mixers or self.is_tokenwise):
            raise self._not_once("not at all")
        length = result_length(self.module)
        if length is None and isinstance(result, Tensor):
            return self._with_features(index, result, side)
        if not isinstance(result, tuple) or len(result) != length:
            raise Refused(f"{type(self.module).__name__} returns more than its hidden states.")
        self._pass_on(index, side, result)
        return self._with_features(index, result[0], side)

    def run_to_attention(self, index: int, hidden: Tensor, side: SideTensors) -> AttentionRequest:
        """Run the layer only as far as attention, for the tile's keys and values. Do not read its queries."""
        requests = []

        def stop(request: AttentionRequest) -> Tensor:
            requests.append(request)
            raise _ReachedAttention

        with suppress(_ReachedAttention), nullcontext() if torch.is_grad_enabled() else without_queries(self.module):
            self._call(index, hidden, side, stop, attends=False)
        if not requests:
            raise self._not_once("not at all")
        return requests.pop()

    def _call(self, index: int, hidden: Tensor, side: SideTensors, attend: Attend, attends: bool) -> Any:
        context, routers = self._context, self._handoff.aux_loss or self._handoff.router_logits
        tile, ranks, grid = context.tiles[index], context.parallelism.ranks, context.parallelism.grid
        args, kwargs = self._handoff.arguments[index][self._depth].map(partial(self._argument, index, side))
        with ExitStack() as stack:
            stack.enter_context(context.autocast())
            stack.enter_context(tiled_attention(context.config, attend))
            # Trainer may have switched checkpointing on, which would only repeat the tile.
            stack.enter_context(swapped(self.module, "gradient_checkpointing", False))
            for mixer in self.mixers:
                forward = partial(mixer.run, mixer.module.forward, index, side)
                stack.enter_context(swapped(mixer.module, "forward", forward))
            if indexer := self._indexer:
                forward = partial(indexer.run, indexer.module.forward, index, side, attends)
                stack.enter_context(swapped(indexer.module, "forward", forward))
            if self.tempered:
                depths = upload(own_slice(ranks, grid, depths_in(tile)), context.device)
                stack.enter_context(counting_from(self.tempered, depths))
            if routers and side.kind is not Pass.AGAIN:
                stack.enter_context(routers.watching(self.module, tile, side))
            return self.module(hidden, *args, **kwargs)

    def _with_features(self, index: int, output: Tensor, side: SideTensors) -> Tensor:
        features = self._handoff.features
        return features.after_layer(self._depth, index, output, side.read) if features else output

    def _argument(self, index: int, side: SideTensors, _: int | str, value: Any) -> Any:
        if isinstance(value, StoredArgument):
            return side.read(*value)
        if isinstance(value, Returned):
            key = self._handoff.returned.get((self._depth - 1, index, value.place))
            return None if key is None else side.read(key)
        return SharedKV(side, index) if isinstance(value, UserDict) else value

    def _pass_on(self, index: int, side: SideTensors, result: tuple[Any, ...]) -> None:
        """Store the extra results of this layer that the next layer takes as arguments, unless already stored."""
        for args, kwargs in self._handoff.arguments[index][self._depth + 1 : self._depth + 2]:
            for place in {x.place for x in (*args, *kwargs.values()) if isinstance(x, Returned)}:
                if result[place] is None:
                    continue
                if (key := side.key_of(result[place])) is None:
                    side.write(key := ("returned", self._depth, index, place), result[place])
                self._handoff.returned[self._depth, index, place] = key

    def _not_once(self, how: str) -> Refused:
        return Refused(
            f"Layer {self._depth} called transformers' attention interface {how}, so its tiles would not see each "
            "other. Undo whatever patched its attention, or run the model unprepared."
        )
