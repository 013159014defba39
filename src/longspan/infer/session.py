"""What `infer` and `eval` share while they run: the seed, the allocator, and a word on running out."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from longspan.devices import unfragmented
from longspan.infer.trained import Trained
from longspan.plan.out_of_memory import explaining_out_of_memory, smaller_weights


@contextmanager
def session(trained: Trained, turn: int = 0) -> Iterator[None]:
    """Each `turn` draws other random numbers. The caller's own generators are left as they were."""
    blueprint, device = trained.blueprint, trained.blueprint.placement.device
    remedies = blueprint.runner.memory_remedies(device, capacity=None, tile_size=None)
    if device.type == "cuda" and blueprint.runner.can_offload_weights and not blueprint.options.offload_weights:
        remedies.append("use --offload_weights true")
    remedies += smaller_weights(blueprint.options)
    seed = (blueprint.options.seed + turn * 1_000_003) % 2**64
    with explaining_out_of_memory(device, remedies), unfragmented(device), _seeded(device, seed):
        yield


@contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).default_generators[device.index].manual_seed(seed)
        yield
