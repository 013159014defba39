"""Estimates of a run's peak memory for a given number of tokens, with the settings that the engine will choose."""

import copy
import math
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

from longspan.dataset.load import Data
from longspan.dataset.sharing.saving import Saving, find_saving, rules_for, shares
from longspan.engine.fused.checking import FusedChoice, is_on
from longspan.engine.fused.experts_check import choose_experts
from longspan.engine.fused.fla_check import choose_fla
from longspan.engine.fused.liger_check import choose_liger
from longspan.engine.fused.sparse_check import choose_sparse
from longspan.engine.hf.embed_and_head import rope_class
from longspan.engine.hf.structure import layers_of, sizes_of
from longspan.engine.planner.choose import Planner
from longspan.engine.planner.footprint import TraceSpec
from longspan.engine.planner.memory import MemoryBudget, PlanChoice
from longspan.engine.planner.stock import rough_stock_activations, stock_activations
from longspan.engine.planner.tower import VisualSizes
from longspan.engine.planner.trace import UNTRACEABLE
from longspan.engine.settings import EngineConfig
from longspan.models.blueprint import Blueprint
from longspan.models.frozen import frozen_blueprint, reward_blueprint
from longspan.models.runner import engine_config
from longspan.parallel.grid import Grid, choose_grid
from longspan.parallel.ranks import Ranks
from longspan.parallel.tensor import narrow
from longspan.sizing.machine import Machine, nccl_allowance
from longspan.sizing.weights import Weights, weigh
from longspan.utils.devices import GIB, HEAP_TENSOR

LONGEST = 2**30  # where the search for the longest row stops
_HOLES = 96 * 2**20  # bytes that tiles waste by fragmenting the heap on a CPU, measured on several model shapes
_HEAP_MARGIN = 1.25  # fragmentation varies, so the heap is used only if 1.25 times the planned memory is available
_ACTIVATIONS = "activations", "tile", "K/V", "positions", "store", "graphs", "tower"  # freed before the update
# At most this share of a call's memory budget is filled just to go faster, so that speed never risks running out.
_SPARE = 0.8


class Estimate(NamedTuple):
    """One rank's peak use of device memory, CPU memory (`host`) and disk, in bytes."""

    parts: dict[str, float]  # device memory by purpose, such as "weights" or "tile"
    host: float
    disk: float
    shortage: str | None  # the resource that is too small: "device", "host" or "disk". None if the run fits
    choice: PlanChoice | None  # None for the stock engine
    is_bound: bool = False  # true if the activations could not be traced, so that their figure is an upper bound

    @property
    def device(self) -> float:
        return sum(self.parts.values())

    @property
    def required(self) -> float:
        """The device memory that must be usable.

        The saving of a one-step run does not count here, because the run may be resumed for more steps.
        """
        return self.device - self.parts.get("one_step", 0)


