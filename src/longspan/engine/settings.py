"""The engine's settings, and what `auto` makes of them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from longspan.devices import free_memory


@dataclass(frozen=True)
class Settings:
    tile_size: int
    attn_impl: str
    # Keep attention's outputs for the backward pass, rather than compute them again.
    keep_attention: bool


class TileChoice(NamedTuple):
    size: int
    reason: str


def auto_tile_size(device: torch.device) -> TileChoice:
    if device.type == "cpu":
        return TileChoice(1024, "auto: enough for a CPU's full matmul speed")
    return TileChoice(4096, "auto: enough work per tile to hide a GPU's kernel launches")


def loss_chunk_size(vocabulary: int, device: torch.device) -> int:
    """How many tokens' logits exist at once, if the tile has that many."""
    if device.type == "cpu":
        return max(128, 2**23 // vocabulary)
    # A trained head's dense gradient is added once per chunk, so chunks are large, but far from 2^31 logits.
    return max(1, min(2048, 2**29 // vocabulary))


def head_size(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def has_room_for_attention(model: PreTrainedModel, tokens: int, tile_size: int, device: torch.device) -> bool:
    """Whether `keep_attention` fits, by a rough estimate. It about doubles the store, and changes no result."""
    config, width = model.config, model.dtype.itemsize
    attention = config.num_attention_heads * head_size(config)
    stored = tokens * (config.num_hidden_layers + 1) * (config.hidden_size + attention) * width
    tile = min(tile_size, tokens)
    layer = tile * (10 * config.intermediate_size + 20 * config.hidden_size) * width
    loss = min(tile, loss_chunk_size(config.vocab_size, device)) * config.vocab_size * 10
    gradients = sum(4 * p.numel() for p in model.parameters() if p.requires_grad and p.grad is None)
    return stored + max(layer, loss) + gradients < 0.8 * free_memory(device)
