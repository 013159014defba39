"""The fastest plan that fits a call into the memory there is. `longspan plan` reports the same choice."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from transformers import PreTrainedModel

from longspan.engine.hf.quantised import bits_of
from longspan.engine.hf.structure import layers_of, sizes_of, text_config
from longspan.engine.offload.disk import offload_folder
from longspan.engine.offload.limits import TierLimits, tier_limits
from longspan.engine.planner.bound import rough_footprint
from longspan.engine.planner.footprint import Footprint, Graphs, TraceSpec
from longspan.engine.planner.trace import UNTRACEABLE, footprint, kept_graphs, telling_length
from longspan.engine.settings import PAGE, CallPlan, EngineConfig, larger_tile_sizes, tile_sizes
from longspan.engine.tables import device_parameters
from longspan.utils.devices import usable_memory
from longspan.utils.errors import first_line
from longspan.utils.notices import notify

Found = TypeVar("Found", Footprint, Graphs)

_RETREATS = 0.8, 0.95  # of what a call that ran out of memory was planned to need
_FINE_STEPS = 8  # traces between a short row's length and twice that, where memory is tight


class MemoryBudget(NamedTuple):
    """Bytes that one rank's call may use, with headroom already taken off. A CPU has no host apart from its device."""

    device: float
    host: float = 0
    disk: float = math.inf
    spare: float = 0  # how much of the device a call may fill for the sake of speed alone


class MemoryEstimate(NamedTuple):
    """Bytes that one rank's call uses, besides weights, their gradients and the optimizer."""

    tile: float
    kv: float
    positions: float
    stored: float  # on the device
    host: float
    disk: float
    graphs: float = 0  # what the layers that are not recomputed add

    @property
    def device(self) -> float:
        return self.tile + self.kv + self.positions + self.stored + self.graphs

    def fits(self, budget: MemoryBudget) -> bool:
        return self.device <= budget.device + 1 and self.disk <= budget.disk


class PlanChoice(NamedTuple):
    plan: CallPlan
    memory: MemoryEstimate
    footprint: Footprint


