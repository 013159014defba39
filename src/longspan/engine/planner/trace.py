"""What a call of the engine needs, found by running the engine itself on a fake copy of the model."""

import math
import sys
from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from longspan.attention.kernel import Kernel, sum_dtype
from longspan.attention.plain import PlainKernel
from longspan.attention.sparse import SparseKernel
from longspan.engine.hf.dequantising import dequantising_bytes
from longspan.engine.hf.indexer import bytes_per_token, indexer_of, is_indexed
from longspan.engine.hf.recurrence import mixer_of, without_gpu_packages
from longspan.engine.hf.structure import first_of_kind, layers_of, residual_width, sizes_of, text_config
from longspan.engine.offload.copy_stream import Copier, Wait
from longspan.engine.offload.limits import TierLimits
from longspan.engine.offload.store import Store
from longspan.engine.offload.tiers import Tier
from longspan.engine.offload.weights import WeightPrefetcher
from longspan.engine.outputs.logprobs import TiledLogprobs
from longspan.engine.planner.fake_model import make_fake_model
from longspan.engine.planner.meter import Meter
from longspan.engine.planner.stand_ins import (
    SPARSE_BYTES,
    FusedAttention,
    SparseAttention,
    fused_cross_entropy,
    key_budget,
    sparse_scores,
)
from longspan.engine.settings import CallPlan, loss_chunk_size
from longspan.engine.tables import device_parameters
from longspan.engine.tiled.context import CallContext, Handoff
from longspan.engine.tiled.progress import ProgressTracker
from longspan.engine.tiled.rank_sync import Parallelism
from longspan.engine.tiled.replay import Autocast
from longspan.engine.tiled.stages import run_stages, run_up_to
from longspan.engine.tiled.stream import Stream, cut_tiles, make_stream
from longspan.parallel.grid import Grid
from longspan.parallel.ranks import Ranks
from longspan.swap import swapped

_INDICES = 64  # bytes per token of ids, labels, masks and positions, which a trace takes as given

UNTRACEABLE = (RuntimeError, TypeError, AttributeError, LookupError)  # from a module that reads its tensors' numbers


class TraceSpec(NamedTuple):
    """What is traced."""

    model: PreTrainedModel  # real, or on the meta device
    device_type: str  # that it is meant for
    grid: Grid = Grid()
    attn_impl: str = "auto"
    packed: bool = False  # its frozen matrices are yet to be quantised
    accumulates: bool = True  # its parameters already have gradients, as in all calls of a step but the first
    tensor: int = 1  # ranks that its layers have been split among
    is_divided: bool = False  # its weights are split or sharded
    liger: bool = False  # its norms and its loss are Liger's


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
    graph: float = 0  # for each layer, when its graph is kept
    is_bound: bool = False  # by arithmetic, and not traced
    traced_tokens: int = 0  # whose keys and values `working` includes


class Graphs(NamedTuple):
    """Of layers that are not recomputed."""

    sizes: tuple[float, ...]  # bytes that each of the model's layers keeps for a token
    beyond: float = math.inf  # bytes that the loss or a tile's backward pass takes on top of them all


class Trace(NamedTuple):
    peak: float  # bytes on the device, besides weights and their gradients
    footprint: Footprint
    flops: float = 0  # of the traced layers and the head, with a fused kernel's attention
    graphs: Graphs = Graphs(())


def telling_length(spec: TraceSpec, tile_size: int, length: int) -> int | None:
    """A rank's `length`, if that is so short that it needs less than a long row with tiles of this size."""
    config, ranks = text_config(spec.model), spec.grid.size
    is_short = is_indexed(config) and sparse_scores(config, spec.device_type, tile_size * ranks, length * ranks)
    return length if length <= tile_size or is_short else None


def footprint(spec: TraceSpec, tile_size: int, length: int | None = None) -> Footprint:
    """From two tiles through a layer of each kind, with nothing stored on the device. No more of either change it.

    `length` is from `telling_length`.
    """
    plan = CallPlan(tile_size, keep_attention=True, limits=TierLimits(0))
    own = min(max(length, tile_size), 2 * tile_size) if length else 2 * tile_size
    return trace(spec, plan, own * spec.grid.size, depth=2, length=length).footprint


