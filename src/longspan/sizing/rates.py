"""How fast a rank computes and copies: shares of a card's data sheet, or a product that is timed here."""

import functools
import math
import time
from typing import NamedTuple

import torch

from longspan.sizing.estimate import Estimator
from longspan.sizing.machine import GPUS_EACH
from longspan.utils.cards import USUAL_CARD

_OF_PEAK, _OF_BANDWIDTH = 0.6, 0.8  # the shares of the data sheet that products and other kernels are taken to reach
_OF_TIMED = 0.65  # a whole step against a large matrix product, where the device has no data sheet here
_LAUNCHES = 1e5  # kernels that Python starts in a second
_DISK, _NETWORK = 1e9, 25e9


class Rates(NamedTuple):
    """In a second."""

    flops: float
    memory: float  # bytes, as are the next three
    host: float
    disk: float
    peer: float
    launches: float
    source: str  # of `flops`


def rates_of(estimator: Estimator) -> Rates:
    machine, (device, _, dtype, _) = estimator.machine, estimator.blueprint.placement
    card = machine.card or USUAL_CARD
    peer = card.peer_rate * 1e9 if estimator.ranks <= GPUS_EACH else min(card.peer_rate * 1e9, _NETWORK)
    if device.type == "cpu":  # whose ranks share its cores
        flops = _OF_TIMED * _timed_flops(device, dtype) / machine.ranks
        return Rates(flops, math.inf, math.inf, _DISK, _NETWORK, math.inf, f"{_OF_TIMED:.0%} of a product timed here")
    flops = _OF_PEAK * 1e12 * (card.half_tflops if dtype.itemsize == 2 else card.single_tflops)
    source = f"{_OF_PEAK:.0%} of the peak of the {card.name}"
    if not machine.card and machine.is_here:
        flops, source = _OF_TIMED * _timed_flops(device, dtype), f"{_OF_TIMED:.0%} of a product timed here"
    elif not machine.card:
        source += ", assumed: set --gpu"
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
