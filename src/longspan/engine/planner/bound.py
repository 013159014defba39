"""An upper bound on the memory that a call of the engine needs, by formula and without a trace."""

from dataclasses import replace

import torch

from longspan.attention.plain import PlainKernel
from longspan.attention.sparse import SparseKernel
from longspan.engine.hf.dequantising import dequantising_bytes
from longspan.engine.hf.indexer import bytes_per_token, indexer_of, is_indexed, key_budget
from longspan.engine.hf.recurrence import mixer_of
from longspan.engine.hf.structure import layers_of, residual_width, sizes_of, text_config
from longspan.engine.planner.footprint import Droppable, Footprint, TraceSpec
from longspan.engine.planner.stand_ins import SPARSE_BYTES
from longspan.engine.settings import EngineConfig, loss_chunk_size, tile_sizes
from longspan.engine.tables import device_parameters

INDICES = 64  # bytes per token for ids, labels, masks and positions, which a trace does not measure


def rough_footprint(spec: TraceSpec, tile_size: int) -> Footprint:
    """Return an upper bound by formula. A call that fits even this bound skips the trace, which takes a second."""
    model, config, sizes = spec.model, text_config(spec.model), sizes_of(spec.model.config)
    width, heads, dim = model.dtype.itemsize, sizes.heads, sizes.head
    residual = residual_width(config)
    graph = tile_size * (20 * sizes.mlp + 60 * max(residual, heads * dim)) * 4
    if any(map(mixer_of, layers_of(model))):
        graph *= 2 * spec.grid.size
    layer = graph + 4 * heads * min(tile_size * spec.grid.size, PlainKernel.block_size) ** 2 * 4
    loss = min(tile_size, loss_chunk_size(model, spec.device_type)) * config.vocab_size * 16
    trained = sum(x.numel() for x in model.parameters() if x.requires_grad)
    matrices = 4 * (2 * trained + 2 * max(x.numel() for x in device_parameters(layers_of(model))))
    matrices += dequantising_bytes(model)
    kv = 2 * heads * dim
    resident, attention = 2 * INDICES + 4 * dim * 4 + index_keys(spec), heads * (dim * width + 4)
    hidden = (residual + getattr(config, "hidden_size_per_layer_input", 0) * 2) * width
    if is_indexed(config):
        budget = key_budget(config)
        largest = max(SparseKernel().workspace(spec.device_type), budget * heads * dim)
        layer += SPARSE_BYTES * (largest + 2 * tile_size * spec.grid.size * budget)
        hidden += 4 * budget
    working, each_graph = layer + loss + matrices, graph / tile_size / 2
    layers = config.num_hidden_layers
    droppable = Droppable(residual * width, (0,) * layers, (attention,) * layers)
    return Footprint(
        working, resident, hidden, attention, kv * width, kv * 4, droppable, graph=each_graph, is_bound=True
    )


def within_checkpointing(spec: TraceSpec, tokens: int, config: EngineConfig) -> EngineConfig:
    """If the model has gradient checkpointing on, settle `config` so that a call holds no more than the stock model's.

    A trainer that switches checkpointing on needs the spare memory itself: TRL's loss alone can take gigabytes. Besides
    each layer's input, the stock model holds one layer's graph for all tokens, and the engine for one tile. Attention's
    outputs are kept only if they fit in the difference.
    """
    layers = layers_of(spec.model)
    if not (torch.is_grad_enabled() and any(getattr(x, "gradient_checkpointing", False) for x in layers)):
        return config
    if config.keep_attention is None:
        sizes, tile = sizes_of(spec.model.config), config.tile_size or tile_sizes(spec.model, spec.device_type)[0]
        graph = 5 * sizes.mlp + 10 * text_config(spec.model).hidden_size  # values for a token, at the least
        if len(layers) * sizes.heads * sizes.head * tokens > graph * (tokens - tile * spec.grid.size):
            config = replace(config, keep_attention=False)
    return replace(config, keep_layers=config.keep_layers or 0)


def index_keys(spec: TraceSpec) -> float:
    """Bytes of a sparse-attention indexer's keys, per token on this rank. Each rank holds the keys of all ranks."""
    indexers = filter(None, map(indexer_of, layers_of(spec.model))) if is_indexed(text_config(spec.model)) else ()
    return max((bytes_per_token(x, spec.model.dtype.itemsize) for x in indexers), default=0) * spec.grid.size
