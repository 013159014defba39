"""A stand-in for linear attention's delta rule in a trace: one op that allocates as much as the real rule.

flash-linear-attention (FLA) cannot run on fake tensors. The plain PyTorch rule can, but it loops over chunks of 64
tokens, which takes minutes.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longspan.engine.hf.delta_rule import DeltaRule, RuleHeads, Rules
from longspan.engine.planner.meter import Meter, Work

_CHUNK = 64  # tokens. Both FLA and the plain rule pad their input to whole chunks


class _Pass(NamedTuple):
    """The cost of one pass, per token and value head. Only `work.launches` is per `_Cost.piece` of tokens."""

    workspace: float  # peak temporary bytes, not counting the results
    work: Work


class _Cost(NamedTuple):
    saved: float  # bytes saved for the backward pass, per token and value head
    # Like `saved`, for a piece whose last chunk is padded. The plain rule keeps fewer copies then.
    saved_if_padded: float
    without_graph: _Pass
    forward: _Pass
    backward: _Pass
    piece: float  # the most tokens that the rule processes at once
    saves_inputs: bool  # whether the rule saves v, g and beta themselves, which keeps their memory in use


def traced_rules(rule: DeltaRule, heads: RuleHeads, dtype: torch.dtype, fla: bool, piece: int, meter: Meter) -> Rules:
    cost = _fla_cost(rule, heads, dtype.itemsize) if fla else _plain_cost(rule, heads.share(1), dtype, piece)

    def chunked(q: Tensor, k: Tensor, v: Tensor, *, g: Tensor, beta: Tensor, initial_state: Any, **_: Any) -> Any:
        inputs = [x.contiguous() if fla else x for x in (q, k, v, g, beta)]
        return _StandIn.apply(cost, meter, torch.is_grad_enabled(), initial_state, *inputs)

    return Rules(chunked, chunked)


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cost: _Cost, meter: Meter, records: bool, state: Any, *inputs: Tensor) -> Any:
        q, _, v, *_ = inputs
        has_graph = records and any(ctx.needs_input_grad)
        ctx.cost, ctx.meter, ctx.like = (
            cost,
            meter,
            [None if x is None else (x.shape, x.dtype) for x in (state, *inputs)],
        )
        if has_graph:
            padded = _padded(v) - v.shape[1] + v.shape[1] % cost.piece if v.shape[1] % _CHUNK else 0
            size = cost.saved * (_padded(v) - padded) + cost.saved_if_padded * padded
            saved = v.new_empty(int(size * v.shape[2]), dtype=torch.uint8)
            ctx.save_for_backward(saved, state, *(inputs[2:] if cost.saves_inputs else ()))
        results = v.new_empty(v.shape), v.new_empty(1, v.shape[2], q.shape[3], v.shape[3], dtype=torch.float32)
        _spend(cost.forward if has_graph else cost.without_graph, cost.piece, meter, v)
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> Any:
        gradients = [like and grad.new_empty(like[0], dtype=like[1]) for like in ctx.like]
        _spend(ctx.cost.backward, ctx.cost.piece, ctx.meter, grad)
        return None, None, None, *gradients


def _padded(v: Tensor) -> int:
    return _CHUNK * math.ceil(v.shape[1] / _CHUNK)


def _spend(each: _Pass, piece: float, meter: Meter, v: Tensor) -> None:
    tokens, heads = _padded(v), v.shape[2]
    v.new_empty(int(max(each.workspace, 0) * min(tokens, piece) * heads), dtype=torch.uint8)
    work = each.work * (tokens * heads)
    meter.add(Work(work.flops, work.moved, each.work.launches * max(tokens / piece, 1)))


def _fla_cost(rule: DeltaRule, heads: RuleHeads, width: int) -> _Cost:
    """FLA's cost, from the allocations in fla-core 0.6.2, `ops/gated_delta_rule/chunk.py`. `width` is the itemsize."""
    key, value = heads.key_size * width, heads.value_size * width
    states = heads.key_size * value / _CHUNK  # one state is kept per chunk
    decay = 4 * (heads.key_size if rule.variant.decays_by_channel else 1)
    # Normalised q and k, each chunk's solved triangular matrix, and the decay.
    saved = 2 * (key + 4) * heads.keys / heads.values + _CHUNK * width + decay
    forward = key + 2 * value + states + 4 * _CHUNK + 3 * decay
    backward = 6 * key + 5 * value + 2 * states + 6 * decay
    flops = 6 * heads.key_size * heads.value_size + 2 * _CHUNK * (3 * heads.key_size + 2 * heads.value_size)
    once = Work(flops, 3 * (saved + forward), 10)
    passes = _Pass(saved + forward, once), _Pass(forward, once), _Pass(backward, once * 2.5)
    return _Cost(saved, saved, *passes, math.inf, True)


@functools.cache
@torch.autocast("cpu", enabled=False)
def _plain_cost(rule: DeltaRule, heads: RuleHeads, dtype: torch.dtype, piece: int) -> _Cost:
    """Measure the plain rule's cost on one piece and one key head. It differs between versions of transformers."""
    inputs, count = [x.requires_grad_() for x in rule.sample(heads, piece, dtype)], piece * heads.values

    def run(tokens: int = piece) -> tuple[Tensor, Tensor]:
        q, k, v, g, beta = (x[:, :tokens] for x in inputs)
        return rule.plain.chunked(q, k, v, g=g, beta=beta, output_final_state=True, use_qk_l2norm_in_kernel=True)

    def cost_of(meter: Meter, besides: int) -> _Pass:
        work, meter.work[None] = meter.work[None], Work()
        return _Pass((meter.peak - besides) / count, Work(work.flops / count, work.moved / count, work.launches))

    with torch.no_grad(), Meter() as meter:
        results = run()
    returned, gradients = meter.live, [torch.ones_like(x) for x in results]
    without_graph = cost_of(meter, returned)
    with Meter() as meter:
        results = run()
        held, forward = meter.live, cost_of(meter, meter.live)
        meter.peak = held
        torch.autograd.grad(results, inputs, gradients)
    backward = cost_of(meter, held + sum(x.nbytes for x in inputs))
    with Meter() as meter:
        results = run(piece - 1)
    saved, saved_if_padded = ((size - returned) / count for size in (held, meter.live))
    return _Cost(saved, saved_if_padded, without_graph, forward, backward, piece, False)
