"""Helpers for the start-up checks of Liger's and flash-linear-attention's kernels."""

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
    """Whether a package's kernels are used, and the reason to show the user."""

    is_on: bool
    reason: str


@functools.cache
def is_installed(package: str) -> bool:
    """Whether `package` is installed. Always False under Triton's interpreter, which is far slower than PyTorch."""
    return find_spec(package) is not None and os.environ.get("TRITON_INTERPRET") != "1"


def find_problem(
    fused: Function, plain: Function, inputs: Sequence[Tensor], device: torch.device, dtype: torch.dtype
) -> str | None:
    """Compare `fused` on `device` with `plain` in fp64 on the CPU, within the tolerance for `dtype`.

    Return a description of the mismatch or error, or None if they agree.
    """

    def run() -> Sequence[Tensor]:
        with torch.cuda.device(device if device.type == "cuda" else -1):  # Triton launches on the current device
            return fused(*(x.to(device, copy=True) for x in inputs))

    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        return judge(run, plain(*(x.to(torch.float64, copy=True) for x in inputs)), "plain PyTorch", dtype).problem


def with_gradients(function: Function) -> Function:
    """Wrap `function` to return its results and then its inputs' gradients, for random output gradients."""

    def run(*inputs: Tensor) -> list[Tensor]:
        results = function(*(x.requires_grad_().clone() for x in inputs))  # some kernels write over their inputs
        generator = torch.Generator().manual_seed(1)
        weights = [torch.randn(x.shape, generator=generator, device="cpu").to(x) for x in results]
        return [*(x.detach().clone() for x in results), *torch.autograd.grad(results, inputs, weights)]

    return run
