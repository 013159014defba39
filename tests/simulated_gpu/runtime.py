"""`torch.cuda`: devices, memory, streams, events and random state. Work is done as soon as it is queued."""

import os
import threading
import types
from contextlib import contextmanager, nullcontext

from tests.simulated_gpu.card import card, generator, library, torch

_thread = threading.local()


class Event:
    def __init__(self, *_, **__):
        self.milliseconds = None

    def record(self, _=None):
        self.milliseconds = card.milliseconds

    def wait(self, _=None):
        pass

    def query(self):
        return True

    def synchronize(self):
        card.wait()

    def elapsed_time(self, end):
        return end.milliseconds - self.milliseconds


class Stream:
    def __init__(self, *_, **__):
        self.device = torch.device("cuda", library.get_device())

    def __enter__(self):
        vars(_thread).setdefault("streams", []).append(self)
        return self

    def __exit__(self, *_):
        _thread.streams.pop()

    def wait_event(self, _):
        pass

    wait_stream, query, synchronize = wait_event, Event.query, Event.synchronize

    def record_event(self, event=None):
        event = event or Event()
        event.record()
        return event


DEFAULT_STREAM = Stream()


def current_stream(device=None):
    return (getattr(_thread, "streams", None) or [DEFAULT_STREAM])[-1]


def device_count():
    count, visible = int(os.environ.get("SIMULATED_GPUS", 1)), os.environ.get("CUDA_VISIBLE_DEVICES")
    return count if visible is None else min(count, len([index for index in visible.split(",") if index]))


def set_device(device):
    index = device if isinstance(device, int | None) else torch.device(device).index
    if index is not None and index >= 0:
        library.set_device(index)


@contextmanager
def on(device):
    before = library.get_device()
    set_device(device)
    try:
        yield
    finally:
        library.set_device(before)


def properties(device=None):
    major, minor = card.capability
    return types.SimpleNamespace(
        name=f"simulated {card.name}",
        total_memory=card.memory,
        major=major,
        minor=minor,
        multi_processor_count=132,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
        is_integrated=False,
    )


def set_allocator_settings(settings):
    card.allocator_settings = settings


def synchronize(device=None):
    """A driver without virtual memory fails when a segment is mapped. Here that shows at the next wait."""
    card.wait()
    if "expandable_segments:True" in card.allocator_settings and not card.has_virtual_memory:
        raise RuntimeError("CUDA driver error: operation not supported")


def _constant(value):
    return lambda *_, **__: value


FUNCTIONS = {
    **dict.fromkeys(["_lazy_init", "init", "empty_cache"], _constant(None)),
    **dict.fromkeys(["_is_in_bad_fork", "is_current_stream_capturing"], _constant(False)),
    **dict.fromkeys(["is_available", "is_initialized"], lambda: device_count() > 0),
    "device_count": device_count,
    "current_device": lambda: library.get_device(),
    "set_device": set_device,
    "device": on,
    "get_device_properties": properties,
    "get_device_name": lambda device=None: properties().name,
    "get_device_capability": lambda device=None: card.capability,
    "is_bf16_supported": lambda including_emulation=True: card.capability >= (8, 0) or including_emulation,
    **dict.fromkeys(["memory_allocated", "memory_reserved"], lambda device=None: library.live_bytes()),
    **dict.fromkeys(["max_memory_allocated", "max_memory_reserved"], lambda device=None: library.peak_bytes()),
    "reset_peak_memory_stats": lambda device=None: library.reset_peak(),
    "mem_get_info": lambda device=None: (card.memory - library.live_bytes(), card.memory),
    "set_per_process_memory_fraction": lambda share, device=None: card.limit(share * card.memory),
    "get_allocator_backend": _constant("native"),
    "synchronize": synchronize,
    "Stream": Stream,
    "Event": Event,
    "stream": lambda stream: stream or nullcontext(),
    "current_stream": current_stream,
    "default_stream": _constant(DEFAULT_STREAM),
    **dict.fromkeys(["manual_seed", "manual_seed_all"], generator.manual_seed),
    "get_rng_state": lambda device=None: generator.get_state(),
    "set_rng_state": lambda state, device=None: generator.set_state(state),
    "get_rng_state_all": lambda: [generator.get_state()],
    "set_rng_state_all": lambda states: generator.set_state(states[0]),
}


def _install_storages():
    """FSDP2 resizes them, and `copy.deepcopy` clones them."""
    resize, clone = torch.UntypedStorage.resize_, torch.UntypedStorage.clone

    def resize_storage(storage, size):
        if storage.device.type != "cuda":
            return resize(storage, size)
        torch.ops.simulated_gpu.resize_storage(torch.empty(0, device=storage.device).set_(storage, 0, (0,)), size)
        return storage

    def clone_storage(storage):
        if storage.device.type != "cuda":
            return clone(storage)
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()

    torch.UntypedStorage.resize_, torch.UntypedStorage.clone = resize_storage, clone_storage


def install():
    torch.cuda.default_generators = (generator,) * 16
    for name, function in FUNCTIONS.items():
        for module in (torch.cuda, torch.cuda.random, torch.cuda.memory):
            if hasattr(module, name):
                setattr(module, name, function)
    torch._C._accelerator_setAllocatorSettings = set_allocator_settings
    torch._C._accelerator_getAllocatorSettings = lambda: card.allocator_settings
    torch._C._host_emptyCache = _constant(None)
    _install_storages()
