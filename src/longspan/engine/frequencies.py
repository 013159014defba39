"""Keep RoPE's rotary frequencies in fp32 when a model is cast to half precision.

`model.to(torch.bfloat16)` rounds the frequencies along with the weights. An error of 0.2% in a frequency changes the
rotation at position 10,000 by up to 20 radians. So rounded frequencies are recomputed from the model's config.
"""

from typing import Any

import torch
from torch import Tensor, nn

from longspan.utils.errors import Refused, first_line

_HALVES = (torch.bfloat16, torch.float16)


class ExactFrequencies:
    def __init__(self, decoder: nn.Module) -> None:
        self._checked = [(module, dict[str, Tensor]()) for module in decoder.modules() if _frequencies(module)]

    def restore(self) -> None:
        """Recompute any frequencies that were rounded.

        A cast replaces the buffers, so only new buffers are inspected.
        """
        for rotary, checked in self._checked:
            present = _frequencies(rotary)
            if not any(checked.get(name) is x for name, x in present.items()):
                if any(map(_may_be_rounded, present.values())):
                    _compute_again(rotary, present)
                checked.update(_frequencies(rotary))


def _frequencies(module: nn.Module) -> dict[str, Tensor]:
    return {name: x for name, x in module._buffers.items() if "inv_freq" in name and x is not None}


def _may_be_rounded(x: Tensor) -> bool:
    """Whether `x` is exact in half precision, which suggests it was rounded, even if it is now fp32 again."""
    return type(x) is Tensor and not x.is_meta and any(torch.equal(x.to(half).to(x.dtype), x) for half in _HALVES)


def _compute_again(rotary: Any, present: dict[str, Tensor]) -> None:
    try:
        with torch.device("cpu"):
            fresh = _frequencies(type(rotary)(rotary.config))
        exact = {name: fresh[name].to(x.device) for name, x in present.items()}
        # Under dynamic scaling the frequencies in use may have moved away from the original ones.
        if not any(torch.allclose(present[name].float(), x, rtol=0.01, atol=1e-7) for name, x in exact.items()):
            raise ValueError("they do not match the model's config")
    except (AttributeError, TypeError, KeyError, ValueError, RuntimeError) as error:
        if all(x.dtype not in _HALVES for x in present.values()):
            return
        raise Refused(
            f"The rotary frequencies were cast to half precision with the model, and cannot be restored "
            f"({first_line(error)}). Load the model with dtype= instead of calling .to() or .half()."
        ) from error
    with torch.inference_mode(False):
        rotary._buffers.update({name: x.clone() for name, x in exact.items()})
    if hasattr(rotary, "original_max_seq_len"):
        rotary.max_seq_len_cached = rotary.original_max_seq_len
