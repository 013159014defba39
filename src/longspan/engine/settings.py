"""What a caller asks of the engine, and the plan that one call runs with."""

import os
from dataclasses import dataclass, field

import torch
from transformers import PreTrainedModel

from longspan.attention.kernel import Kernel
from longspan.engine.hf.structure import head_of, sparsity, text_config
from longspan.engine.offload.tiers import TierLimits
from longspan.engine.schedule import Limit, Schedule

OFFLOADS = ("auto", "none", "cpu", "disk")
PAGE = 16384  # tokens in one page of streamed K/V, which is the most that one kernel call takes
# The fewest tokens that each expert should get from a tile. With fewer, a GPU spends more time reading weights or
# launching kernels than multiplying.
TOKENS_PER_EXPERT = 512


@dataclass(frozen=True)
class EngineConfig:
    """The caller's settings, as documented in `prepare`. None means auto.

    `offload` says where the store puts activations first. Except with "none", they spill over when that place is full:
    from the device to CPU memory, and from there to disk.
    """

    tile_size: int | None = None
    offload: str = "auto"
    keep_attention: bool | None = None
    stream_kv: bool | None = None
    offload_weights: bool = False
    offload_dir: str | os.PathLike[str] | None = None
    use_liger_kernel: bool | None = None
    keep_layers: float | None = None
    keep_inputs: int | Limit | None = None  # a `Limit` is what the ranks of one call have agreed on
    overlap_groups: int | None = None


@dataclass(frozen=True)
class CallPlan:
    tile_size: int
    keep_attention: bool  # keep attention's outputs for the backward pass, rather than compute them again
    stream_kv: bool = False
    limits: TierLimits = field(default_factory=TierLimits)
    attn_impl: str | Kernel = "auto"
    recompute: bool = True  # False recomputes nothing, whatever `keep_layers` is
    liger: bool = False
    fla: bool = False  # whether linear attention (the delta rule) runs on flash-linear-attention's kernels
    experts: bool = False  # whether a mixture's experts run on the fused kernels
    overlap_groups: int = 1  # groups of heads, whose exchange between ranks overlaps the attention of the others
    # How many layers keep their autograd graphs and are not recomputed. 2.5 means the last two layers, and the later
    # half of the tiles in the layer before them.
    keep_layers: float = 0
    # Set if only some inputs or attention outputs are held. `keep_attention` then says whether all the outputs are.
    limited: Schedule | None = None

    def schedule(self, layers: int) -> Schedule:
        return self.limited or Schedule.unlimited(layers, self.keep_attention)

    def keeps_graph(self, later_layers: int, rest: float) -> bool:
        """Whether a tile keeps its autograd graph, so that the backward pass need not recompute it.

        `later_layers` counts the layers after the tile's layer. `rest` is the fraction of the stream from the tile's
        first token to the end.
        """
        return not self.recompute or later_layers + rest <= self.keep_layers

    def page_size(self, ranks: int) -> int | None:
        """Tokens in a page of streamed K/V, always a whole number of tiles. None if K/V are not streamed."""
        tile = self.tile_size * ranks
        return max(1, PAGE // tile) * tile if self.stream_kv else None


def tile_sizes(model: PreTrainedModel, device_type: str) -> list[int]:
    """The tile sizes that auto tries, largest first.

    The first size is large enough for full matmul speed on a CPU, and to hide the cost of kernel launches on a GPU. A
    launch takes as long for a narrow layer as for a wide one, so a narrow model gets larger tiles. So does a mixture of
    many experts, because every tile reads each expert's weights and launches each expert's matmuls.
    """
    config = text_config(model)
    width = config.hidden_size
    first = 1024 if device_type == "cpu" else 4096 if width > 3072 else 8192 if width > 1536 else 16384
    sizes = [first >> halvings for halvings in range(4)]
    while device_type != "cpu" and sizes[0] < min(TOKENS_PER_EXPERT * sparsity(config), Kernel.block_size):
        sizes.insert(0, 2 * sizes[0])
    return sizes


def larger_tile_sizes(first: int, device_type: str) -> list[int]:
    """Larger tile sizes that auto tries when memory is spare, largest first.

    A CPU gets none, because larger tiles would only overflow its caches.
    """
    return [size for size in (4 * first, 2 * first) if size <= Kernel.block_size and device_type != "cpu"]


def loss_chunk_size(model: PreTrainedModel, device_type: str) -> int:
    """The most tokens whose logits are computed at once."""
    vocabulary = text_config(model).vocab_size
    # Keep a chunk's logits under 32 MiB. Above that, the allocator maps fresh memory for every chunk, which is slow.
    if device_type == "cpu":
        return max(128, 7 * 2**20 // vocabulary // 128 * 128)
    # A trained LM head adds its whole weight gradient once per chunk, so it gets fewer, larger chunks. A chunk still
    # stays far below 2^31 logits.
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in head_of(model).parameters())
    return max(1, min(2048 if trains else 1024, 2**29 // vocabulary))
