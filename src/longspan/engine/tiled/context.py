"""The fixed inputs of one engine call (`CallContext`), and the state that its stages pass on (`Handoff`)."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from longspan.attention.sparse import SparseKernel
from longspan.engine.hf.embed_and_head import Arguments
from longspan.engine.hf.structure import layers_of, stack_of, text_config, text_parameters
from longspan.engine.offload.store import Store
from longspan.engine.offload.weights import WeightPrefetcher
from longspan.engine.schedule import Schedule
from longspan.engine.settings import CallPlan
from longspan.engine.tiled.moe_aux_loss import MoeAuxLoss, RouterLogits
from longspan.engine.tiled.progress import ProgressTracker
from longspan.engine.tiled.rank_sync import Parallelism
from longspan.engine.tiled.replay import Autocast
from longspan.engine.tiled.side_tensors import Key
from longspan.engine.tiled.stream import BalanceBatch, MixerRun, Tile, forks_in, mixer_runs
from longspan.engine.vision.features import Features
from longspan.parallel.exchange import Exchange
from longspan.parallel.fsdp_hooks import ShardingHooks
from longspan.utils.swap import swapped_item


@dataclass(frozen=True, kw_only=True)
class CallContext:
    """The inputs of one engine call. No stage changes them."""

    model: PreTrainedModel
    device: torch.device
    depths: Sequence[int]  # indices of the layers to run: all of them, except in the planner's traces
    tiles: list[Tile]
    plan: CallPlan
    loss_chunk: int  # tokens whose logits exist at once
    parallelism: Parallelism
    autocast: Autocast
    target_count: int  # on all ranks together
    balance_batches: Sequence[BalanceBatch] = ()
    holed_length: int = 0  # see `Stream`
    sparse_kernel: SparseKernel = field(default_factory=SparseKernel)
    fused_loss: Callable[..., tuple[Tensor, Tensor]] | None = None  # replaces Liger's loss in a planner's trace

    @cached_property
    def config(self) -> PreTrainedConfig:
        return text_config(self.model)

    @cached_property
    def dtype(self) -> torch.dtype:
        return self.model.dtype

    @cached_property
    def layers(self) -> list[nn.Module]:
        every = layers_of(self.model)
        return [every[depth] for depth in self.depths]

    @cached_property
    def schedule(self) -> Schedule:
        return self.plan.schedule(len(self.depths))

    @cached_property
    def outer_parameters(self) -> list[nn.Parameter]:
        """The parameters outside the decoder layers: embeddings, final norm, LM head, and any adapters on them."""
        owner, name, _ = stack_of(self.model)
        with swapped_item(owner._modules, name, nn.ModuleList()):  # hide the layers, to make the search quick
            outer = text_parameters(self.model)
            return [parameter for parameter in self.model.parameters() if parameter in outer]

    @cached_property
    def sharding(self) -> ShardingHooks:
        return ShardingHooks(self.model, list(layers_of(self.model)))

    @cached_property
    def has_labels(self) -> bool:
        return any(tile.has_labels for tile in self.tiles)

    @cached_property
    def forks(self) -> set[int]:
        return forks_in(self.tiles)

    @cached_property
    def mixer_runs(self) -> list[list[MixerRun]]:
        return mixer_runs(self.tiles)

    @cached_property
    def sparse_workspace(self) -> int:
        return self.sparse_kernel.workspace(self.device.type)

    @cached_property
    def outer_modules(self) -> list[nn.Module]:
        owner, name, _ = stack_of(self.model)
        with swapped_item(owner._modules, name, nn.ModuleList()):
            return [module for module in self.model.modules() if module is not self.model]

    def new_link(self) -> Tensor:
        """The scalar that chains one stage's autograd node to the next."""
        return torch.zeros((), device=self.device)


class KVExtent(NamedTuple):
    """How much K/V a layer holds."""

    elements: int  # numbers in one token's keys and values
    reach: int | None  # how many recent tokens are kept, as for a sliding window; None keeps all


@dataclass(kw_only=True)
class Handoff:
    """The state that the stages of one call pass to each other. Tensors go through the store, under these keys:

    ("hidden", layer, tile)                      the layer's input; the index after the last layer is the head's input
    ("out" or "lse", layer, tile)                attention's results, when the plan keeps them
    ("gradient", tile)                           the hidden states' gradient, at the layer that backward has reached
    ("k", "v", "dk" or "dv", first token)        a page of the current layer's K/V or their gradients, when streamed
    ("state", "shared" or "argument", ...)       see `side_tensors.py`; with "gradient" in front, their gradients
    ("selection" or "returned", layer, ...)      also see `side_tensors.py`
    ("features", level, tile, visual)            the vision tower's output: see `vision/features.py`
    """

    store: Store
    prefetcher: WeightPrefetcher  # each layer starts the copy of the next one's weights
    progress: ProgressTracker
    features: Features | None = None  # only in a call with images or videos
    aux_loss: MoeAuxLoss | None = None  # the load-balancing loss: the layers add to it, and the head finishes it
    router_logits: RouterLogits | None = None  # for a caller who computes its own load-balancing loss
    arguments: list[list[Arguments]] = field(default_factory=list)  # the layers' arguments, as `[tile][layer]`
    # Store keys of a layer's extra results, by (layer, tile, index in the returned tuple).
    returned: dict[tuple[int, int, int], Key] = field(default_factory=dict)
    # By tile: a factor from the loss that the tile's stored gradient must still be multiplied by.
    pending_scales: dict[int, Tensor] = field(default_factory=dict)
    # One exchange for each (number of query heads, number of K/V heads).
    exchanges: dict[tuple[int, int], Exchange] = field(default_factory=dict)
    kv_extents: dict[int, KVExtent] = field(default_factory=dict)  # by layer; read by the planner's traces

    def take_gradient(self, index: int, of: Tensor) -> Tensor:
        """Take the gradient of tile `index`'s hidden states, `of`, from the store. Return zeros if none is stored."""
        if ("gradient", index) not in self.store:  # the tile has no labels
            return torch.zeros_like(of)
        gradient = self.store.take(("gradient", index))
        if index in self.pending_scales:
            gradient.mul_(self.pending_scales.pop(index))
        return gradient


@contextmanager
def running_stage(context: CallContext, handoff: Handoff) -> Iterator[None]:
    """Run a stage on the model's device with FSDP's hooks hidden, and free the call's tensors if it fails.

    An exception's traceback keeps the call alive, so a caller who catches it would otherwise not get the memory back.
    """
    device = context.device
    try:
        # Triton launches kernels on the current device, even if their tensors are on another.
        with context.sharding.hidden(), torch.cuda.device(device if device.type == "cuda" else -1):
            yield
    except BaseException:
        handoff.store.clear()
        handoff.prefetcher.clear()
        raise
