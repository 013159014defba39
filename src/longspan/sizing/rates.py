"""How fast a rank computes and copies: from the GPU's data sheet, or else from timing a matrix product."""

import functools
import math
import time
from typing import NamedTuple

import torch

from longspan.sizing.estimate import Estimator
from longspan.sizing.machine import GPUS_EACH
from longspan.utils.cards import USUAL_CARD

# Matrix products are assumed to reach 60% of a GPU's peak FLOP/s, and other kernels 80% of its memory bandwidth.
_OF_PEAK, _OF_BANDWIDTH = 0.6, 0.8
_OF_TIMED = 0.65  # a device with no known data sheet is assumed to train at 65% of the speed of a large matrix product
_TIMED = f"{_OF_TIMED:.0%} of the speed of a matrix product timed on this machine"
_LAUNCHES = 1e5  # kernels that Python can launch per second
_DISK, _NETWORK = 1e9, 25e9  # bytes per second


class Rates(NamedTuple):
    """What one rank can do per second: floating-point operations, bytes copied, and kernel launches."""

    flops: float
    memory: float  # bytes per second, like `host`, `disk` and `peer`
    host: float
    disk: float
    peer: float
    launches: float
    source: str  # where the `flops` figure comes from, in words


def rates_of(estimator: Estimator) -> Rates:
    machine, (device, _, dtype, _) = estimator.machine, estimator.blueprint.placement
    card = machine.card or USUAL_CARD
    peer = card.peer_rate * 1e9 if estimator.ranks <= GPUS_EACH else min(card.peer_rate * 1e9, _NETWORK)
    if device.type == "cpu":  # all ranks on the machine share its cores
        flops = _OF_TIMED * _timed_flops(device, dtype) / machine.ranks
        return Rates(flops, math.inf, math.inf, _DISK, _NETWORK, math.inf, _TIMED)
    flops = _OF_PEAK * 1e12 * (card.half_tflops if dtype.itemsize == 2 else card.single_tflops)
    source = f"{_OF_PEAK:.0%} of the {card.name}'s peak"
    if not machine.card and machine.is_here:
        flops, source = _OF_TIMED * _timed_flops(device, dtype), _TIMED
    elif not machine.card:
        source += "; set --gpu to plan for another card"
    return Rates(flops, _OF_BANDWIDTH * card.memory_rate * 1e9, card.host_rate * 1e9, _DISK, peer, _LAUNCHES, source)


@functools.cache
def _timed_flops(device: torch.device, dtype: torch.dtype) -> float:
    size = 4096 if device.type == "cuda" else 768
    matrix, best = torch.ones(size, size, device=device, dtype=dtype), math.inf
    for _ in range(4):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best