class Planner:
    """Remembers its traces, so only the first long call pays for one."""

    def __init__(self, on_trace: Callable[[], None] = lambda: None) -> None:
        """`on_trace` is called after each trace, as a sign of life."""
        self._on_trace = on_trace
        self._traces: dict[object, Any] = {}
        self._host_free: float = 0  # the most that ever was: pinned buffers that wait for reuse count as taken

    def free_budget(self, model: PreTrainedModel, config: EngineConfig, has_host: bool) -> MemoryBudget:
        """What is free now, less the gradients and the offloaded weights that are about to arrive."""
        coming = sum(4 * x.numel() for x in model.parameters() if x.requires_grad and x.grad is None)
        if config.offload_weights and has_host:
            coming += 2 * sum(x.nbytes for x in device_parameters(layers_of(model)[0]))
        if has_host:
            self._host_free = max(self._host_free, usable_memory(torch.device("cpu")))
        free = usable_memory(model.device) - coming
        # Only half is spare, because the caller may run other things before the backward pass.
        return MemoryBudget(free, self._host_free, spare=free / 2)

    def choose(
        self, spec: TraceSpec, tokens: int, config: EngineConfig, budget: MemoryBudget, exact: bool = False
    ) -> PlanChoice:
        """For a call with `tokens` over all ranks. If nothing fits, the plan that comes nearest.

        Unless `exact` is asked for, a call that plainly fits is not traced, and its need is an upper bound.
        """
        own = math.ceil(tokens / spec.grid.size)
        bound = functools.cache(functools.partial(rough_footprint, spec))  # each walks through the whole model
        most, layers = own if exact else _rounded_up(own), text_config(spec.model).num_hidden_layers
        asked = config.keep_layers if torch.is_grad_enabled() else 0

        def graphs(tile_size: int) -> Graphs:
            found = self._traced(kept_graphs, spec, tile_size, most)
            return found or Graphs((rough_footprint(spec, min(tile_size, most)).graph,) * layers)

        def plainly_fitting(reserved: float) -> PlanChoice | None:
            left = budget._replace(device=budget.device - reserved)
            return None if exact else _plainly_fitting(spec, tokens, config, left, lambda x: bound(min(x, own)))

        if asked:
            kept, held = min(asked, layers), _weights_held(spec, config)
            rough = Graphs((bound(own).graph,) * layers)
            if plain := plainly_fitting(kept * (own * rough.sizes[0] + held)):
                return _keeping(plain, kept, rough, own, held)
            traced = graphs(config.tile_size or tile_sizes(spec.model, spec.device_type)[0])
            left = budget._replace(device=budget.device - _of_last([own * x + held for x in traced.sizes], kept))
            return _keeping(self._fitting(spec, tokens, config, left, most), kept, traced, own, held)

        plain = plainly_fitting(0)
        choice = plain or self._fitting(spec, tokens, config, budget, most)
        if not (exact or plain) and _gives_way(choice, spec, config, budget):  # perhaps only to the rounding
            most = _rounded_up(own, _FINE_STEPS)
            choice = self._fitting(spec, tokens, config, budget, most)
        spare, is_one_tile = _spare(choice, spec, config, budget, own), own <= choice.plan.tile_size
        if not spare or (is_one_tile and asked == 0):
            return choice
        if plain and is_one_tile:
            whole = _keeping(plain, layers, Graphs((bound(own).graph,) * layers), own)
            if whole.memory.device <= spare:
                return whole
        choice = self._with_larger_tiles(choice, spec, tokens, config, spare, most)
        if asked == 0:
            return choice
        traced = graphs(choice.plan.tile_size)
        kept = _layers_within(_added(choice, traced, own), spare - choice.memory.device)
        return _keeping(choice, math.floor(kept) if own <= choice.plan.tile_size else kept, traced, own)

    def holds_tree(
        self, spec: TraceSpec, tokens: int, longest: int, config: EngineConfig, budget: MemoryBudget
    ) -> bool:
        """Whether rows of up to `longest` tokens should run as one tree of `tokens`, and not as two.

        Only a tree that is mostly one row is worth the disk, which its halves would hardly need less of.
        """
        frugal = replace(config, keep_layers=config.keep_layers or 0)
        memory = self.choose(spec, tokens, frugal, budget._replace(spare=0)).memory
        return memory.fits(budget) and (not memory.disk or config.offload == "disk" or tokens <= 2 * longest)

    def more_frugal(
        self, spec: TraceSpec, tokens: int, config: EngineConfig, budget: MemoryBudget
    ) -> tuple[MemoryBudget, PlanChoice] | None:
        """After a call has run out of memory: a smaller budget, and its plan. None if nothing needs less."""
        failed = self.choose(spec, tokens, config, budget, exact=True).memory.device
        for share in _RETREATS:
            smaller = budget._replace(device=share * failed, spare=min(budget.spare, share * failed))
            if (choice := self.choose(spec, tokens, config, smaller, exact=True)).memory.device < 0.99 * failed:
                return smaller, choice
        return None

    def _with_larger_tiles(
        self, choice: PlanChoice, spec: TraceSpec, tokens: int, config: EngineConfig, spare: float, most: int
    ) -> PlanChoice:
        """The largest that fit in `spare` bytes. They come before graphs, which take more and save less."""
        first = choice.plan.tile_size
        larger = [] if config.tile_size else larger_tile_sizes(first, spec.device_type)
        for size in [*(x for x in larger if x < 2 * math.ceil(tokens / spec.grid.size)), first]:
            plan, each = replace(choice.plan, tile_size=size), self._footprint(spec, size, most)
            found = _choice(spec, tokens, config, MemoryBudget(math.inf), plan, each)
            if found.memory.device <= spare:
                break
        return found

    def _fitting(
        self, spec: TraceSpec, tokens: int, config: EngineConfig, budget: MemoryBudget, most: int
    ) -> PlanChoice:
        """By traces, of tiles of at `most` so many tokens."""
        tried = []
        for alike in _choices(spec, tokens, config, budget, lambda x: self._footprint(spec, x, most)):
            tried += alike
            # Of these, one that stays off the disk: computing attention again is quicker than a disk.
            if fitting := [choice for choice in alike if choice.memory.fits(budget)]:
                return next((choice for choice in fitting if not choice.memory.disk), fitting[0])
            # Before paying for another trace: smaller tiles store as much, and need as much for all else.
            is_last = alike[0].plan.stream_kv or config.stream_kv is False or config.offload == "none"
            least = min(x.memory.device - x.memory.tile * 7 / 8 for x in alike)
            if any(x.memory.device <= budget.device + 1 for x in alike) or (is_last and least > budget.device):
                break
        return min(tried, key=lambda choice: (max(choice.memory.device - budget.device, 0), choice.memory.disk))

    def _footprint(self, spec: TraceSpec, tile_size: int, most: int) -> Footprint:
        return self._traced(footprint, spec, tile_size, most) or rough_footprint(spec, min(tile_size, most))

    def _traced(self, measure: Callable[..., Found], spec: TraceSpec, tile_size: int, most: int) -> Found | None:
        """For a call with at `most` so many tokens on a rank."""
        tile_size = min(tile_size, most)
        length = telling_length(spec, tile_size, most)
        key = measure.__name__, tile_size, length, _what_is_traced(spec)
        if key not in self._traces:
            try:
                self._traces[key] = measure(spec._replace(accumulates=True), tile_size, length)
            except UNTRACEABLE as error:
                notify(f"Cannot trace this model ({first_line(error)}); using a rough bound.")
                self._traces[key] = None
            self._on_trace()
        found = self._traces[key]
        return found if spec.accumulates or not found else found.of_first_call()


