"""What the stock model needs with ordinary checkpointing and fused attention, by the same kind of trace."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from longspan.engine.swap import swapped
from longspan.engine.trace import Subject, tracing

_NAME = "longspan_unmasked"


def stock_activations(subject: Subject, rows: int, length: int) -> float:
    """Peak bytes besides weights, gradients and the optimizer. Two layers are traced; the others keep an input."""
    config = subject.model.config
    depth = min(2, config.num_hidden_layers)
    AttentionInterface.register(_NAME, _attention)
    with tracing(subject, depth) as (twin, meter):
        twin.config._attn_implementation_internal = _NAME
        layers = [_checkpointed(layer) for layer in twin.base_model.layers]
        ids = torch.zeros(rows, length, dtype=torch.long, device="cpu")
        with swapped(twin.base_model, "layers", layers):
            twin(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    inputs = rows * length * config.hidden_size * subject.model.dtype.itemsize
    return meter.peak + (config.num_hidden_layers - depth) * inputs


def _checkpointed(layer: nn.Module) -> Any:
    return lambda *args, **kwargs: checkpoint(layer, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)


def _attention(_: nn.Module, q: Tensor, k: Tensor, v: Tensor, *__: Any, **___: Any) -> tuple[Tensor, None]:
    """SDPA as it runs on a row without padding. Under a trace transformers would build a mask that no real run has."""
    out = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2).contiguous(), None
