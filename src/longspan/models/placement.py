"""The device and dtype of a run, each with its reason."""

from typing import NamedTuple

import torch

from longspan.models.driver import check_card_computes, refuse_unusable_card
from longspan.utils.cards import Card
from longspan.utils.devices import GIB
from longspan.utils.errors import Refused
from longspan.utils.text import counted


class Placement(NamedTuple):
    device: torch.device
    device_reason: str
    dtype: torch.dtype
    dtype_reason: str

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def is_here(self) -> bool:
        """Whether the device exists on this machine. A GPU that `plan` only assumes has no index."""
        return self.device.type == "cpu" or self.device.index is not None


def choose_placement(
    torch_dtype: str, ranks: int = 1, device_type: str = "auto", card: Card | None = None
) -> Placement:
    """Choose the device and dtype. With `card`, or "cuda" on a machine without a GPU, the result is only for `plan`."""
    if card or (device_type == "cuda" and not torch.cuda.is_available()):
        device, where = torch.device("cuda"), "not here"
        dtype, why = torch.bfloat16, "auto: most GPUs have it"
        if card:
            dtype, why = _half_dtype(torch_dtype, card.name, card.has_bfloat16)
    elif device_type != "cpu" and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
        check_card_computes(device)
        found = torch.cuda.get_device_properties(device)
        where = f"{found.name}, {found.total_memory / GIB:.0f} GiB"
        if torch.cuda.device_count() > 1 and ranks == 1:
            where += f"; one of {torch.cuda.device_count()}, choose with CUDA_VISIBLE_DEVICES"
        dtype, why = _half_dtype(torch_dtype, found.name, torch.cuda.is_bf16_supported(including_emulation=False))
    else:
        if device_type == "auto":
            refuse_unusable_card()
        device, where = torch.device("cpu"), f"PyTorch sees no CUDA GPU; {counted(torch.get_num_threads(), 'thread')}"
        dtype, why = torch.float32, "auto: half precision is slow on most CPUs"
    if ranks > 1:
        where += " for each rank"
    if torch_dtype != "auto":
        dtype, why = getattr(torch, torch_dtype), "set by torch_dtype"
    return Placement(device, where, dtype, why)


def _half_dtype(asked: str, card: str, has_bfloat16: bool) -> tuple[torch.dtype, str]:
    if has_bfloat16:
        return torch.bfloat16, "auto: this GPU has it"
    if asked == "bfloat16":
        raise Refused(f"The {card} has no bfloat16. Use --torch_dtype float16.")
    return torch.float16, "auto: this GPU has no bfloat16; the loss is scaled"