def _what_is_traced(spec: TraceSpec) -> Hashable:
    """It is equal for a model's skeleton and for the loaded model, so a run reuses the traces of its set-up."""
    model = spec.model
    trained = frozenset(name for name, x in model.named_parameters() if x.requires_grad)
    is_packed = spec.packed or any(map(bits_of, layers_of(model)[0].modules()))
    kernels = spec.attn_impl, spec.liger, spec.fla
    return spec.device_type, spec.grid, spec.tensor, kernels, model.dtype, spec.autocast, trained, is_packed


def _plainly_fitting(
    spec: TraceSpec, tokens: int, config: EngineConfig, budget: MemoryBudget, bound_at: Callable[[int], Footprint]
) -> PlanChoice | None:
    """The fastest plan of all, if even its upper bound fits in the tier that was asked for."""
    first = next(_choices(spec, tokens, config, budget, bound_at))[0]
    return None if _gives_way(first, spec, config, budget) else first


def _gives_way(choice: PlanChoice, spec: TraceSpec, config: EngineConfig, budget: MemoryBudget) -> bool:
    """Whether it is short of memory, or saves some in a way that was not asked for."""
    plan, memory = choice.plan, choice.memory
    spills = (memory.host and config.offload != "cpu") or (memory.disk and config.offload != "disk")
    is_slower = plan.keep_attention == (config.keep_attention is False) or plan.stream_kv != bool(config.stream_kv)
    is_smaller = plan.tile_size < (config.tile_size or tile_sizes(spec.model, spec.device_type)[0])
    return bool(spills or is_slower or is_smaller or not memory.fits(budget))