def kept_graphs(spec: TraceSpec, tile_size: int, length: int | None = None) -> Graphs:
    """From one tile through a layer of each kind."""
    plan = CallPlan(tile_size, keep_attention=True, recompute=False)
    return trace(spec, plan, tile_size * spec.grid.size, depth=2, length=length).graphs


def rough_footprint(spec: TraceSpec, tile_size: int) -> Footprint:
    """An upper bound by arithmetic. It spares a call that plainly fits the second that a trace takes."""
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
    resident, attention = 2 * _INDICES + 4 * dim * 4 + _index_keys(spec), heads * (dim * width + 4)
    hidden = (residual + getattr(config, "hidden_size_per_layer_input", 0) * 2) * width
    if is_indexed(config):
        budget = key_budget(config)
        largest = max(SparseKernel().workspace(spec.device_type), budget * heads * dim)
        layer += SPARSE_BYTES * (largest + 2 * tile_size * spec.grid.size * budget)
        hidden += 4 * budget
    working, each_graph = layer + loss + matrices, graph / tile_size / 2
    return Footprint(working, resident, hidden, attention, kv * width, kv * 4, graph=each_graph, is_bound=True)


def _index_keys(spec: TraceSpec) -> float:
    """Bytes for each token of a rank's slices. An indexer has the keys of all ranks."""
    indexers = filter(None, map(indexer_of, layers_of(spec.model))) if is_indexed(text_config(spec.model)) else ()
    return max((bytes_per_token(x, spec.model.dtype.itemsize) for x in indexers), default=0) * spec.grid.size


def trace(
    spec: TraceSpec,
    plan: CallPlan,
    tokens: int,
    depth: int | None = None,
    change: Callable[[PreTrainedModel, Meter], None] = lambda *_: None,
    stream: Stream | None = None,
    logprobs: bool = False,
    length: int | None = None,
) -> Trace:
    """A forward and backward pass of one labelled row, or of `stream`. What the plan offloads goes nowhere.

    `change` is given the fake model and the meter first, and what it allocates counts. With `logprobs` the last stage
    is theirs, and not the loss. Sparse attention is sized for a rank's `length`, or else for any.
    """
    model, grid, cpu = spec.model, spec.grid, torch.device("cpu")
    config, firsts = text_config(model), first_of_kind(model)
    kinds = Counter(firsts)
    # The first layer may need no gradient of its input, so its graph does not stand for the others of its kind.
    second = [at for at, first in enumerate(firsts) if first == 0 and not plan.recompute][1:2]
    depths = sorted({*kinds, *second, *range(min(depth or sys.maxsize, config.num_hidden_layers))})
    scores = None
    if length and is_indexed(config):
        scores = sparse_scores(config, spec.device_type, plan.tile_size * grid.size, length * grid.size)
    ids = torch.zeros(1, tokens, dtype=torch.long, device=cpu)
    tiles = cut_tiles(stream or make_stream(ids, None, None), plan.tile_size, cpu, grid, 0)
    is_plain = spec.attn_impl == "eager" or getattr(config, "attention_dropout", 0) > 0
    kernel: Kernel = PlainKernel() if is_plain else FusedAttention(spec.device_type != "cpu")
    ranks, store = _Peers(grid.size), _Sink(plan.limits)
    autocast = Autocast(cpu)
    if torch.is_autocast_enabled(spec.device_type):
        autocast.enabled, autocast.dtype = True, torch.get_autocast_dtype(spec.device_type)

    with tracing(spec, depths) as (fake, meter):
        lives: list[int] = []  # after each tile of each stage
        context = CallContext(
            model=fake,
            device=cpu,
            depths=depths,
            tiles=tiles,
            plan=replace(plan, attn_impl=kernel),
            loss_chunk=loss_chunk_size(fake, spec.device_type),
            parallelism=Parallelism(ranks, grid, sums=False),
            autocast=autocast,
            sparse_kernel=SparseAttention(spec.device_type, scores),
            fused_loss=fused_cross_entropy if spec.liger else None,
        )
        handoff = Handoff(
            store=store,
            prefetcher=WeightPrefetcher((), Copier(cpu)),
            progress=ProgressTracker(config, tiles, True, lambda _: lives.append(meter.live)),
        )
        divisor = torch.ones((), dtype=sum_dtype(fake.dtype))

        def forward() -> Tensor:
            if not logprobs:
                return run_stages(context, handoff, ids.flatten(), tokens - 1, divisor)[0]
            last = TiledLogprobs(context, handoff, sum(len(tile.labelled) for tile in tiles) * grid.size)
            return run_up_to(last.forward, context, handoff, ids.flatten(), tokens - 1).sum()

        change(fake, meter)
        with swapped(fake, "forward", forward):
            loss = fake()
        after_layers = lives[len(tiles) - 1 :: len(tiles)][: len(depths)]
        tables = {id(x): x.nbytes for x in tree_leaves(handoff.arguments) if isinstance(x, Tensor)}
        if loss.requires_grad:
            loss.backward()

    own = sum(len(tile.places) for tile in tiles)

    def mean(*names: str) -> float:
        """Stored for a token and layer, over all layers of the model."""
        total = sum(count * store.sizes[name, depths.index(first)] for first, count in kinds.items() for name in names)
        return total / own / config.num_hidden_layers

    width, wide = (autocast.dtype if autocast.enabled else context.dtype).itemsize, sum_dtype(context.dtype).itemsize
    kv = max((elements for elements, reach in handoff.kv_extents.values() if not reach), default=0)
    windows = max((elements * (reach or 0) for elements, reach in handoff.kv_extents.values()), default=0)
    if length and length <= plan.tile_size:  # there are no earlier tiles for a window to reach
        windows = 0
    shared = sum(size for (name, _), size in store.sizes.items() if name == "shared") / own / config.num_hidden_layers
    grown = dict(zip(depths, ((after - before) / own for before, after in pairwise([0, *after_layers])), strict=True))
    like = {firsts[at]: size for at, size in grown.items()}
    beyond = meter.peak - after_layers[-1] + windows * (width + wide)
    if not spec.accumulates:  # a layer's gradients come only as its graph goes
        others = (x for at, layer in enumerate(layers_of(model)) if at not in grown for x in layer.parameters())
        beyond -= wide * sum(x.numel() for x in others if x.requires_grad)
    return Trace(
        meter.peak + own * _INDICES,
        Footprint(
            working=meter.peak + windows * (width + wide),
            resident=sum(tables.values()) / own + _INDICES + _index_keys(spec),
            hidden=mean("hidden", "state", "argument", "selection", "returned") + 3 * shared,
            attention=mean("out", "lse"),
            kv=kv * width,
            kv_gradients=kv * wide,
            sent=ranks.sent / own / len(depths),
            layer_flops=meter.layer_flops / own / len(depths),
            head_flops=meter.head_flops / own,
            graph=max(grown.values()),
            traced_tokens=tokens,
        ),
        meter.layer_flops + meter.head_flops + (kernel.flops if isinstance(kernel, FusedAttention) else 0),
        Graphs(tuple(grown.get(at, like[first]) for at, first in enumerate(firsts)), beyond),
    )


