"""Choose in how many groups of heads the exchange between ranks overlaps attention, by timing one tile.

More groups hide more of the exchange, but make every attention kernel smaller and so less efficient. Which effect wins
depends on the cards, the link between them and the row's length.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from longspan.attention.blockwise import Page
from longspan.attention.check import MARGIN, Heads, sample, seconds_of
from longspan.batch.row import IGNORE
from longspan.engine.hf.indexer import is_indexed
from longspan.engine.hf.structure import sizes_of, text_config
from longspan.engine.tiled.attention import AttentionCall, LayerAttention
from longspan.engine.tiled.kv_buffer import WindowKVBuffer
from longspan.engine.tiled.rank_sync import Parallelism
from longspan.engine.tiled.replay import Autocast
from longspan.engine.tiled.stream import Stream, Tile, cut_tiles, make_stream
from longspan.parallel.exchange import Exchange

CANDIDATES = 1, 2, 4
LEAST_SLICE = 1024  # with fewer tokens on a rank, a GPU waits for launches, and groups only add more


class Workload(NamedTuple):
    """An average tile of a call. The sizes are powers of two, so that a few timings serve all calls."""

    heads: Heads  # of all ranks together
    attn_impl: str
    slice: int  # tokens on each rank
    earlier: int  # how many tiles before it the tile attends to


def choose_groups(model: PreTrainedModel, attn_impl: str, parallelism: Parallelism, stream: Stream, tile: int) -> int:
    """Return the number of groups for a call with a tile size of `tile`. All ranks must ask, and get the same answer.

    A CPU gets one group, because there the transfers take their time from the cores that compute.
    """
    config, ranks, split = text_config(model), parallelism.ranks.size, parallelism.tensor.size
    size = _rounded_down(min(tile, len(stream) // ranks))
    if ranks == 1 or model.device.type == "cpu" or size < LEAST_SLICE:
        return 1
    if is_indexed(config) or any(getattr(config, x, None) for x in ("attention_dropout", "attn_logit_softcapping")):
        return 1  # these do not run on the kernels that are timed here
    autocast, (heads, kv_heads, dim, _) = Autocast(model.device), sizes_of(config)
    dtype = autocast.dtype if autocast.enabled else model.dtype
    squares = sum((stop - start) ** 2 for start, stop in pairwise([*stream.origins, len(stream)]))
    earlier = _rounded_down(squares // (2 * len(stream) * size * ranks))
    workload = Workload(Heads(model.device, dtype, heads // split, kv_heads // split, dim), attn_impl, size, earlier)
    if workload not in parallelism.overlap_groups:
        parallelism.overlap_groups[workload] = _fastest(parallelism, workload)
    return parallelism.overlap_groups[workload]


def _fastest(parallelism: Parallelism, workload: Workload) -> int:
    """Try more groups for as long as that is clearly faster."""
    best, least = 1, math.inf
    for groups in CANDIDATES:
        if not (seconds := seconds_in_groups(parallelism, workload, groups)) < MARGIN * least:
            break
        best, least = groups, seconds
    return best


def seconds_in_groups(parallelism: Parallelism, workload: Workload, groups: int) -> float:
    """Time one layer's attention on one tile, forward and backward, with its exchange, on the slowest rank."""
    ranks, grid, (heads, attn_impl, size, earlier) = parallelism.ranks, parallelism.grid, workload
    exchange, length = Exchange(ranks, grid, heads.query_heads, heads.kv_heads, heads.device), size * ranks.size
    row = make_stream(torch.full((1, length), IGNORE, device="cpu"), None, None)
    (tile,) = cut_tiles(row, size, heads.device, grid, ranks.rank)
    spans = [span._replace(origin=-earlier * length) for span in tile.spans]
    call = AttentionCall(tile, spans, heads.dim**-0.5, None, None, 0.0, 0)
    attention = LayerAttention(_OneTileRepeated(length), attn_impl, exchange, overlap_groups=groups)
    grad, q, k, v = sample(heads, size, size)

    def run() -> None:
        attention.backward(call, grad, q, None, *attention.forward(call, q, None, k, v))

    run()  # checks the kernels, and lets the ranks catch up with each other
    seconds = max(ranks.compare([seconds_of(run, heads.device)], heads.device)[0])
    return max(parallelism.tensor.compare([seconds], heads.device)[0])


class _OneTileRepeated(WindowKVBuffer):
    """Passes off one tile's K/V as those of all earlier tiles too, so that a long row takes no memory."""

    def seen_by(self, tile: Tile, earliest: int, gradients: bool = False) -> Iterator[Page]:
        (page,) = super().seen_by(tile, earliest, gradients)
        return (page._replace(start=start) for start in range(0, earliest - 1, -tile.stop))


def _rounded_down(number: int) -> int:
    """The largest power of two up to `number`, or 0."""
    return 1 << number.bit_length() >> 1
