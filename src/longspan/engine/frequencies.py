"""Rotary frequencies stay in fp32 when a model is cast.

`model.to(torch.bfloat16)` rounds them with the weights. A frequency that is off by 0.2% turns position 10,000 by up to
20 radians. They follow from the configuration, so they are computed again.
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
        """A cast replaces every buffer, and only after that are their values read."""
        for rotary, checked in self._checked:
            present = _frequencies(rotary)
            if not any(checked.get(name) is x for name, x in present.items()):
                if any(map(_may_be_rounded, present.values())):
                    _compute_again(rotary, present)
                checked.update(_frequencies(rotary))


def _frequencies(module: nn.Module) -> dict[str, Tensor]:
    return {name: x for name, x in module._buffers.items() if "inv_freq" in name and x is not None}


def _may_be_rounded(x: Tensor) -> bool:
    """Also if it was cast back since."""
    return type(x) is Tensor and not x.is_meta and any(torch.equal(x.to(half).to(x.dtype), x) for half in _HALVES)


def _compute_again(rotary: Any, present: dict[str, Tensor]) -> None:
    try:
        with torch.device("cpu"):
            fresh = _frequencies(type(rotary)(rotary.config))
        exact = {name: fresh[name].to(x.device) for name, x in present.items()}
        # Under dynamic scaling the frequencies in use may have moved away from the original ones.
        if not any(torch.allclose(present[name].float(), x, rtol=0.01, atol=1e-7) for name, x in exact.items()):
            raise ValueError("they are not those of its configuration")
    except (AttributeError, TypeError, KeyError, ValueError, RuntimeError) as error:
        if all(x.dtype not in _HALVES for x in present.values()):
            return
        raise Refused(
            f"The rotary frequencies were cast to half precision with the model, and cannot be restored "
            f"({first_line(error)}). Load it with dtype= instead of calling .to() or .half()."
        ) from error
    with torch.inference_mode(False):
        rotary._buffers.update({name: x.clone() for name, x in exact.items()})
    if hasattr(rotary, "original_max_seq_len"):
        rotary.max_seq_len_cached = rotary.original_max_seq_len
