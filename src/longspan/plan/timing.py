"""How long a call of the model will take. Arithmetic on traced counts and assumed rates: a guide, not a measurement."""

import time
from typing import Any, NamedTuple

import torch

from longspan.engine.hf.structure import sizes_of
from longspan.engine.planner.choose import PlanChoice
from longspan.plan.estimate import Estimator

_ASSUMED_FLOPS = 150e12  # about what an A100 or an RTX 4090 sustains
_EFFICIENCY = 0.65  # of a whole step, against a large matrix product
_RECOMPUTED = 0.25  # about this share of a layer's matrix products
_HOST, _DISK, _LINK = 20e9, 1e9, 50e9  # bytes a second


class Timing(NamedTuple):
    seconds: float
    sent: float  # bytes that a rank sends to the others
    assumptions: str


def time_call(estimator: Estimator, choice: PlanChoice, tokens: int) -> Timing:
    options, config, each = estimator.blueprint.options, estimator.blueprint.source.text, choice.footprint
    ranks, layers, plan = options.sequence_parallel_size, config.num_hidden_layers, choice.plan
    own, length = tokens / ranks, tokens / options.per_device_train_batch_size
    passes = 3.5 if plan.keep_attention else 4.5
    heads, _, head, _ = sizes_of(config)
    attention = passes * 4 * _keys_seen(config, length) * heads * head / options.tp_size
    flops = own * (layers * (each.layer_flops + attention) + each.head_flops)
    flops -= own * plan.keep_layers * _RECOMPUTED * each.layer_flops

    # For each layer: the input goes out and comes back three times, attention's results and the gradient once each.
    moved = own * layers * (6 * each.hidden + (2 * each.attention if plan.keep_attention else 0))
    if plan.stream_kv:
        pairs = tokens / (plan.tile_size * ranks) * length / 2  # of a tile and an earlier token
        reads = 2 if plan.keep_attention else 3
        moved += layers * pairs * (reads * each.kv + 2 * each.kv_gradients)
    memory = choice.memory
    stored = (memory.stored + memory.host + memory.disk) or 1
    copying = (
        moved * memory.host / stored + 2 * estimator.weights.frozen_on_host
    ) / _HOST + moved * memory.disk / stored / _DISK

    # A layer's two blocks are each summed three times, and a sum sends twice the other ranks' share.
    sent = own * layers * (each.sent + 12 * each.hidden * (1 - 1 / options.tp_size)) + estimator.weights.moved
    rate, source = _ASSUMED_FLOPS, "assumed"
    if estimator.machine.is_here:
        rate, source = _EFFICIENCY * _matmul_rate(estimator), f"{_EFFICIENCY:.0%} of a matrix product timed here"
        rate /= 1 if estimator.machine.host else options.ranks_per_row  # ranks on a CPU share its cores
    rates = [f"{rate / 1e12:.3g} TFLOP/s ({source})", "every token labelled"]
    for used, text in (
        (memory.host or estimator.weights.frozen_on_host, f"{_HOST / 1e9:.0f} GB/s to the host, overlapped"),
        (memory.disk, f"{_DISK / 1e9:.0f} GB/s to the disk, overlapped"),
        (sent, f"{_LINK / 1e9:.0f} GB/s between ranks"),
    ):
        if used:
            rates.append(text)
    return Timing(max(flops / rate, copying) + sent / _LINK, sent, ", ".join(rates))


def _keys_seen(config: Any, length: float) -> float:
    """By the mean token in the mean layer."""
    window = min(getattr(config, "sliding_window", None) or length, length / 2)
    seen = {"sliding_attention": window, "linear_attention": 0, "conv": 0}
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    return sum(seen.get(kind, length / 2) for kind in kinds) / len(kinds)


def _matmul_rate(estimator: Estimator) -> float:
    device, _, dtype, _ = estimator.blueprint.placement
    size = 4096 if device.type == "cuda" else 768
    matrix, best = torch.ones(size, size, device=device, dtype=dtype), float("inf")
    for _ in range(4):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best
