"""Scale a trace to a call's length: how much memory a plan needs on the device, in CPU memory and on disk."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from longspan.engine.hf.structure import sizes_of, text_config
from longspan.engine.offload.disk import offload_folder
from longspan.engine.offload.tiers import TierLimits, tier_limits
from longspan.engine.planner.footprint import Footprint, TraceSpec
from longspan.engine.planner.tower import tower_memory
from longspan.engine.settings import PAGE, CallPlan, EngineConfig


class MemoryBudget(NamedTuple):
    """Bytes that one rank's call may use, with headroom already taken off.

    `host` is the CPU memory that a GPU can offload to. It is 0 when the device is itself the CPU.
    """

    device: float
    host: float = 0
    disk: float = math.inf
    spare: float = 0  # how much of `device` a call may fill just to run faster


class MemoryEstimate(NamedTuple):
    """Bytes that one rank's call uses, besides weights, their gradients and the optimizer."""

    tile: float
    kv: float
    positions: float
    stored: float  # the part of the store that is on the device
    host: float
    disk: float
    graphs: float = 0  # extra memory for the layers that keep their graphs and are not recomputed
    tower: float = 0  # what the vision tower needs beyond `tile` and `kv`, whose memory it uses while no tile runs

    @property
    def device(self) -> float:
        return self.tile + self.kv + self.positions + self.stored + self.graphs + self.tower

    def fits(self, budget: MemoryBudget) -> bool:
        return self.device <= budget.device + 1 and self.disk <= budget.disk


class PlanChoice(NamedTuple):
    plan: CallPlan
    memory: MemoryEstimate
    footprint: Footprint


def with_memory(
    spec: TraceSpec, tokens: int, config: EngineConfig, budget: MemoryBudget, tried: CallPlan, each: Footprint
) -> PlanChoice:
    """Return the plan `tried`, with its store's limits set, and the memory that it needs for a call of `tokens`."""
    vision = tower_memory(spec.model, spec.visuals)
    tokens = vision.with_gaps(tokens, tried.tile_size * spec.grid.size)
    own = math.ceil(tokens / spec.grid.size)
    stored = own * (_stored(tried, each, text_config(spec.model).num_hidden_layers) + vision.features)
    kv = each.kv + (each.kv_gradients if torch.is_grad_enabled() else 0)
    page = min(tokens, tried.page_size(spec.grid.size) or tokens)
    streamed = (tokens - page) * kv
    # Up to four K/V pages are on the device: the tile's own, the one in use, the next, and one being written back.
    # The kernel also allocates dK and dV for one block. On a GPU these have as many heads as the queries.
    heads, kv_heads, *_ = sizes_of(spec.model.config)
    wider = 1 if spec.device_type == "cpu" else heads / kv_heads
    kv_here = min(tokens, 4 * page) * kv + min(tokens, PAGE) * each.kv * wider
    working = each.working - min(tokens, each.traced_tokens) * kv
    tower = max(vision.peak - working - kv_here, 0)
    fixed = working + kv_here + tower + own * each.resident

    on_device, on_host, *_ = tier_limits(config.offload, budget.device - fixed, budget.host)
    here = min(stored + streamed, on_device)
    host = min(stored + streamed - here, on_host)
    disk = stored + streamed - here - host
    memory = MemoryEstimate(working, kv_here, own * each.resident, here, host, disk, tower=tower)
    # The slowest tier in use (device, CPU memory or disk) gets no limit. Then an estimate that is a little low does not
    # make tensors spill to a still slower tier.
    limits = TierLimits()
    if memory.disk:
        limits = TierLimits(on_device, on_host, offload_folder(config.offload_dir), min(streamed, host))
    elif memory.host:
        limits = TierLimits(on_device, math.inf)
    return PlanChoice(replace(tried, limits=limits, attn_impl=spec.attn_impl), memory, each)


def _stored(plan: CallPlan, each: Footprint, layers: int) -> float:
    """The most bytes that the store holds for one token, besides streamed K/V."""
    if not torch.is_grad_enabled():
        return each.hidden
    if not plan.limited:
        return each.hidden + layers * (each.hidden + (each.attention if plan.keep_attention else 0))
    hidden, carried, attention = each.droppable
    always = layers * (each.hidden - hidden) - sum(carried)  # such as the K/V that layers share
    return always + plan.limited.peak(hidden, carried, attention)