@dataclass(frozen=True)
class Estimator:
    blueprint: Blueprint
    machine: Machine
    data_groups: int = 1
    planner: Planner = field(default_factory=Planner)
    has_fixed_ranks: bool = False  # the user gave the number of ranks, so it stays when the options change
    visuals: VisualSizes = field(default_factory=VisualSizes)  # the largest of the data's images and videos

    @property
    def ranks(self) -> int:
        return self.data_groups * self.blueprint.options.ranks_per_row

    @cached_property
    def spec(self) -> TraceSpec:
        blueprint, options = self.blueprint, self.blueprint.options
        grid, kind = blueprint.grid.grid if blueprint.grid else Grid(), blueprint.placement.device.type
        # Rows are distributed by length, so a data-parallel group may get extra batches and have to accumulate.
        accumulates = options.gradient_accumulation_steps != 1 or self.data_groups > 1
        accumulates |= options.shard != "none"  # a call's full gradients are always held in addition to the shards
        model = blueprint.compact_skeleton()
        if options.tp_size > 1:
            narrow(layers_of(model := copy.deepcopy(model)), model.config, options.tp_size)
        is_packed = bool(options.quant_bits)
        divided = options.tp_size, options.is_divided
        kernels = self._has_liger, is_on(self.fla), is_on(self.sparse), is_on(self.experts)
        spec = TraceSpec(model, kind, grid, options.attn_impl, is_packed, accumulates, *divided, *kernels)
        return spec._replace(visuals=self.visuals)

    @cached_property
    def fla(self) -> FusedChoice | None:
        """Whether flash-linear-attention's kernels are used, and why. None for a model without delta-rule layers."""
        blueprint, (device, _, dtype, _) = self.blueprint, self.blueprint.placement
        return choose_fla(blueprint.skeleton, device, dtype, blueprint.options.sequence_parallel_size)

    @cached_property
    def sparse(self) -> FusedChoice | None:
        """Whether sparse attention runs on the fused kernels, and why. None for a model without it."""
        blueprint, (device, _, dtype, _) = self.blueprint, self.blueprint.placement
        return choose_sparse(blueprint.source.text, blueprint.options.attn_impl, device, dtype)

    @cached_property
    def experts(self) -> FusedChoice | None:
        """Whether the experts run on the fused kernels, and why. None for a model without stacked experts."""
        device, _, dtype, _ = self.blueprint.placement
        return choose_experts(self.blueprint.skeleton, device, dtype)

    @property
    def _has_liger(self) -> bool:
        """Whether the plan counts on Liger's kernels.

        It never does for preference training or a classifier. For a GPU that is not in this machine, it does only if
        the user asks for them.
        """
        options, (device, _, dtype, _) = self.blueprint.options, self.blueprint.placement
        if options.objective.compares or options.objective.has_head or not options.is_tiled:
            return False
        asked = engine_config(options).use_liger_kernel
        if not self.machine.is_here:
            return bool(asked)
        return choose_liger(asked, self.blueprint.source.config, device, dtype).is_on

    @cached_property
    def weights(self) -> Weights:
        options = self.blueprint.options
        replicas = self.data_groups * options.sequence_parallel_size
        return weigh(self.spec.model, self.blueprint.source.config, options, bool(self.machine.host), replicas)

    @cached_property
    def frozen(self) -> tuple[float, float]:
        """The device and host bytes of the models that stay loaded beside the trained one, such as a teacher."""
        found = [
            weigh(each.compact_skeleton(), each.source.config, each.options, bool(self.machine.host), 1)
            for find in (frozen_blueprint, reward_blueprint)
            if (each := find(self.blueprint, needs_weights=False))
        ]
        return sum(x.weights for x in found), sum(x.frozen_on_host for x in found)

    @cached_property
    def budget(self) -> MemoryBudget:
        """The memory that is left for one call of the engine, after weights, gradients and optimizer state."""
        machine, weights = self.machine, self.weights
        host = machine.host and max(machine.host - weights.host - self.frozen[1], 1)
        taken = machine.process + weights.device + weights.mapped + self.frozen[0]
        spare = _SPARE * (machine.usable - taken)
        if not machine.host:  # leave room for the heap: it saves more time than keeping layers in that memory would
            spare = min(spare, machine.usable / _HEAP_MARGIN - _HOLES - taken - 1)
        return MemoryBudget(machine.usable + self._yielding - taken, host, machine.disk, max(spare, 0))

    def at(self, tokens: int, exact: bool = True) -> Estimate:
        """Estimate the peak memory of one call of the model on `tokens` tokens.

        With `exact=False`, a call that clearly fits is not traced, and gets an upper bound instead.
        """
        return self._estimate(tokens, exact, self._config, self.budget)

    def of_one_step(self, estimate: Estimate) -> Estimate:
        """Lower `estimate` for a run that has only one step.

        The optimizer creates its state in its first update, after the activations are freed. A one-step run therefore
        never holds both at once.
        """
        weights = self.weights
        moving = sum(estimate.parts.get(name, 0) for name in _ACTIVATIONS)
        saved = min(weights.optimizer - weights.masters, max(moving - weights.update, 0))
        if "heap" in estimate.parts:  # the heap keeps the activations' memory, and only small tensors can reuse it
            trained = (4 * x.numel() for x in self.spec.model.parameters() if x.requires_grad)
            saved = min(saved, 2 * sum(size for size in trained if size <= HEAP_TENSOR))
        return estimate._replace(parts=estimate.parts | {"one_step": -saved})

    def fits(self, tokens: int) -> bool:
        return not self.frugal(tokens).shortage

    def frugal(self, tokens: int) -> Estimate:
        """Estimate with as few traces as possible: short rows share a trace, and no spare memory is used for speed."""
        return self._estimate(tokens, False, self._frugal_config, self.budget._replace(spare=0))

    def within(self, tokens: int, room: float, tile_size: int | None = None) -> Estimate:
        """Estimate a call that has `room` bytes of device memory and uses none of it just to go faster."""
        config = replace(self._frugal_config, tile_size=tile_size) if tile_size else self._frugal_config
        estimate = self._estimate(tokens, True, config, self.budget._replace(device=room, spare=0))
        return estimate._replace(parts={name: size for name, size in estimate.parts.items() if name != "heap"})

    @cached_property
    def known(self) -> "Estimator":
        """An estimator that never offloads to a host or a disk whose size is unknown."""
        machine = self.machine.known()
        return self if machine == self.machine else replace(self, machine=machine)

    def unchecked_needs(self, estimate: Estimate) -> dict[str, float]:
        """Return the bytes that one rank needs on each resource, host or disk, whose size is unknown."""
        needs = {"host": estimate.host, "disk": estimate.disk}
        return {name: size for name, size in needs.items() if size > 1 and name in self.machine.unchecked}

    def holds_tree(self, tokens: int, longest: int, ranks: Ranks | None = None, has_heap: bool = False) -> bool:
        """Return whether a prefix tree of `tokens` tokens fits in memory on all `ranks`.

        `longest` is the tree's longest row. With `has_heap`, the tree must also leave a margin for heap fragmentation.
        """
        budget = self.budget._replace(device=self.budget.spare) if has_heap else self.budget
        own = self.planner.holds_tree(self.spec, tokens, longest, self._config, budget)
        return all((ranks or Ranks()).compare([own], self.blueprint.placement.device)[0])

    def saving(self, data: Data, step_size: int) -> Saving:
        """Return what sharing prefixes saves on this machine, where a prefix tree that is too large is split."""
        options, config = self.blueprint.options, self.blueprint.source.text
        rules = rules_for(options, partial(rope_class, config), self.holds_tree)
        return find_saving(data, options, step_size, self.data_groups, rules)

    @cached_property
    def _config(self) -> EngineConfig:
        return engine_config(self.blueprint.options)

    @property
    def _frugal_config(self) -> EngineConfig:
        return replace(self._config, keep_layers=self._config.keep_layers or 0)

    def _estimate(self, tokens: int, exact: bool, config: EngineConfig, budget: MemoryBudget) -> Estimate:
        options, machine, weights = self.blueprint.options, self.machine, self.weights
        parts = {"weights": weights.weights, "gradients": weights.gradients, "optimizer": weights.optimizer}
        parts |= {"gathered": weights.gathered, "weights": weights.weights + self.frozen[0]}
        choice = self.planner.choose(self.spec, tokens, config, budget, exact) if options.is_tiled else None
        moving, is_bound = _tiled_activations(choice) if choice else self._stock_activations(tokens)
        host, disk = weights.host + self.frozen[1], 0.0
        if choice:
            host, disk = host + choice.memory.host, choice.memory.disk
        # The optimizer step runs after the activations are freed, so it can reuse their memory.
        parts |= moving | {"update": max(weights.update - sum(moving.values()), 0), "process": machine.process}
        parts["file"] = weights.mapped
        if self.wants_heap(choice) and _HEAP_MARGIN * (sum(parts.values()) + _HOLES) <= machine.usable:
            parts["heap"] = _HOLES
        over = {
            "device": sum(parts.values()) > machine.usable + self._yielding + 1,
            "host": weights.host + self.frozen[1] > machine.host,
            "disk": disk > machine.disk,
        }
        return Estimate(parts, host, disk, next((name for name in over if over[name]), None), choice, is_bound)

    def _stock_activations(self, tokens: int) -> tuple[dict[str, float], bool]:
        """Return the bytes of the stock engine's activations, and whether that figure is only an upper bound."""
        rows = self.blueprint.options.per_device_train_batch_size
        try:
            return {"activations": stock_activations(self.spec, rows, math.ceil(tokens / rows))}, False
        except UNTRACEABLE:
            return {"activations": rough_stock_activations(self.spec, rows, math.ceil(tokens / rows))}, True

    def wants_heap(self, choice: PlanChoice | None) -> bool:
        """Return whether a CPU run should allocate its tensors on the heap, and not map memory for each tensor.

        The heap is faster but takes more memory, and only `--offload auto` makes that trade. A sharded run never does,
        because gathered layers fragment the heap and can waste more than a rank's whole shard.
        """
        options = self.blueprint.options
        is_free = not self.machine.host and options.offload == "auto" and options.shard == "none"
        if not (is_free and choice):
            return False
        return choice.plan.keep_attention and not (choice.plan.limited or choice.memory.disk)

    def stock(self, tokens: int) -> Estimate:
        plain = self.blueprint.with_options(engine="stock", tp_size=1, shard="none", offload_optimizer=False)
        return replace(self, blueprint=plain).at(tokens)

    def call_tokens(self, length: int, reply: float = math.inf) -> int:
        """Return the tokens in a batch of rows of this `length`. A pair adds a rejected reply of up to `reply`."""
        options = self.blueprint.options
        if options.objective.samples:
            return length + options.replies_per_row * options.max_completion_length
        rejected = (options.objective.replies - 1) * (min(length, reply) if shares(options) else length)
        return options.per_device_train_batch_size * int(length + rejected)

    def longest(self, reply: float = math.inf) -> int:
        """Return the longest row length at which a whole batch is known to fit, to within 1%. 0 if no row fits."""

        def fits(length: int) -> bool:
            return self.known.fits(self.call_tokens(length, reply))

        if self.known.budget.device <= 0 or self.weights.host > self.known.machine.host:  # no need to trace
            return 0
        low, high = 0, 2**15
        while fits(high):
            if high == LONGEST:
                return high
            low, high = high, 2 * high
        while high - low > max(16, low // 100):
            middle = (low + high) // 2
            low, high = (middle, high) if fits(middle) else (low, middle)
        return low

    def with_options(self, **changes: object) -> "Estimator":
        """Return an estimator for changed options. The changes must not alter the model's structure."""
        options, grid = self.blueprint.options.updated(**changes), self.blueprint.grid
        machine, groups = self.machine, self.data_groups
        if options.ranks_per_row != (before := self.blueprint.options.ranks_per_row):
            if self.has_fixed_ranks or groups > 1:
                groups = self.ranks // options.ranks_per_row
            else:
                share = before / options.ranks_per_row  # more ranks share the same machine's host memory and disk
                machine = machine._replace(host=machine.host * share, disk=machine.disk * share)
            machine = machine.with_nccl(nccl_allowance(options, groups * options.ranks_per_row))
            heads = sizes_of(self.blueprint.source.config).heads
            grid = choose_grid("auto", options.sequence_parallel_size, heads, options.tp_size)
        blueprint = replace(self.blueprint, options=options, grid=grid)
        return replace(self, blueprint=blueprint, machine=machine, data_groups=groups)

    def describe_shortage(self, estimate: Estimate) -> str:
        machine = self.machine
        needed, there = {
            "device": (estimate.device, machine.usable),
            "host": (estimate.host, machine.host),
            "disk": (estimate.disk, machine.disk),
        }[name := str(estimate.shortage)]
        what = name if name == "disk" else f"{name} memory"
        source = f"{machine.notes[name]}, {machine.deductions(name)}"
        verb = "up to " if estimate.is_bound else ""
        return f"{verb}{needed / GIB:.2f} GiB of {what}, and {there / GIB:.2f} GiB is usable ({source})"

    @property
    def _yielding(self) -> float:
        """The bytes of memory-mapped weights that may exceed the usable memory.

        The system frees a file's pages when memory is short. But --device_memory is a budget for resident size, which
        includes those pages, so with that flag the result is 0.
        """
        return 0 if self.blueprint.options.device_memory else self.weights.mapped


def _tiled_activations(choice: PlanChoice) -> tuple[dict[str, float], bool]:
    """Return the tiled engine's activations on the device, in bytes by part, and whether they are an upper bound."""
    memory = choice.memory
    parts = {"tile": memory.tile, "K/V": memory.kv, "positions": memory.positions}
    parts |= {"tower": memory.tower} if memory.tower else {}
    return parts | {"store": memory.stored, "graphs": memory.graphs}, choice.footprint.is_bound
