"""How much of the store each tier takes. Training and generation choose in the same way."""

import math
from pathlib import Path
from typing import NamedTuple


class TierLimits(NamedTuple):
    """Bytes that the store may keep on the device and on the host. The rest goes to a file in `folder`."""

    device: float = math.inf
    host: float = 0
    folder: Path | None = None
    spare: float = 0  # the part of `host` that is kept for entries which are read often


def tier_limits(offload: str, device: float, host: float) -> TierLimits:
    """For an `offload` option, given the bytes that are free. A CPU has no `host` apart from its device."""
    if offload == "none":
        return TierLimits(math.inf, host)
    if offload == "disk":
        return TierLimits(0, 0)
    if offload == "cpu" and host:
        return TierLimits(0, host)
    return TierLimits(max(device, 0), host)
