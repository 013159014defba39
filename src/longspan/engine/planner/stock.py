"""Estimate the stock model's memory with gradient checkpointing and fused attention, for comparison."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from longspan.engine.hf.structure import is_classifier, kinds_of_layers, layers_of, residual_width, text_config
from longspan.engine.planner.bound import rough_footprint
from longspan.engine.planner.footprint import TraceSpec
from longspan.engine.planner.trace import tracing

_NAME = "longspan_unmasked"


def stock_activations(spec: TraceSpec, rows: int, length: int) -> float:
    """Return the stock model's peak bytes, not counting weights, gradients and the optimizer.

    One layer of each kind is traced. Every other layer adds only its checkpointed input.
    """
    config = text_config(spec.model)
    depths = {*kinds_of_layers(spec.model), *range(min(2, config.num_hidden_layers))}
    AttentionInterface.register(_NAME, _attention)
    with tracing(spec, depths) as (fake, meter):
        vars(text_config(fake)).update(_attn_implementation_internal=_NAME, output_router_logits=False)
        last: list[Any] = []  # the result of the last traced layer, which the skipped layers return unchanged
        for depth, layer in enumerate(layers_of(fake)):
            vars(layer)["forward"] = _checkpointed(layer.forward, last) if depth in depths else lambda *_, **__: last[0]
        ids = torch.zeros(rows, length, dtype=torch.long, device="cpu")
        if is_classifier(fake):
            text_config(fake).pad_token_id = 1  # a batch needs one
            loss = fake(input_ids=ids, use_cache=False).logits.sum()
        else:
            loss = fake(input_ids=ids, labels=ids, use_cache=False).loss
        last.clear()
        loss.backward()
    inputs = rows * length * residual_width(config) * spec.model.dtype.itemsize
    return (
        meter.peak
        - (0 if spec.accumulates else meter.first_call_saving)
        + (config.num_hidden_layers - len(depths)) * inputs
    )


def rough_stock_activations(spec: TraceSpec, rows: int, length: int) -> float:
    """An upper bound by formula: the whole batch as one tile, every layer's input, and all logits with gradients."""
    config, tokens = text_config(spec.model), rows * length
    each = rough_footprint(spec, tokens)
    return each.working + tokens * (each.resident + config.num_hidden_layers * each.hidden + 16 * config.vocab_size)


def _checkpointed(layer: Any, last: list[Any]) -> Any:
    def run(*args: Any, **kwargs: Any) -> Any:
        last[:] = [checkpoint(layer, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)]
        return last[0]

    return run


def _attention(_: nn.Module, q: Tensor, k: Tensor, v: Tensor, *__: Any, **___: Any) -> tuple[Tensor, None]:
    """SDPA as it runs on a row without padding. Under a trace transformers would build a mask that no real run has."""
    values = v if v.shape[-1] == k.shape[-1] else nn.functional.pad(v, (0, k.shape[-1] - v.shape[-1]))
    out = nn.functional.scaled_dot_product_attention(q, k, values, is_causal=True, enable_gqa=True)
    return out[..., : v.shape[-1]].transpose(1, 2).contiguous(), None
