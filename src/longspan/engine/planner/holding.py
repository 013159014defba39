"""Choose what a call holds for its backward pass: which layers' inputs, and which of attention's outputs.

From the fastest to the most frugal: everything; all inputs and some of attention's outputs; some of both.
"""

import bisect
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from transformers import PreTrainedConfig

from longspan.engine.hf.indexer import is_indexed, key_budget
from longspan.engine.hf.structure import keys_seen, residual_width, sizes_of
from longspan.engine.planner.memory import MemoryBudget, PlanChoice
from longspan.engine.schedule import STEPS, Limit, Schedule, cheapest
from longspan.engine.settings import CallPlan, EngineConfig

# Auto adds at most this many forward passes. Beyond that, one input less can double a step's time.
MOST_PASSES = 4


@dataclass(frozen=True)
class Holding:
    """The choices of what to hold in a call of `tokens` tokens, for a model whose text configuration is `text`."""

    text: PreTrainedConfig
    tokens: int
    config: EngineConfig

    def fastest(self, tile_size: int, stream_kv: bool) -> CallPlan:
        """Return the plan that holds as much as `config` allows."""
        plan, asked = CallPlan(tile_size, self.config.keep_attention is not False, stream_kv), self.config.keep_inputs
        if isinstance(asked, Limit):
            return self._limited(plan, asked)
        if asked and asked < self.text.num_hidden_layers and torch.is_grad_enabled():
            return self._limited(plan, Limit(asked, self._attention_cost))
        return plan

    def within(self, plan: CallPlan, measure: Callable[[CallPlan], PlanChoice], budget: MemoryBudget) -> PlanChoice:
        """Return the best variant of the `fastest` plan that fits in `budget`, or else the nearest to fitting.

        Holding less comes before offloading to disk, which wears the disk out. If the user has named a disk, only
        recomputing attention comes before it.
        """
        whole = measure(plan)
        is_open = self.config.keep_attention is None and not plan.limited
        plain = [whole, measure(replace(plan, keep_attention=False))] if is_open else [whole]
        may_limit = self.config.keep_inputs is None and torch.is_grad_enabled()
        if whole.memory.fits(budget._replace(disk=0)):
            return whole
        least = measure(self._limited(plan, self._least)) if may_limit else plain[-1]
        # If the device is too small whatever is held, choose as if it were just large enough.
        budget = budget._replace(device=max(budget.device, min(least.memory.device, plain[-1].memory.device)))
        in_memory = budget._replace(disk=0)
        has_disk = bool(self.config.offload_dir) or self.config.offload == "disk"
        if may_limit and least.memory.fits(in_memory):
            found = self._most_held(plan, measure, in_memory)
            if not has_disk or plain[-1].memory.fits(in_memory) or not plain[-1].memory.fits(budget):
                return found
        for room in (in_memory, budget):
            if fitting := next((x for x in plain if x.memory.fits(room)), None):
                return fitting
        if may_limit and least.memory.fits(budget):
            return self._most_held(plan, measure, budget)
        return min(plain[-1], least, key=lambda x: (x.memory.device, x.memory.disk))

    def _most_held(self, plan: CallPlan, measure: Callable[[CallPlan], PlanChoice], budget: MemoryBudget) -> PlanChoice:
        """Return the limited plan with the most room that fits in `budget`. The one with the least room must fit."""
        most = self.text.num_hidden_layers * (1 + self._attention_size)
        rooms = range(int(self._least.room * STEPS), math.ceil(most * STEPS) + 1)

        def at(room: int) -> PlanChoice:
            return measure(self._limited(plan, Limit(room / STEPS, self._attention_cost)))

        return at(rooms[bisect.bisect_left(rooms, True, lo=1, key=lambda x: not at(x).memory.fits(budget)) - 1])

    @cached_property
    def _least(self) -> Limit:
        limits = (Limit(room, self._attention_cost) for room in itertools.count(1))
        return next(x for x in limits if self._schedule(x).cost(x.attention_cost) <= MOST_PASSES)

    def _limited(self, plan: CallPlan, limit: Limit) -> CallPlan:
        return replace(plan, keep_attention=bool(self.config.keep_attention), limited=self._schedule(limit))

    def _schedule(self, limit: Limit) -> Schedule:
        """All ranks must get one schedule from one `limit`, so nothing here depends on `tokens` or on a trace."""
        layers = self.text.num_hidden_layers
        graphs = math.ceil(min(self.config.keep_layers or 0, layers))
        return cheapest(layers, limit, self._attention_size, self.config.keep_attention, graphs)

    @cached_property
    def _attention_size(self) -> float:
        """The size of an average layer's attention outputs, counted in inputs."""
        sizes, seen = sizes_of(self.text), keys_seen(self.text, 2)
        return sum(map(bool, seen)) / len(seen) * sizes.heads * sizes.head / residual_width(self.text)

    @cached_property
    def _attention_cost(self) -> float:
        """Attention's arithmetic over the rest of a layer's, as a power of two, so that rows share their schedules."""
        sizes, seen = sizes_of(self.text), keys_seen(self.text, self.tokens)
        keys = min(sum(seen) / len(seen), key_budget(self.text) if is_indexed(self.text) else math.inf)
        rest = self.text.hidden_size * (3 * sizes.mlp + 2 * (sizes.heads + sizes.kv_heads) * sizes.head)
        return 2.0 ** round(math.log2(max(2 * keys * sizes.heads * sizes.head / rest, 1 / 8)))
