"""What `infer` and `eval` share while they run: the seed, the allocator, and a word on running out."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from longspan.devices import unfragmented
from longspan.infer.trained import Trained
from longspan.plan.out_of_memory import explaining_out_of_memory, smaller_weights


@contextmanager
def session(trained: Trained) -> Iterator[None]:
    blueprint, device = trained.blueprint, trained.blueprint.placement.device
    torch.manual_seed(blueprint.options.seed)
    remedies = blueprint.runner.memory_remedies(device, capacity=None, tile_size=None)
    if device.type == "cuda" and blueprint.runner.can_offload_weights and not blueprint.options.offload_weights:
        remedies.append("use --offload_weights true")
    remedies += smaller_weights(blueprint.options)
    with explaining_out_of_memory(device, remedies), unfragmented(device):
        yield
