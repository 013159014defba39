"""What a recomputation needs in order to repeat the forward pass exactly: random state and autocast."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class RandomState:
    """The state of the host's and the device's generators when this object was made."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._host = torch.get_rng_state()
        self._accelerator = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        torch.set_rng_state(self._host)
        if self._accelerator is not None:
            torch.get_device_module(self._device).set_rng_state(self._accelerator, self._device)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Draw the same numbers again, and leave the generators where they were."""
        present = RandomState(self._device)
        self.restore()
        try:
            yield
        finally:
            present.restore()


class Autocast:
    """The autocast setting when this object was made. Call it to enter that setting again."""

    def __init__(self, device: torch.device) -> None:
        self._device_type = device.type
        self.enabled = torch.is_autocast_enabled(device.type)
        self.dtype = torch.get_autocast_dtype(device.type)

    def __call__(self) -> torch.autocast:
        # The cache would keep a low-precision copy of every layer's weights until the caller's autocast ends.
        return torch.autocast(self._device_type, self.dtype, self.enabled, cache_enabled=False)
