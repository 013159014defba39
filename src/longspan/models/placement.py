"""The device and dtype of a run, each with its reason."""

from typing import NamedTuple

import torch

from longspan.devices import GIB
from longspan.errors import Refused
from longspan.text import counted


class Placement(NamedTuple):
    device: torch.device
    device_reason: str
    dtype: torch.dtype
    dtype_reason: str

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")


def choose_placement(torch_dtype: str, ranks: int = 1, device_type: str = "auto") -> Placement:
    """A `device_type` that is not here can only be planned for."""
    if device_type == "cuda" and not torch.cuda.is_available():
        device, where, dtype, why = torch.device("cuda"), "not here", torch.bfloat16, "auto: most GPUs have it"
    elif device_type != "cpu" and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
        card = torch.cuda.get_device_properties(device)
        where = f"{card.name}, {card.total_memory / GIB:.0f} GiB"
        if torch.cuda.device_count() > 1 and ranks == 1:
            where += f"; one of {torch.cuda.device_count()}, choose with CUDA_VISIBLE_DEVICES"
        if torch.cuda.is_bf16_supported(including_emulation=False):
            dtype, why = torch.bfloat16, "auto: this GPU has it"
        elif torch_dtype == "bfloat16":
            raise Refused(f"The {card.name} has no bfloat16. Use --torch_dtype float16.")
        else:
            dtype, why = torch.float16, "auto: this GPU has no bfloat16; the loss is scaled"
    else:
        device, where = torch.device("cpu"), f"PyTorch sees no CUDA GPU; {counted(torch.get_num_threads(), 'thread')}"
        dtype, why = torch.float32, "auto: half precision is slow on most CPUs"
    if ranks > 1:
        where += " for each rank"
    if torch_dtype != "auto":
        dtype, why = getattr(torch, torch_dtype), "set by torch_dtype"
    return Placement(device, where, dtype, why)
