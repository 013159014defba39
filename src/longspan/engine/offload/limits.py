"""How many bytes the store may keep on the device and in CPU memory. Training and generation use the same rule."""

import math
from pathlib import Path
from typing import NamedTuple


class TierLimits(NamedTuple):
    """Bytes that the store may keep on the device and in CPU memory. Anything more goes to a file in `folder`."""

    device: float = math.inf
    host: float = 0
    folder: Path | None = None
    spare: float = 0  # the part of `host` that is reserved for entries which are read often, such as streamed K/V


def tier_limits(offload: str, device: float, host: float) -> TierLimits:
    """Return the limits for a value of `--offload`, given the free bytes on the device and in CPU memory (`host`).

    When the device is itself the CPU, `host` is 0.
    """
    if offload == "none":
        return TierLimits(math.inf, host)
    if offload == "disk":
        return TierLimits(0, 0)
    if offload == "cpu" and host:
        return TierLimits(0, host)
    return TierLimits(max(device, 0), host)