@contextmanager
def tracing(spec: TraceSpec, depths: Container[int]) -> Iterator[tuple[PreTrainedModel, Meter]]:
    """A fake model, and a meter for what runs in the block, whose final peak leaves out the parameters' gradients."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        fake = make_fake_model(spec.model, mode, depths, spec.packed, spec.device_type != "cpu", spec.liger)
        with mode, without_gpu_packages():
            trained = [x for x in fake.parameters() if x.requires_grad]
            for parameter in trained:
                parameter.grad_dtype = sum_dtype(parameter.dtype)
                if spec.accumulates:
                    parameter.grad = torch.empty_like(parameter, dtype=parameter.grad_dtype)
            with Meter(text_config(fake).vocab_size) as meter:
                yield fake, meter
            if not spec.accumulates:
                meter.peak -= sum(x.grad.nbytes for x in trained if x.grad is not None)


class _Nowhere(Tier[None]):
    def _new_place(self, size: int) -> None:
        return None

    def write(self, place: None, data: Tensor) -> Wait:
        return lambda: None

    read = write


class _Sink(Store):
    """Adds up what is stored, by kind and layer."""

    def __init__(self, limits: TierLimits) -> None:
        super().__init__(limits)
        self.sizes: Counter[tuple[str, Any]] = Counter()
        self._nowhere = _Nowhere(math.inf)

    def put(self, key: Any, tensor: Tensor, often: bool = False) -> None:
        self.sizes[key[:2]] += tensor.nbytes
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
