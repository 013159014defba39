"""The error and the advice that a command gives when it runs out of memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from longspan.options.schema import BuildOptions
from longspan.utils.devices import GIB, is_out_of_memory
from longspan.utils.errors import Failed


@contextmanager
def explaining_out_of_memory(device: torch.device, remedies: Sequence[str]) -> Iterator[None]:
    """Turn an out-of-memory error into a message with `remedies`. List first the remedies that keep the result."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise Failed(f"Out of memory on {device}. Try in turn: {'; '.join(remedies)}.") from error


def engine_remedies(
    options: BuildOptions, device: torch.device, capacity: float | None = None, tile_size: int | None = None
) -> list[str]:
    """Return ways to save memory that do not change the result. `capacity` and `tile_size` are the planned values."""
    if not options.is_tiled:
        return ["do without the stock engine, which holds a whole row's activations (use --engine tiled)"]
    remedies = ["use --offload auto"] if options.offload == "none" else []
    lower = f"--device_memory {0.85 * capacity / GIB:.1f}GiB" if capacity else "a lower --device_memory"
    remedies.append(f"leave more memory free with {lower}")
    if tile_size != 1:
        remedies.append(f"lower --tile_size from {tile_size} to {tile_size // 2}" if tile_size else "lower --tile_size")
    if device.type == "cuda":
        remedies.append("share each row among more GPUs with --sequence_parallel_size")
    return remedies


def smaller_weights(options: BuildOptions) -> list[str]:
    """Return ways to shrink the weights and their optimizer state. They work in any command, but change the result."""
    remedies = []
    if options.tuner_type == "full":
        remedies.append("use --tuner_type lora")
    elif not options.quant_bits:
        remedies.append("use --quant_bits 4")
    if options.torch_dtype == "float32":
        remedies.append("use --torch_dtype bfloat16")
    return remedies
