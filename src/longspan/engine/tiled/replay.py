"""What a recomputation needs in order to repeat the forward pass exactly: random state, autocast and the modules."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn

from longspan.utils.errors import Refused
from longspan.utils.swap import swapped

_PLAIN = {bool, int, float, str}
_TABLES = (
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks", "_forward_hooks_with_kwargs"),
    "scaling",  # PEFT's LoRA scale for each adapter
)


class RandomState:
    """A snapshot of the CPU's and the device's random number generators."""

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
        """Restore the snapshot inside the `with` block, and put the generators back as they were afterwards."""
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


class ModuleState:
    """A snapshot of some modules' state, in case the caller changes them between the forward and backward pass.

    Hooks and plain settings, such as LoRA's scale, are restored for the recomputation. Weights cannot be restored, and
    neither can PEFT's choice of active adapters, which decides which weights train. A change to either is refused.
    """

    def __init__(self, modules: Iterable[nn.Module], are_sharded: bool) -> None:
        self._modules, self._are_sharded = list(modules), are_sharded
        self._settings = list(map(_settings, self._modules))
        self._switches, self._weights = list(map(_switches, self._modules)), self._versions()

    @contextmanager
    def replayed(self) -> Iterator[None]:
        if list(map(_switches, self._modules)) != self._switches:
            raise Refused(
                "The model's mode or adapters changed between its forward and backward pass, so the layers "
                "cannot be recomputed. Call backward() before train(), eval(), or switching or merging adapters."
            )
        if self._versions() != self._weights:
            raise Refused(
                "A weight or buffer of the model changed between its forward and backward pass, so the layers "
                "cannot be recomputed. Call backward() before changing the model."
            )
        with ExitStack() as stack:
            for module, settings in zip(self._modules, self._settings, strict=True):
                if (present := _settings(module)) != settings:
                    for name in (name for name, value in settings.items() if present.get(name) != value):
                        stack.enter_context(swapped(module, name, settings[name]))
            yield

    def _versions(self) -> list[tuple[int, int]]:
        if self._are_sharded:  # gathering sharded weights writes to them, so their versions always change
            return []
        # Skip modules whose tensors change in every call. Dynamic RoPE replaces its frequencies (which the engine sets
        # again itself), and LoRA on stacked experts registers the experts' weights anew.
        stacked = {module.get_base_layer() for module in self._modules if isinstance(module, ParamWrapper)}
        modules = (module for module in self._modules if "rope_type" not in vars(module) and module not in stacked)
        tensors = (x for module in modules for x in (*module._parameters.values(), *module._buffers.values()))
        # Skip quantised weights too, because DoRA wraps them anew in every call.
        plain = (x for x in tensors if x is not None and type(x) in (nn.Parameter, Tensor))
        return [(id(x), x._version) for x in plain if not x.is_inference()]


def _switches(module: nn.Module) -> tuple[object, ...]:
    found = vars(module)
    merged = tuple(found.get("merged_adapters", ()))
    return module.training, module.forward, found.get("_active_adapter"), found.get("_disable_adapters"), merged


def _settings(module: nn.Module) -> dict[str, object]:
    found = vars(module)
    settings = {name: value for name, value in found.items() if type(value) in _PLAIN}
    if "rope_type" in found:  # a RoPE module's cached lengths must match its current frequencies, so never restore them
        settings.clear()
    return settings | {name: found[name].copy() for name in _TABLES if isinstance(found.get(name), dict)}
