"""Measure what a call needs by **tracing** it: running the engine on a copy of the model that has fake tensors."""

import math
import sys
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import pairwise
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel
from transformers.integrations import hub_kernels

from longspan.attention.kernel import Kernel, sum_dtype
from longspan.attention.plain import PlainKernel
from longspan.engine.hf.indexer import is_indexed
from longspan.engine.hf.recurrence import without_gpu_packages
from longspan.engine.hf.structure import first_of_kind, layers_of, text_config
from longspan.engine.offload.copy_stream import Copier, Wait
from longspan.engine.offload.store import Store
from longspan.engine.offload.tiers import Tier, TierLimits
from longspan.engine.offload.weights import WeightPrefetcher
from longspan.engine.planner.bound import INDICES, index_keys
from longspan.engine.planner.fake_model import make_fake_model
from longspan.engine.planner.footprint import Droppable, Footprint, Graphs, Trace, TraceSpec
from longspan.engine.planner.meter import Meter, Work
from longspan.engine.planner.stand_ins import (
    FusedAttention,
    SparseAttention,
    fused_cross_entropy,
    sparse_scores,
)
from longspan.engine.settings import CallPlan, loss_chunk_size
from longspan.engine.tiled.context import CallContext, Handoff
from longspan.engine.tiled.heads import CrossEntropy, Logprobs
from longspan.engine.tiled.progress import ProgressTracker
from longspan.engine.tiled.rank_sync import Parallelism
from longspan.engine.tiled.replay import Autocast
from longspan.engine.tiled.side_tensors import CARRIED
from longspan.engine.tiled.stages import run_stages
from longspan.engine.tiled.stream import Stream, cut_tiles, make_stream
from longspan.parallel.ranks import Ranks
from longspan.utils.swap import swapped

# Raised by a module that reads tensor data, which fake tensors do not have.
UNTRACEABLE = (RuntimeError, TypeError, AttributeError, LookupError)


def telling_length(spec: TraceSpec, tile_size: int, length: int) -> int | None:
    """Return `length` (tokens per rank) if it is so short that the call needs less working memory than a long one.

    Otherwise return None: all longer calls can share one trace at this tile size.
    """
    config, ranks = text_config(spec.model), spec.grid.size
    is_short = is_indexed(config) and sparse_scores(config, spec.device_type, tile_size * ranks, length * ranks)
    return length if length <= tile_size or is_short else None


def footprint(spec: TraceSpec, tile_size: int, length: int | None = None) -> Footprint:
    """Trace two tiles through one layer of each kind, with the store off the device, and return the footprint.

    More tiles or layers would give the same footprint. `length` is from `telling_length`.
    """
    plan = CallPlan(tile_size, keep_attention=True, limits=TierLimits(0))
    own = min(max(length, tile_size), 2 * tile_size) if length else 2 * tile_size
    return trace(spec, plan, own * spec.grid.size, depth=2, length=length).footprint


