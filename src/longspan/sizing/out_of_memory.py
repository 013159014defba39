"""What a command says when memory has run out, in spite of any plan."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from longspan.options.schema import BuildOptions
from longspan.utils.devices import is_out_of_memory
from longspan.utils.errors import Failed


@contextmanager
def explaining_out_of_memory(device: torch.device, remedies: Sequence[str]) -> Iterator[None]:
    """`remedies` are in the order to try them: first those that change no result."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise Failed(f"Out of memory on {device}. Try in turn: {'; '.join(remedies)}.") from error


def smaller_weights(options: BuildOptions) -> list[str]:
    """Remedies that any command has. They change the result."""
    remedies = []
    if options.tuner_type == "full":
        remedies.append("use --tuner_type lora")
    elif not options.quant_bits:
        remedies.append("use --quant_bits 4")
    if options.torch_dtype == "float32":
        remedies.append("use --torch_dtype bfloat16")
    return remedies
