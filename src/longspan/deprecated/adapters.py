"""The released forms of what now takes other arguments. `Walk` was both a `CallContext` and a `Handoff`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from longspan.engine.fused.inplace_ops import fused_forwards
from longspan.engine.hf.attention_interface import AttentionRequest
from longspan.engine.hf.quantised import exact_quantised_layers
from longspan.engine.hf.structure import layers_of
from longspan.engine.offload.store import Store
from longspan.engine.offload.weights import WeightPrefetcher
from longspan.engine.settings import CallPlan
from longspan.engine.tiled import embedding, layer, loss, stages
from longspan.engine.tiled.attention import LayerAttention
from longspan.engine.tiled.context import Callbacks, CallContext, Handoff, running_stage
from longspan.engine.tiled.moe_aux_loss import MoeAuxLoss
from longspan.engine.tiled.progress import ProgressTracker
from longspan.engine.tiled.rank_sync import Parallelism
from longspan.engine.tiled.replay import Autocast
from longspan.engine.tiled.stream import Tile
from longspan.parallel.grid import Grid
from longspan.parallel.ranks import Ranks
from longspan.plan.estimate import Estimate, Estimator
from longspan.plan.limits import least_need, longest_row
from longspan.plan.report import Findings, describe_plan, verdict


@dataclass
class Walk:
    model: PreTrainedModel
    device: torch.device
    settings: CallPlan
    loss_chunk: int
    tiles: list[Tile]
    store: Store
    arrivals: WeightPrefetcher
    ranks: Ranks
    grid: Grid
    summing: Ranks
    autocast: Autocast
    progress: ProgressTracker
    balance: MoeAuxLoss | None = None
    depths: list[int] = field(default_factory=list)
    on_losses: Callable[[Tensor, Tensor], None] | None = None

    def __post_init__(self) -> None:
        self.context = CallContext(
            model=self.model,
            device=self.device,
            depths=self.depths or range(len(layers_of(self.model))),
            tiles=self.tiles,
            plan=self.settings,
            loss_chunk=self.loss_chunk,
            parallelism=Parallelism(self.ranks, self.grid, sums=self.summing.size > 1),
            autocast=self.autocast,
            callbacks=Callbacks(on_losses=self.on_losses),
        )
        self.handoff = Handoff(
            store=self.store, prefetcher=self.arrivals, progress=self.progress, aux_loss=self.balance
        )

    @property
    def outer_parameters(self) -> list[nn.Parameter]:
        return self.context.outer_parameters

    def attention_for(self, depth: int, request: AttentionRequest) -> LayerAttention:
        return layer.TiledLayer(self.context, self.handoff, depth, None)._attention(request)

    def take_gradient(self, index: int, of: Tensor) -> Tensor:
        return self.handoff.take_gradient(index, of)

    def new_link(self) -> Tensor:
        return self.context.new_link()

    def running(self) -> AbstractContextManager[None]:
        return running_stage(self.context, self.handoff)


class TiledEmbedding(embedding.TiledEmbedding):
    def __init__(self, walk: Walk, tokens: Tensor, last_position: int) -> None:
        super().__init__(walk.context, walk.handoff, tokens, last_position)


class TiledLayer(layer.TiledLayer):
    def __init__(self, walk: Walk, depth: int, link: Tensor | None) -> None:
        super().__init__(walk.context, walk.handoff, depth, link)


class TiledLoss(loss.TiledLoss):
    def __init__(self, walk: Walk, link: Tensor | None, divisor: Tensor) -> None:
        super().__init__(walk.context, walk.handoff, link, divisor)


def run_stages(walk: Walk, tokens: Tensor, last_position: int, divisor: Tensor) -> tuple[Tensor, Tensor]:
    return stages.run_stages(walk.context, walk.handoff, tokens, last_position, divisor)


@contextmanager
def shortcuts(
    layer: Any, autocast: bool, dtype: torch.dtype, graph_only: bool = False, liger: bool = False
) -> Iterator[None]:
    with fused_forwards(layer, autocast, dtype, graph_only, liger), exact_quantised_layers(layer):
        yield


def render(estimator: Estimator, estimate: Estimate, result: dict[str, Any], notices: list[str]) -> str:
    tokens = estimator.call_tokens(result["max_length"])
    longest = longest_row(estimator, estimator.blueprint.options.max_model_len)
    found = Findings(estimate, least_need(estimator, tokens), estimator.stock(tokens), longest)
    said = {"notices": notices, "verdict": verdict(estimator, estimate, result)}
    return describe_plan(estimator, found, result | said)
