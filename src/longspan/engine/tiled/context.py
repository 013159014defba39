"""What the stages of one call of the model share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from longspan.engine.hf.attention_interface import AttentionRequest
from longspan.engine.hf.embed_and_head import Arguments
from longspan.engine.hf.structure import layers_of, stack_of, text_config, text_parameters
from longspan.engine.offload.store import Store
from longspan.engine.offload.weights import WeightPrefetcher
from longspan.engine.settings import PAGE, CallPlan
from longspan.engine.tiled.attention import LayerAttention
from longspan.engine.tiled.kv_buffer import KVBuffer, WindowKVBuffer
from longspan.engine.tiled.moe_aux_loss import MoeAuxLoss
from longspan.engine.tiled.progress import ProgressTracker
from longspan.engine.tiled.replay import Autocast
from longspan.engine.tiled.stream import Tile
from longspan.parallel.exchange import Exchange
from longspan.parallel.fsdp_hooks import ShardingHooks
from longspan.parallel.grid import Grid
from longspan.parallel.ranks import Ranks
from longspan.swap import swapped_item


@dataclass
class CallContext:
    """The store's keys are:

    ("hidden", layer, tile)                      that layer's input; one past the last layer, the loss's input
    ("out" or "lse", layer, tile)                attention's results, when the settings keep them
    ("gradient", tile)                           of the hidden states, at the layer that backward has reached
    ("k", "v", "dk" or "dv", first token)        a page of the present layer's, when they are streamed
    ("state", "shared" or "argument", ...)       see `side.py`; with "gradient" in front, their gradients
    """

    model: PreTrainedModel
    device: torch.device
    plan: CallPlan
    loss_chunk: int  # tokens whose logits exist at once
    tiles: list[Tile]
    store: Store
    prefetcher: WeightPrefetcher
    ranks: Ranks  # that share each tile
    grid: Grid
    summing: Ranks  # over which the loss and the gradients are summed
    autocast: Autocast
    progress: ProgressTracker
    aux_loss: MoeAuxLoss | None = None
    depths: list[int] = field(default_factory=list)  # of the layers to run: all, but for a trace
    on_losses: Callable[[Tensor, Tensor], None] | None = None

    def __post_init__(self) -> None:
        every = layers_of(self.model)
        self.depths = self.depths or list(range(len(every)))
        self.layers = [every[depth] for depth in self.depths]
        self.config, self.dtype = text_config(self.model), self.model.dtype
        self.sharding = ShardingHooks(self.model, list(every))
        self.has_labels = any(tile.has_labels for tile in self.tiles)
        self.arguments: list[list[Arguments]] = []  # by tile, then by layer
        self.owed: dict[int, Tensor] = {}  # by tile, a factor that its stored gradient still lacks
        self.keys: dict[int, tuple[int, int | None]] = {}  # by layer: K/V elements of a token, and tokens kept
        self._exchanges: dict[tuple[int, int], Exchange] = {}

    @cached_property
    def outer_parameters(self) -> list[nn.Parameter]:
        """Those of the model's two ends: embeddings, final norm, head, and adapters on them."""
        owner, name, _ = stack_of(self.model)
        with swapped_item(owner._modules, name, nn.ModuleList()):  # the layers are most of what there is to search
            outer = text_parameters(self.model)
            return [parameter for parameter in self.model.parameters() if parameter in outer]

    def attention_for(self, depth: int, request: AttentionRequest) -> LayerAttention:
        """Layers differ in their heads and their reach, which only their first request tells."""
        heads, length = (request.q.shape[1], request.k.shape[1]), self.tiles[-1].stop
        if heads not in self._exchanges:
            self._exchanges[heads] = Exchange(self.ranks, self.grid, *heads, self.device)
        exchange, reach = self._exchanges[heads], request.window or request.chunk
        reach = reach if reach and reach <= PAGE else None
        self.keys[depth] = 2 * exchange.most_kv_heads * request.k.shape[2], reach
        pages = WindowKVBuffer(reach) if reach else KVBuffer(length, self.plan.page_size(self.grid.size), self.store)
        return LayerAttention(pages, self.plan.attn_impl, exchange)

    def take_gradient(self, index: int, of: Tensor) -> Tensor:
        if ("gradient", index) not in self.store:  # the tile has no labels
            return torch.zeros_like(of)
        gradient = self.store.take(("gradient", index))
        return gradient.mul_(self.owed.pop(index)) if index in self.owed else gradient

    def new_link(self) -> Tensor:
        return torch.zeros((), device=self.device)

    @contextmanager
    def running(self) -> Iterator[None]:
        """For each stage. A traceback keeps the call alive, and whoever catches an error needs the memory back."""
        try:
            # Triton launches on the current device, whichever its tensors are on.
            with self.sharding.hidden(), torch.cuda.device(self.device if self.device.type == "cuda" else -1):
                yield
        except BaseException:
            self.store.clear()
            self.prefetcher.clear()
            raise