def _rounded_up(tokens: int, steps: int = 1) -> int:
    """A trace for each power of two, or so many `steps` between two, serves all rows that are shorter than a tile."""
    step = max((1 << (tokens - 1).bit_length()) // (2 * steps), 1)
    return -(-tokens // step) * step


def _spare(choice: PlanChoice, spec: TraceSpec, config: EngineConfig, budget: MemoryBudget, own: int) -> float:
    """Bytes that the call may take for speed alone. Nothing, if it is short of memory or was asked to save some."""
    is_asked = config.offload in ("cpu", "disk") or config.keep_attention is False or config.offload_weights
    is_tight = choice.memory.host or choice.memory.disk or choice.plan.stream_kv or not choice.plan.keep_attention
    if is_asked or is_tight or _weights_held(spec, config):
        return 0
    if own <= choice.plan.tile_size and not spec.is_divided and spec.grid.size == 1:
        return budget.device  # a short row, which the stock model would not recompute either
    return 0 if config.tile_size else min(budget.spare, budget.device)


def _weights_held(spec: TraceSpec, config: EngineConfig) -> int:
    """Bytes of offloaded or ZeRO-3 weights that a layer's graph may keep on the device. FSDP2 frees its own."""
    parameters = device_parameters(layers_of(spec.model)[-1])
    moving = (x for x in parameters if hasattr(x, "ds_id") or (config.offload_weights and not x.requires_grad))
    return sum(getattr(x, "ds_numel", x.numel()) * x.element_size() for x in moving)


def _keeping(choice: PlanChoice, layers: float, graphs: Graphs, own: int, held: float = 0) -> PlanChoice:
    """With the graphs of the last `layers`, each of which also holds `held` bytes of weights.

    No tile is recomputed while any graph is left, so graphs take a part of the room that is planned for that tile.
    """
    size = _of_last(_added(choice, graphs, own), layers) - max(choice.memory.tile - graphs.beyond, 0)
    memory = choice.memory._replace(graphs=max(size, 0) + layers * held)
    return choice._replace(plan=replace(choice.plan, keep_layers=layers), memory=memory)


def _added(choice: PlanChoice, graphs: Graphs, own: int) -> list[float]:
    """Bytes for each layer. Its graph has the output and attention's results, which the store would have held."""
    each, memory = choice.footprint, choice.memory
    stored = each.hidden + (each.attention if choice.plan.keep_attention else 0)
    is_saved = not (memory.host or memory.disk or each.is_bound)
    return [own * max(size - stored * is_saved, 0) for size in graphs.sizes]


def _of_last(sizes: Sequence[float], layers: float) -> float:
    return sum(size * min(layers - later, 1) for later, size in enumerate(reversed(sizes)) if later < layers)


def _layers_within(sizes: Sequence[float], room: float) -> float:
    """How many of the last layers have `room`, with a share of the one before them."""
    for later, size in enumerate(reversed(sizes)):
        if size > room:
            return later + max(room, 0) / max(size, 1)
        room -= size
    return len(sizes)


def _choices(
    spec: TraceSpec, tokens: int, config: EngineConfig, budget: MemoryBudget, footprint_at: Callable[[int], Footprint]
) -> Iterator[list[PlanChoice]]:
    """All that `config` allows, fastest first. Those in one list differ only in keeping attention's results."""
    sizes = [config.tile_size] if config.tile_size else tile_sizes(spec.model, spec.device_type)
    if config.stream_kv is not None:
        streams = [config.stream_kv]
    elif config.offload == "none":
        streams = [False]
    else:
        streams = [False, True]
    keeps = [True, False] if config.keep_attention is None else [config.keep_attention]
    for size, stream in itertools.product(sizes, streams):
        each = footprint_at(size)
        yield [_choice(spec, tokens, config, budget, CallPlan(size, keep, stream), each) for keep in keeps]


def _choice(
    spec: TraceSpec, tokens: int, config: EngineConfig, budget: MemoryBudget, tried: CallPlan, each: Footprint
) -> PlanChoice:
    own, layers = math.ceil(tokens / spec.grid.size), text_config(spec.model).num_hidden_layers
    stored, kv = own * each.hidden, each.kv
    if torch.is_grad_enabled():
        for_each_layer = each.hidden + each.attention if tried.keep_attention else each.hidden
        stored = own * (each.hidden + layers * for_each_layer)
        kv += each.kv_gradients
    page = min(tokens, tried.page_size(spec.grid.size) or tokens)
    streamed = (tokens - page) * kv
    # The tile's own page, and of streamed ones the one in use, the next, and the last on its way out.
    # The kernel also makes a block's dK and dV before they are added up, on a GPU at the width of the queries.
    heads, kv_heads, *_ = sizes_of(spec.model.config)
    wider = 1 if spec.device_type == "cpu" else heads / kv_heads
    kv_here = min(tokens, 4 * page) * kv + min(tokens, PAGE) * each.kv * wider
    working = each.working - min(tokens, each.traced_tokens) * kv
    fixed = working + kv_here + own * each.resident

    on_device, on_host, *_ = tier_limits(config.offload, budget.device - fixed, budget.host)
    here = min(stored + streamed, on_device)
    host = min(stored + streamed - here, on_host)
    memory = MemoryEstimate(working, kv_here, own * each.resident, here, host, stored + streamed - here - host)
    # The last tier that is needed has no limit, so an estimate that is a little low sends nothing further down.
    limits = TierLimits()
    if memory.disk:
        limits = TierLimits(on_device, on_host, offload_folder(config.offload_dir), min(streamed, host))
    elif memory.host:
        limits = TierLimits(on_device, math.inf)
    return PlanChoice(replace(tried, limits=limits, attn_impl=spec.attn_impl), memory, each)