def kept_graphs(spec: TraceSpec, tile_size: int, length: int | None = None) -> Graphs:
    """Trace one tile through one layer of each kind, and return the memory that their autograd graphs keep."""
    plan = CallPlan(tile_size, keep_attention=True, recompute=False)
    return trace(spec, plan, tile_size * spec.grid.size, depth=2, length=length).graphs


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
    """Trace a forward and backward pass of one fully labelled row, or of `stream`. Offloaded tensors are discarded.

    `change` is called first, with the fake model and the meter, and whatever it allocates is counted. With `logprobs`
    the call computes log-probabilities instead of the loss. Sparse attention is sized for `length` tokens on a rank, or
    for the worst case if `length` is None.
    """
    model, grid, cpu = spec.model, spec.grid, torch.device("cpu")
    config, firsts = text_config(model), first_of_kind(model)
    # The first layer may need no gradient of its input, so its graph does not stand for the others of its kind.
    second = [at for at, first in enumerate(firsts) if first == 0 and not plan.recompute][1:2]
    depths = sorted({*firsts, *second, *range(min(depth or sys.maxsize, config.num_hidden_layers))})
    scores = None
    if length and is_indexed(config):
        scores = sparse_scores(config, spec.device_type, plan.tile_size * grid.size, length * grid.size)
    ids = torch.zeros(1, tokens, dtype=torch.long, device=cpu)
    tiles = cut_tiles(stream or make_stream(ids, None, None), plan.tile_size, cpu, grid, 0)
    is_plain = spec.attn_impl == "eager" or getattr(config, "attention_dropout", 0) > 0
    kernel: Kernel = PlainKernel() if is_plain else FusedAttention(spec.device_type != "cpu")
    ranks, store = _Peers(grid.size), _Sink(plan.limits)
    autocast = Autocast(cpu)
    if spec.autocast:
        autocast.enabled, autocast.dtype = True, spec.autocast

    with tracing(spec, depths) as (fake, meter):
        lives: list[int] = []  # live bytes after each tile of each stage
        context = CallContext(
            model=fake,
            device=cpu,
            depths=depths,
            tiles=tiles,
            plan=replace(plan, attn_impl=kernel),
            loss_chunk=loss_chunk_size(fake, spec.device_type),
            parallelism=Parallelism(ranks, grid, sums=False),
            autocast=autocast,
            target_count=sum(len(tile.labelled) for tile in tiles) * grid.size,
            sparse_kernel=SparseAttention(spec.device_type, scores, spec.sparse),
            fused_loss=fused_cross_entropy if spec.liger else None,
        )
        handoff = Handoff(
            store=store,
            prefetcher=_LayerWatcher(meter),
            progress=ProgressTracker(config, tiles, True, lambda _: lives.append(meter.live)),
        )

        def forward() -> Tensor:
            head = Logprobs() if logprobs else CrossEntropy(divisor=1)
            return run_stages(context, handoff, head, ids.flatten(), tokens - 1).value.sum()

        change(fake, meter)
        with swapped(fake, "forward", forward):
            loss = fake()
        after_layers = lives[len(tiles) - 1 :: len(tiles)][: len(depths)]
        tables = {id(x): x.nbytes for x in tree_leaves(handoff.arguments) if isinstance(x, Tensor)}
        forward_work = meter.work.copy()
        if loss.requires_grad:
            loss.backward()

    own = sum(len(tile.places) for tile in tiles)

    def stored(*names: str, but: Container[object] = ()) -> tuple[float, ...]:
        """Bytes stored under these key `names` per token, for each layer of the model."""
        keys = ([(name, depths.index(first)) for name in names] for first in firsts)
        return tuple(sum(store.sizes[key] for key in each if key not in but) / own for each in keys)

    def average(work: Mapping[int | None, Work]) -> Work:
        """An average layer's share of `work`, per token. Each kind of layer goes by its last traced layer."""
        of_kind = {firsts[at]: work[index] for index, at in enumerate(depths)}
        return sum((of_kind[first] for first in firsts), Work()) * (1 / len(firsts) / own)

    width, wide = (autocast.dtype if autocast.enabled else context.dtype).itemsize, sum_dtype(context.dtype).itemsize
    kv = max((elements for elements, reach in handoff.kv_extents.values() if not reach), default=0)
    windows = max((elements * (reach or 0) for elements, reach in handoff.kv_extents.values()), default=0)
    if length and length <= plan.tile_size:  # there are no earlier tiles for a window to reach
        windows = 0
    shared = sum(size for (name, _), size in store.sizes.items() if name == "shared") / own / config.num_hidden_layers
    grown = dict(zip(depths, ((after - before) / own for before, after in pairwise([0, *after_layers])), strict=True))
    like = {firsts[at]: size for at, size in grown.items()}
    carried = stored(*CARRIED, but={key[:2] for key in handoff.returned.values()})
    working, saving = meter.peak + windows * (width + wide), meter.first_call_saving
    each = Footprint(
        working=working,
        resident=sum(tables.values()) / own + INDICES + index_keys(spec),
        hidden=fmean(stored("hidden", "argument", "returned", *CARRIED)) + 3 * shared,
        attention=fmean(stored("out", "lse")),
        kv=kv * width,
        kv_gradients=kv * wide,
        droppable=Droppable(stored("hidden")[0], carried, stored("out", "lse")),
        sent=ranks.sent / own / len(depths),
        layer=average(meter.work),
        forward=average(forward_work),
        ends=meter.work[None] * (1 / own),
        graph=max(grown.values()),
        traced_tokens=tokens,
        first_call_saving=saving,
    )
    # In a step's first call, a layer's gradients are allocated only when its graph is being freed.
    others = (x for at, layer in enumerate(layers_of(model)) if at not in grown for x in layer.parameters())
    coming = wide * sum(x.numel() for x in others if x.requires_grad)
    sizes = tuple(grown.get(at, like[first]) for at, first in enumerate(firsts))
    graphs = Graphs(sizes, working - after_layers[-1], saving + coming, each.layer)
    flops = sum(x.flops for x in meter.work.values()) + (kernel.flops if isinstance(kernel, FusedAttention) else 0)
    if spec.accumulates:
        return Trace(meter.peak + own * INDICES, each, flops, graphs)
    return Trace(meter.peak - saving + own * INDICES, each.of_first_call(), flops, graphs.of_first_call())


@contextmanager
def tracing(spec: TraceSpec, depths: Container[int]) -> Iterator[tuple[PreTrainedModel, Meter]]:
    """Yield a fake model whose parameters already have gradients, and a meter that counts what runs in the block."""
    mode, meter = FakeTensorMode(allow_non_fake_inputs=True), Meter()
    with torch.inference_mode(False), torch.enable_grad(), without_gpu_packages(), _without_fallback_notices():
        fake = make_fake_model(spec, mode, depths, meter)
        with torch.autocast("cpu", enabled=False), mode:
            for parameter in (x for x in fake.parameters() if x.requires_grad):
                parameter.grad_dtype = sum_dtype(parameter.dtype)
                parameter.grad = torch.empty_like(parameter, dtype=parameter.grad_dtype)
                parameter.register_post_accumulate_grad_hook(meter.gradient_added)
            with meter:
                yield fake, meter


def _without_fallback_notices() -> AbstractContextManager[None]:
    """Silence transformers' warning that a kernel package is missing.

    It only appears since the fake model is on CPU.
    """
    return swapped(hub_kernels.logger, "warning_once", lambda *_: None)


class _LayerWatcher(WeightPrefetcher):
    """A prefetcher that fetches nothing. Every layer calls it, so it can tell the meter which layer is running."""

    def __init__(self, meter: Meter) -> None:
        super().__init__((), Copier(torch.device("cpu")))
        self._meter = meter

    @contextmanager
    def present(self, depth: int, then: int | None = None) -> Iterator[None]:
        with self._meter.inside(depth):
            yield


class _Nowhere(Tier[range]):
    def _grow(self, size: int) -> range:
        return range(size)

    def write(self, place: list[range], data: Tensor) -> Wait:
        return lambda: None

    read = write


class _Sink(Store):
    """A store that adds up the bytes put into it, by kind and layer, and discards whatever it offloads."""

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
    """Pretends to be rank 0 of a group of `size` ranks. It counts the bytes that it would send, and sends nothing."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self.sent = size, 0

    def _swap(
        self, received: Tensor, sent: Tensor, received_counts: list[int], sent_counts: list[int], overlaps: bool = False
    ) -> None:
        self.sent += sum(sent_counts[1:]) * sent.itemsize
