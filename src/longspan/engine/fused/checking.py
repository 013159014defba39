"""What the start-up checks of Liger and of flash-linear-attention share."""

import functools
import os
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from longspan.attention.check import judge

INSTALL = "auto: install the extra longspan[gpu] for faster steps"

Function = Callable[..., Sequence[Tensor]]


class FusedChoice(NamedTuple):
    """Whether a package's kernels run."""

    is_on: bool
    reason: str


@functools.cache
def is_installed(package: str) -> bool:
    """Under Triton's interpreter no package counts, since its kernels are far slower than plain PyTorch."""
    return find_spec(package) is not None and os.environ.get("TRITON_INTERPRET") != "1"


def find_problem(
    fused: Function, plain: Function, inputs: Sequence[Tensor], device: torch.device, dtype: torch.dtype
) -> str | None:
    """How `fused` on `device` differs from `plain` on the host, beyond the rounding of `dtype`. None if it does not."""

    def run() -> Sequence[Tensor]:
        with torch.cuda.device(device if device.type == "cuda" else -1):  # Triton launches on the current device
            return fused(*(x.to(device, copy=True) for x in inputs))

    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        return judge(run, plain(*(x.to(torch.float64, copy=True) for x in inputs)), "plain PyTorch", dtype).problem


def with_gradients(function: Function) -> Function:
    """Its results, and then its inputs' gradients for a random sum of them."""

    def run(*inputs: Tensor) -> list[Tensor]:
        results = function(*(x.requires_grad_().clone() for x in inputs))  # some kernels write over their inputs
        generator = torch.Generator().manual_seed(1)
        weights = [torch.randn(x.shape, generator=generator, device="cpu").to(x) for x in results]
        return [*(x.detach().clone() for x in results), *torch.autograd.grad(results, inputs, weights)]

    return run
