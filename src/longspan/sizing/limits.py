"""Two limits that `plan` reports: the least memory that a row needs, and the longest row that the memory holds."""

import math
from typing import NamedTuple

from longspan.engine.settings import tile_sizes
from longspan.sizing.estimate import Estimate, Estimator

_CLOSE = 0.002  # the search for the least memory stops when it is within 0.2%


class LongestRow(NamedTuple):
    tokens: int  # 0 if no row is known to fit
    limited_by: str  # "device", "host", "disk" or "model"
    in_memory: int  # the longest row that memory holds, ignoring the model's context length
    scarce: str  # the resource that limits `in_memory`


def least_need(estimator: Estimator, tokens: int) -> Estimate:
    """Return the estimate for the smallest device on which a call of `tokens` tokens fits.

    Only the options that are `auto` adapt to that device. The user's other flags, the host and the disk stay the same.
    """
    spec, asked = estimator.spec, estimator.blueprint.options.tile_size
    floor = estimator.within(tokens, 0, tile_sizes(spec.model, spec.device_type)[-1] if asked == "auto" else asked)
    if not floor.choice or _holds(estimator, floor, math.inf):
        return floor
    # The device must also hold what the host and the disk have no room for.
    best = estimator.within(tokens, math.inf)
    if not (best.choice and _holds(estimator, best, math.inf)):  # no device is large enough
        return floor
    low, high = floor.choice.memory.device, best.choice.memory.device
    while high - low > _CLOSE * best.device:
        middle = (low + high) / 2
        if _holds(estimator, found := estimator.within(tokens, middle), middle):
            high, best = middle, found
        else:
            low = middle
    return best


def _holds(estimator: Estimator, estimate: Estimate, room: float) -> bool:
    return estimate.choice is not None and estimate.choice.memory.fits(estimator.budget._replace(device=room))


def longest_row(estimator: Estimator, made_for: int | None, fitting: int = 0, reply: float = math.inf) -> LongestRow:
    """Find the longest row that fits, and the resource that limits it.

    `made_for` is the model's context length, and `fitting` is a length that is already known to fit. For preference
    pairs, the rejected reply has up to `reply` tokens.
    """
    known = estimator.known
    in_memory = max(known.longest(reply), fitting)
    beyond = known.frugal(known.call_tokens(int(1.02 * in_memory) + 17, reply))
    scarce = _scarce(estimator, beyond.shortage or "device")
    if made_for and in_memory >= made_for:
        return LongestRow(made_for, "model", in_memory, scarce)
    return LongestRow(in_memory, scarce, in_memory, scarce)


def _scarce(estimator: Estimator, shortage: str) -> str:
    """Return the resource to name as the limit on row length.

    Activations overflow from the device to the host, and then to the disk, so a shortage shows up on the disk. If the
    disk's size is unknown, the real limit is the last of the other two that has any room.
    """
    unchecked, offload = estimator.machine.unchecked, estimator.blueprint.options.offload
    if shortage != "disk" or "disk" not in unchecked or offload == "disk":
        return shortage
    return "device" if "host" in unchecked and offload != "cpu" else "host"
