"""What `infer` and `eval` share while they run: the seed, the allocator, and a word on running out."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from longspan.devices import is_out_of_memory, unfragmented
from longspan.errors import Failed
from longspan.infer.trained import Trained


@contextmanager
def session(trained: Trained) -> Iterator[None]:
    options, device = trained.blueprint.options, trained.blueprint.placement.device
    torch.manual_seed(options.seed)
    try:
        with unfragmented(device):
            yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        if options.engine == "stock":
            raise Failed(
                f"The stock engine ran out of memory on {device}. Give it shorter rows, or do without it."
            ) from error
        remedies = "a lower --device_memory, a lower --tile_size, --offload_weights true, --quant_bits 4"
        raise Failed(f"Out of memory on {device}. Try in turn: {remedies}.") from error
