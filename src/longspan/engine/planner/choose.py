"""Choose the fastest plan that fits a call into the available memory. `longspan plan` reports the same choice."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from transformers import PreTrainedModel

from longspan.engine.hf.quantised import bits_of
from longspan.engine.hf.structure import layers_of, text_config
from longspan.engine.planner.bound import rough_footprint
from longspan.engine.planner.footprint import Footprint, Graphs, TraceSpec
from longspan.engine.planner.holding import Holding
from longspan.engine.planner.memory import MemoryBudget, PlanChoice, with_memory
from longspan.engine.planner.trace import UNTRACEABLE, footprint, kept_graphs, telling_length
from longspan.engine.settings import EngineConfig, larger_tile_sizes, tile_sizes
from longspan.engine.tables import device_parameters
from longspan.utils.devices import usable_memory
from longspan.utils.errors import first_line
from longspan.utils.notices import notify

Found = TypeVar("Found", Footprint, Graphs)

_RETREATS = 0.8, 0.95  # after running out of memory, try budgets of these fractions of the failed plan's estimate
# When memory is tight, short rows are traced at this many lengths between one power of two and the next.
_FINE_STEPS = 8


class Planner:
    """Chooses a plan for each call. It caches its traces, so only the first long call pays for one."""

    def __init__(self, on_trace: Callable[[], None] = lambda: None) -> None:
        """`on_trace` is called after each trace, so that the caller can tell that planning has not hung."""
        self._on_trace = on_trace
        self._traces: dict[object, Any] = {}
        # The most CPU memory ever seen free. Later readings are too low, because pinned buffers that wait for reuse
        # count as taken.
        self._host_free: float = 0

    def free_budget(self, model: PreTrainedModel, config: EngineConfig, has_host: bool) -> MemoryBudget:
        """Return the free memory, less room for the gradients and offloaded weights that the call will add."""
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
        """Return the fastest plan for a call of `tokens` over all ranks. If none fits, return the nearest to fitting.

        Unless `exact` is set, a call that fits even by the rough upper bound is not traced, and that bound is returned
        as its memory estimate.
        """
        own = math.ceil(tokens / spec.grid.size)
        bound = functools.cache(functools.partial(rough_footprint, spec))  # each walks through the whole model
        most, layers = own if exact else _rounded_up(own), text_config(spec.model).num_hidden_layers
        asked = config.keep_layers if torch.is_grad_enabled() else 0

        def plainly_fitting(reserved: float) -> PlanChoice | None:
            left = budget._replace(device=budget.device - reserved)
            return None if exact else _plainly_fitting(spec, tokens, config, left, lambda x: bound(min(x, own)))

        if asked:
            kept, held = min(asked, layers), _weights_held(spec, config)
            rough = Graphs((bound(own).graph,) * layers)
            if plain := plainly_fitting(kept * (own * rough.sizes[0] + held)):
                return _keeping(plain, kept, rough, own, held)
            traced = self.graphs(spec, config.tile_size or tile_sizes(spec.model, spec.device_type)[0], most)
            left = budget._replace(device=budget.device - _of_last([own * x + held for x in traced.sizes], kept))
            return _keeping(self._fitting(spec, tokens, config, left, most), kept, traced, own, held)

        plain = plainly_fitting(0)
        choice = plain or self._fitting(spec, tokens, config, budget, most)
        # Rounding the length up may be the only reason, so round it more finely.
        if not (exact or plain) and _gives_way(choice, spec, config, budget):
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
        traced = self.graphs(spec, choice.plan.tile_size, most)
        kept = _layers_within(_added(choice, traced, own), spare - choice.memory.device)
        return _keeping(choice, math.floor(kept) if own <= choice.plan.tile_size else kept, traced, own)

    def graphs(self, spec: TraceSpec, tile_size: int, most: int) -> Graphs:
        """Return the memory and work of layers that are not recomputed, for up to `most` tokens on a rank."""
        found = self._traced(kept_graphs, spec, tile_size, most)
        layers = text_config(spec.model).num_hidden_layers
        return found or Graphs((rough_footprint(spec, min(tile_size, most)).graph,) * layers)

    def holds_tree(
        self, spec: TraceSpec, tokens: int, longest: int, config: EngineConfig, budget: MemoryBudget
    ) -> bool:
        """Whether to run a prefix tree of `tokens` in one call rather than split it. Its longest row has `longest`.

        A tree that would spill to disk or need layers to be rerun is split, unless one row makes up most of it. Then
        splitting would save little.
        """
        frugal = replace(config, keep_layers=config.keep_layers or 0)
        plan, memory, _ = self.choose(spec, tokens, frugal, budget._replace(spare=0))
        spills = memory.disk and config.offload != "disk"
        reruns = plan.limited and plan.limited.extra_passes and not config.keep_inputs
        return memory.fits(budget) and (not (spills or reruns) or tokens <= 2 * longest)

    def more_frugal(
        self, spec: TraceSpec, tokens: int, config: EngineConfig, budget: MemoryBudget
    ) -> tuple[MemoryBudget, PlanChoice] | None:
        """After a call has run out of memory, return a smaller budget and its plan. None if no plan needs less."""
        failed = self.choose(spec, tokens, config, budget, exact=True).memory.device
        for share in _RETREATS:
            smaller = budget._replace(device=share * failed, spare=min(budget.spare, share * failed))
            if (choice := self.choose(spec, tokens, config, smaller, exact=True)).memory.device < 0.99 * failed:
                return smaller, choice
        return None

    def _with_larger_tiles(
        self, choice: PlanChoice, spec: TraceSpec, tokens: int, config: EngineConfig, spare: float, most: int
    ) -> PlanChoice:
        """Return `choice` with the largest tile size that fits in `spare` bytes.

        Spare memory goes to larger tiles before kept graphs, because graphs take more memory and save less time.
        """
        first = choice.plan.tile_size
        larger = [] if config.tile_size else larger_tile_sizes(first, spec.device_type)
        for size in [*(x for x in larger if x < 2 * math.ceil(tokens / spec.grid.size)), first]:
            plan, each = replace(choice.plan, tile_size=size), self._footprint(spec, size, most)
            found = with_memory(spec, tokens, config, MemoryBudget(math.inf), plan, each)
            if found.memory.device <= spare:
                break
        return found

    def _fitting(
        self, spec: TraceSpec, tokens: int, config: EngineConfig, budget: MemoryBudget, most: int
    ) -> PlanChoice:
        """Return the fastest plan that fits according to traces, or else the nearest.

        A rank has at `most` so many tokens.
        """
        holding, tried = Holding(text_config(spec.model), tokens, config), []
        for size, stream in _tilings(spec, config):
            each = self._footprint(spec, size, most)
            measure = functools.partial(with_memory, spec, tokens, config, budget, each=each)
            tried.append(choice := holding.within(holding.fastest(size, stream), measure, budget))
            # Skip further traces if smaller tiles cannot help. They shrink only a tile's working memory.
            is_last = stream or config.stream_kv is False or config.offload == "none"
            least = choice.memory.device - choice.memory.tile * 7 / 8
            if choice.memory.device <= budget.device + 1 or (is_last and least > budget.device):
                break
        return min(tried, key=lambda choice: (max(choice.memory.device - budget.device - 1, 0), choice.memory.disk))

    def _footprint(self, spec: TraceSpec, tile_size: int, most: int) -> Footprint:
        return self._traced(footprint, spec, tile_size, most) or rough_footprint(spec, min(tile_size, most))

    def _traced(self, measure: Callable[..., Found], spec: TraceSpec, tile_size: int, most: int) -> Found | None:
        """Run or reuse the trace `measure` for up to `most` tokens on a rank. None if the model cannot be traced."""
        tile_size = min(tile_size, most)
        length = telling_length(spec, tile_size, most)
        key = measure.__name__, tile_size, length, _what_is_traced(spec)
        if key not in self._traces:
            try:
                self._traces[key] = measure(spec._replace(accumulates=True), tile_size, length)
            except UNTRACEABLE as error:
                notify(f"Cannot trace this model ({first_line(error)}), so its memory is only a rough bound.")
                self._traces[key] = None
            self._on_trace()
        found = self._traces[key]
        return found if spec.accumulates or not found else found.of_first_call()


def _what_is_traced(spec: TraceSpec) -> Hashable:
    """The cache key of a trace. It is the same for a model on the meta device and once loaded, so both share traces."""
    model = spec.model
    trained = frozenset(name for name, x in model.named_parameters() if x.requires_grad)
    is_packed = spec.packed or any(map(bits_of, layers_of(model)[0].modules()))
    kernels = spec.attn_impl, spec.liger, spec.fla, spec.sparse, spec.experts
    return spec.device_type, spec.grid, spec.tensor, kernels, model.dtype, spec.autocast, trained, is_packed


def _plainly_fitting(
    spec: TraceSpec, tokens: int, config: EngineConfig, budget: MemoryBudget, bound_at: Callable[[int], Footprint]
) -> PlanChoice | None:
    """Return the fastest plan if even its upper bound fits without any further memory saving. Otherwise None."""
    plan = Holding(text_config(spec.model), tokens, config).fastest(*_tilings(spec, config)[0])
    first = with_memory(spec, tokens, config, budget, plan, bound_at(plan.tile_size))
    return None if _gives_way(first, spec, config, budget) else first


def _gives_way(choice: PlanChoice, spec: TraceSpec, config: EngineConfig, budget: MemoryBudget) -> bool:
    """Whether `choice` does not fit, or fits only by a memory saving that the caller did not ask for."""
    plan, memory = choice.plan, choice.memory
    spills = (memory.host and config.offload != "cpu") or (memory.disk and config.offload != "disk")
    holds_less = not config.keep_inputs if plan.limited else plan.keep_attention == (config.keep_attention is False)
    is_slower = holds_less or plan.stream_kv != bool(config.stream_kv)
    is_smaller = plan.tile_size < (config.tile_size or tile_sizes(spec.model, spec.device_type)[0])
    return bool(spills or is_slower or is_smaller or not memory.fits(budget))


def _rounded_up(tokens: int, steps: int = 1) -> int:
    """Round `tokens` up to a power of two, or to one of `steps` equal steps between two powers.

    Rows that are shorter than a tile then share a few traces, and do not need one for each length.
    """
    step = max((1 << (tokens - 1).bit_length()) // (2 * steps), 1)
    return -(-tokens // step) * step


def _spare(choice: PlanChoice, spec: TraceSpec, config: EngineConfig, budget: MemoryBudget, own: int) -> float:
    """Bytes that the call may fill just to run faster. 0 if it is short of memory or was asked to save memory."""
    is_asked = config.offload in ("cpu", "disk") or config.keep_attention is False or config.offload_weights
    is_tight = choice.memory.host or choice.memory.disk or choice.plan.stream_kv or not choice.plan.keep_attention
    if is_asked or is_tight or choice.plan.limited or _weights_held(spec, config):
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
    """Return `choice` changed to keep the graphs of the last `layers`. Each also holds `held` bytes of weights.

    Kept graphs are freed before any tile is recomputed, so they can use part of the memory planned for that tile.
    """
    size = _of_last(_added(choice, graphs, own), layers) - max(choice.memory.tile - graphs.beyond, 0)
    memory = choice.memory._replace(graphs=max(size, 0) + layers * held)
    return choice._replace(plan=replace(choice.plan, keep_layers=layers), memory=memory)


def _added(choice: PlanChoice, graphs: Graphs, own: int) -> list[float]:
    """The extra bytes that keeping its graph costs, for each layer.

    A graph includes the layer's output and attention's results. If the store would have held these on the device
    anyway, they are not counted again.
    """
    each, memory = choice.footprint, choice.memory
    stored = each.hidden + (each.attention if choice.plan.keep_attention else 0)
    is_saved = not (memory.host or memory.disk or each.is_bound)
    return [own * max(size - stored * is_saved, 0) for size in graphs.sizes]


def _of_last(sizes: Sequence[float], layers: float) -> float:
    return sum(size * min(layers - later, 1) for later, size in enumerate(reversed(sizes)) if later < layers)


def _layers_within(sizes: Sequence[float], room: float) -> float:
    """How many of the last layers' graphs fit in `room` bytes. The result may be a fraction, such as 2.5."""
    for later, size in enumerate(reversed(sizes)):
        if size > room:
            return later + max(room, 0) / max(size, 1)
        room -= size
    return len(sizes)


def _tilings(spec: TraceSpec, config: EngineConfig) -> list[tuple[int, bool]]:
    """Return each (tile size, whether K/V are streamed) that `config` allows, fastest first."""
    sizes = [config.tile_size] if config.tile_size else tile_sizes(spec.model, spec.device_type)
    if config.stream_kv is not None:
        streams = [config.stream_kv]
    elif config.offload == "none":
        streams = [False]
    else:
        streams = [False, True]
    return list(itertools.product(sizes, streams))
