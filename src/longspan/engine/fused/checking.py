"""Helpers for the start-up checks of Triton kernels: Liger's, flash-linear-attention's and longspan's own."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longspan.attention.check import judge, seconds_of
from longspan.utils.notices import notify

INSTALL = "auto: install the extra longspan[gpu] for faster steps"
_HALVES = torch.bfloat16, torch.float16  # in wider dtypes, exact products cannot use a GPU's matrix units

Function = Callable[..., Sequence[Tensor]]


class FusedChoice(NamedTuple):
    """Whether a package's kernels are used, and the reason to show the user."""

    is_on: bool
    reason: str


def is_on(choice: FusedChoice | None) -> bool:
    """Whether the kernels are used. None stands for a model that has no use for them."""
    return bool(choice and choice.is_on)


class Race(NamedTuple):
    """How one of longspan's own kernels compares with its plain form. Times are of a forward and a backward pass."""

    problem: str | None  # None if the results match; otherwise words that complete the sentence "The kernel ..."
    error: float = 0
    seconds: float = 0
    plain_seconds: float = 0


@functools.cache
def is_installed(package: str) -> bool:
    """Whether `package` is installed. Always False under Triton's interpreter, which is far slower than PyTorch."""
    return find_spec(package) is not None and os.environ.get("TRITON_INTERPRET") != "1"


@contextmanager
def checking_on(device: torch.device) -> Iterator[None]:
    """Undo the caller's settings that would change a check. Triton launches on the current device."""
    current = torch.cuda.device(device if device.type == "cuda" else -1)
    with current, torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        yield


def obstacle_to_own_kernels(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda":
        return "auto: the fused kernels need a GPU"
    if dtype not in _HALVES:
        return "auto: the fused kernels need bf16 or fp16"
    if device.index is not None and torch.cuda.get_device_capability(device) < (8, 0):
        return "auto: the fused kernels need an Ampere or later GPU"
    return None if device.index is None or is_installed("triton") else INSTALL


def own_kernel_choice(name: str, device: torch.device, dtype: torch.dtype, raced: Callable[[], Race]) -> FusedChoice:
    """Decide whether to use longspan's `name` kernels: where they can run, if `raced` finds them right and no slower.

    A CUDA device without an index stands for a GPU that `longspan plan` only estimates for, where they are assumed.
    """
    if obstacle := obstacle_to_own_kernels(device, dtype):
        return FusedChoice(False, obstacle)
    if device.index is None:
        return FusedChoice(True, "assumed: they need an Ampere or later GPU, and the extra longspan[gpu]")
    problem, error, seconds, plain_seconds = raced()
    if problem:
        notify(
            f"The fused {name} kernel {problem}, so plain PyTorch is used, which is slower. "
            "Upgrade triton, and make sure that it can find a C compiler."
        )
        return FusedChoice(False, f"auto: the fused kernel {problem}")
    times = f"took {1000 * seconds:.1f} ms against plain PyTorch's {1000 * plain_seconds:.1f} ms"
    if seconds > plain_seconds:
        return FusedChoice(False, f"auto: the fused kernels {times}")
    return FusedChoice(True, f"they matched plain PyTorch to {error:.0e}, and {times}")


def race(fused: Any, plain: Any, few: Function, many: Function, dtype: torch.dtype) -> Race:
    """Compare two implementations. `few` runs one on a small input. `many` runs one at full size, and is timed."""
    verdict = judge(functools.partial(few, fused), few(plain), "plain PyTorch", dtype)
    if not verdict.problem:
        wanted = many(plain)
        verdict = judge(functools.partial(many, fused), wanted, "plain PyTorch", dtype, timed=True)
    return Race(*verdict, 0 if verdict.problem else seconds_of(functools.partial(many, plain), wanted[0].device))


def find_problem(
    fused: Function, plain: Function, inputs: Sequence[Tensor], device: torch.device, dtype: torch.dtype
) -> str | None:
    """Compare `fused` on `device` with `plain` in fp64 on the CPU, within the tolerance for `dtype`.

    Return a description of the mismatch or error, or None if they agree.
    """

    def run() -> Sequence[Tensor]:
        return fused(*(x.to(device, copy=True) for x in inputs))

    with checking_on(device):
        return judge(run, plain(*(x.to(torch.float64, copy=True) for x in inputs)), "plain PyTorch", dtype).problem


def with_gradients(function: Function) -> Function:
    """Wrap `function` to return its results and then its inputs' gradients, for random output gradients."""

    def run(*inputs: Tensor) -> list[Tensor]:
        results = function(*(x.requires_grad_().clone() for x in inputs))  # some kernels write over their inputs
        generator = torch.Generator().manual_seed(1)
        weights = [torch.randn(x.shape, generator=generator, device="cpu").to(x) for x in results]
        return [*(x.detach().clone() for x in results), *torch.autograd.grad(results, inputs, weights)]

    return run
