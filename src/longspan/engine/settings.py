"""What a caller asks of the engine, and the plan that one call runs with."""

import os
from dataclasses import dataclass, field

import torch
from transformers import PreTrainedModel

from longspan.attention.kernel import Kernel
from longspan.engine.hf.structure import sparsity, text_config
from longspan.engine.offload.limits import TierLimits

OFFLOADS = ("auto", "none", "cpu", "disk")
PAGE = 16384  # tokens of streamed K/V that arrive at once: as many as a kernel takes
_TOKENS_PER_EXPERT = 512  # of a tile. With fewer, a GPU waits for weights or launches for longer than it multiplies


@dataclass(frozen=True)
class EngineConfig:
    """None stands for auto. `offload` names the store's first tier; all but "none" spill into the next ones."""

    tile_size: int | None = None
    offload: str = "auto"
    keep_attention: bool | None = None
    stream_kv: bool | None = None
    offload_weights: bool = False
    offload_dir: str | os.PathLike[str] | None = None
    use_liger_kernel: bool | None = None
    keep_layers: float | None = None


@dataclass(frozen=True)
class CallPlan:
    tile_size: int
    keep_attention: bool  # keep attention's outputs for the backward pass, rather than compute them again
    stream_kv: bool = False
    limits: TierLimits = field(default_factory=TierLimits)
    attn_impl: str | Kernel = "auto"
    recompute: bool = True  # False keeps every graph, whatever `keep_layers` is
    liger: bool = False
    fla: bool = False  # the delta rule runs on flash-linear-attention
    keep_layers: float = 0  # the last layers keep their graphs; of the one before them, the last tiles

    def keeps_graph(self, later_layers: int, rest: float) -> bool:
        """For a tile that has the `rest` of the stream, as a share, from its first token on."""
        return not self.recompute or later_layers + rest <= self.keep_layers

    def page_size(self, ranks: int) -> int | None:
        """A whole number of tiles, or None for one page."""
        tile = self.tile_size * ranks
        return max(1, PAGE // tile) * tile if self.stream_kv else None


def tile_sizes(model: PreTrainedModel, device_type: str) -> list[int]:
    """What auto tries, in turn. The first gives a CPU its full matmul speed, and hides a GPU's kernel launches.

    Those take the host as long for a narrow layer as for a wide one, so a narrow one gets more tokens.
    So does a mixture of many experts: for each tile, every expert's weights are read and its products are launched.
    """
    config = text_config(model)
    width = config.hidden_size
    first = 1024 if device_type == "cpu" else 4096 if width > 3072 else 8192 if width > 1536 else 16384
    sizes = [first >> halvings for halvings in range(4)]
    while device_type != "cpu" and sizes[0] < min(_TOKENS_PER_EXPERT * sparsity(config), Kernel.block_size):
        sizes.insert(0, 2 * sizes[0])
    return sizes


def larger_tile_sizes(first: int, device_type: str) -> list[int]:
    """What auto tries where memory is spare, largest first. On a CPU they would only leave its caches."""
    return [size for size in (4 * first, 2 * first) if size <= Kernel.block_size and device_type != "cpu"]


def loss_chunk_size(model: PreTrainedModel, device_type: str) -> int:
    """How many tokens' logits exist at once, if the tile has that many."""
    vocabulary = text_config(model).vocab_size
    if device_type == "cpu":  # logits of over 32 MiB would be mapped anew for each chunk, whatever the heap has free
        return max(128, 7 * 2**20 // vocabulary // 128 * 128)
    # A trained head's dense gradient is added once per chunk, so its chunks are larger, but far from 2^31 logits.
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in model.get_output_embeddings().parameters())
    return max(1, min(2048 if trains else 1024, 2**29 // vocabulary))
