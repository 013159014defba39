"""What a call of the engine needs, found by running the engine itself on a model's fake twin."""

import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from longspan.attention.kernel import Kernel, sum_dtype
from longspan.attention.plain import PlainKernel
from longspan.engine.copier import Copier, Wait
from longspan.engine.meter import Meter
from longspan.engine.parked import Arrivals
from longspan.engine.progress import Progress
from longspan.engine.replay import Autocast
from longspan.engine.settings import Settings, head_size, loss_chunk_size
from longspan.engine.stages import run_stages
from longspan.engine.store import Shelves, Store
from longspan.engine.stream import cut_tiles, make_stream
from longspan.engine.swap import swapped
from longspan.engine.tiers import Tier
from longspan.engine.twin import fake_twin
from longspan.engine.walk import Walk
from longspan.parallel.exchange import Exchange
from longspan.parallel.grid import Grid
from longspan.parallel.ranks import Ranks

_INDICES = 64  # bytes per token of ids, labels, masks and positions, which a trace takes as given


class Subject(NamedTuple):
    """What is traced."""

    model: PreTrainedModel  # real, or on the meta device
    device_type: str  # that it is meant for
    grid: Grid = Grid()
    attn_impl: str = "auto"
    packed: bool = False  # its frozen matrices are yet to be quantised
    accumulates: bool = True  # its parameters already have gradients, as in all calls of a step but the first
    tensor: int = 1  # ranks that its layers have been split among


class Footprint(NamedTuple):
    """Of one rank at one tile size. Bytes and FLOPs are per token of the rank's slices, unless it says otherwise."""

    working: float  # bytes that do not grow with length
    resident: float  # always on the device: rotary tables and indices
    hidden: float  # stored for each layer
    attention: float  # the same, when attention's results are kept
    kv: float  # per token of the whole stream
    kv_gradients: float  # the same
    sent: float = 0  # to other ranks, for each layer
    layer_flops: float = 0  # of matrix products, forward and backward
    head_flops: float = 0


class Trace(NamedTuple):
    peak: float  # bytes on the device, besides weights and their gradients
    footprint: Footprint


def footprint(subject: Subject, tile_size: int) -> Footprint:
    """From two tiles through two layers, with nothing stored on the device. No more tiles or layers change it."""
    settings = Settings(tile_size, keep_attention=True, shelves=Shelves(0))
    return trace(subject, settings, 2 * tile_size * subject.grid.size, depth=2).footprint


def rough_footprint(subject: Subject, tile_size: int) -> Footprint:
    """An upper bound by arithmetic. It spares a call that plainly fits the second that a trace takes."""
    model, config = subject.model, subject.model.config
    width, heads, dim = model.dtype.itemsize, config.num_attention_heads, head_size(config)
    layer = tile_size * (20 * config.intermediate_size + 60 * max(config.hidden_size, heads * dim)) * 4
    layer += 4 * heads * min(tile_size * subject.grid.size, PlainKernel.block_size) ** 2 * 4
    loss = min(tile_size, loss_chunk_size(model, subject.device_type)) * config.vocab_size * 16
    trained = sum(x.numel() for x in model.parameters() if x.requires_grad)
    matrices = 4 * (2 * trained + 2 * config.hidden_size * config.intermediate_size)
    kv = 2 * heads * dim
    resident, attention = 2 * _INDICES + 2 * dim * 4, heads * (dim * width + 4)
    return Footprint(layer + loss + matrices, resident, config.hidden_size * width, attention, kv * width, kv * 4)


def trace(
    subject: Subject,
    settings: Settings,
    tokens: int,
    depth: int | None = None,
    change: Callable[[PreTrainedModel], None] = lambda _: None,
) -> Trace:
    """A forward and backward pass of one labelled row. What the settings store off the device goes nowhere.

    `change` is given the twin first, and what it allocates counts.
    """
    model, grid, cpu = subject.model, subject.grid, torch.device("cpu")
    config, depth = model.config, min(depth or sys.maxsize, model.config.num_hidden_layers)
    ids = torch.zeros(1, tokens, dtype=torch.long, device=cpu)
    tiles = cut_tiles(make_stream(ids, None, None), settings.tile_size, cpu, grid, 0)
    is_plain = subject.attn_impl == "eager" or getattr(config, "attention_dropout", 0) > 0
    kernel: Kernel = PlainKernel() if is_plain else _Fused(subject.device_type != "cpu")
    ranks, store = _Peers(grid.size), _Sink(settings.shelves)
    exchange = Exchange(
        ranks, grid, config.num_attention_heads // subject.tensor, config.num_key_value_heads // subject.tensor, cpu
    )
    autocast = Autocast(cpu)
    if torch.is_autocast_enabled(subject.device_type):
        autocast.enabled, autocast.dtype = True, torch.get_autocast_dtype(subject.device_type)

    with tracing(subject, depth) as (twin, meter):
        settings = replace(settings, attn_impl=kernel)
        chunk, progress = loss_chunk_size(twin, subject.device_type), Progress(config, tiles, True, None)
        arrivals = Arrivals((), Copier(cpu))
        divisor = torch.ones((), dtype=sum_dtype(twin.dtype))
        change(twin)
        walk = Walk(twin, cpu, settings, chunk, tiles, store, arrivals, exchange, Ranks(), autocast, progress)
        with swapped(twin, "forward", lambda: run_stages(walk, ids.flatten(), tokens - 1, divisor, True)[0]):
            loss = twin()
        tables = {id(x): x.nbytes for x in tree_leaves(walk.arguments) if isinstance(x, Tensor)}
        if loss.requires_grad:
            loss.backward()

    own = sum(len(tile.places) for tile in tiles)
    kv_heads = exchange.most_kv_heads * 2 * head_size(config)
    return Trace(
        meter.peak + own * _INDICES,
        Footprint(
            working=meter.peak,
            resident=sum(tables.values()) / own + _INDICES,
            hidden=store.sizes["hidden"] / own / (depth + 1),
            attention=(store.sizes["out"] + store.sizes["lse"]) / own / depth,
            kv=kv_heads * (autocast.dtype if autocast.enabled else twin.dtype).itemsize,
            kv_gradients=kv_heads * sum_dtype(twin.dtype).itemsize,
            sent=ranks.sent / own / depth,
            layer_flops=meter.layer_flops / own / depth,
            head_flops=meter.head_flops / own,
        ),
    )


@contextmanager
def tracing(subject: Subject, depth: int) -> Iterator[tuple[PreTrainedModel, Meter]]:
    """A twin, and a meter for what runs in the block. Afterwards its peak leaves out the parameters' gradients."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        twin = fake_twin(subject.model, mode, depth, subject.packed, subject.device_type != "cpu")
        with mode:
            trained = [x for x in twin.parameters() if x.requires_grad]
            for parameter in trained:
                parameter.grad_dtype = sum_dtype(parameter.dtype)
                if subject.accumulates:
                    parameter.grad = torch.empty_like(parameter, dtype=parameter.grad_dtype)
            with Meter(twin.config.vocab_size) as meter:
                yield twin, meter
            meter.peak -= 0 if subject.accumulates else sum(x.grad.nbytes for x in trained if x.grad is not None)


class _Fused(Kernel):
    """Allocates what a fused kernel does. A trace would not see the workspace inside the real one."""

    name = "traced"

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=sum_dtype(q.dtype))

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        # FlashAttention sums dQ in fp32, and forms dK and dV at the width of the queries.
        _workspace = q.new_empty((2 * len(q) + 2 * len(k)) * self._on_gpu, *q.shape[1:])
        return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


class _Nowhere(Tier[None]):
    def _new_place(self, size: int) -> None:
        return None

    def write(self, place: None, data: Tensor) -> Wait:
        return lambda: None

    read = write


class _Sink(Store):
    """Adds up what is stored, by kind."""

    def __init__(self, shelves: Shelves) -> None:
        super().__init__(shelves)
        self.sizes: Counter[str] = Counter()
        self._nowhere = _Nowhere(math.inf)

    def put(self, key: Any, tensor: Tensor, often: bool = False) -> None:
        self.sizes[key[0]] += tensor.nbytes
        super().put(key, tensor, often)

    def _tier_for(self, size: float) -> Tier[Any]:
        return self._nowhere


class _Peers(Ranks):
    """Rank 0 of a group that is not there."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self.sent = size, 0

    def _swap(self, received: Tensor, sent: Tensor, received_counts: list[int], sent_counts: list[int]) -> None:
        self.sent += sum(sent_counts[1:]) * sent.itemsize
