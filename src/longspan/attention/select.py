"""Choose a kernel, and trust it only after it has matched the reference kernel on this device."""

import functools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from longspan.attention.blockwise import Page, Span, attend, attend_backward
from longspan.attention.check import MARGIN, Heads, judge, sample
from longspan.attention.cpu import CpuKernel
from longspan.attention.cuda import (
    CudnnKernel,
    EfficientKernel,
    Flash3Kernel,
    Flash4Kernel,
    FlashKernel,
    NewerFlashKernel,
)
from longspan.attention.kernel import Kernel, sum_dtype
from longspan.attention.plain import PlainKernel
from longspan.attention.round import RoundShapes
from longspan.utils.errors import Refused, first_line
from longspan.utils.notices import notify

_BUILT_IN = (FlashKernel, EfficientKernel, CpuKernel)  # kernels that need no set-up time for a new shape
_PREFERRED: dict[str, tuple[type[Kernel], ...]] = {
    "auto": (FlashKernel, Flash3Kernel, Flash4Kernel),
    "sdpa": _BUILT_IN,
    "flash_attention_2": (FlashKernel,),
    "flash_attn": (FlashKernel,),
    "flash_attention_3": (Flash3Kernel,),
    "flash_attention_4": (Flash4Kernel,),
    "cudnn": (CudnnKernel,),
    "eager": (PlainKernel,),
}
_TIMED_TOKENS = 4096  # kernels are timed on a tile of this length, with twice as many earlier keys
# The self-check uses two documents. The first has more earlier keys than queries. No length is a multiple of a kernel's
# block size.
_SPANS = (Span(0, 83, 150), Span(150, 150, 171))
# The sliding window of 19 is short enough that one extra key changes the result.
_CASES = ((_SPANS[:1], None), (_SPANS, None), (_SPANS, 19))


class KernelChoice(NamedTuple):
    kernel: Kernel
    reason: str


def check_attn_impl(attn_impl: str) -> None:
    if attn_impl not in _PREFERRED:
        raise Refused(f"attn_impl {attn_impl!r} is not available. Use one of: {', '.join(_PREFERRED)}.")
    kind = _PREFERRED[attn_impl][0]
    if issubclass(kind, NewerFlashKernel) and not _is_installed(kind):
        raise Refused(f"attn_impl {attn_impl} needs a package. Run `{kind.install}`, or use attn_impl auto.")


@functools.cache
def choose_kernel(attn_impl: str, heads: Heads) -> KernelChoice:
    """Return the first kernel that passes the self-check, or the fastest for `auto`. Warn of each that fails."""
    check_attn_impl(attn_impl)
    if attn_impl == "eager":
        return KernelChoice(PlainKernel(), "set by attn_impl")
    preferred, probe = _PREFERRED[attn_impl], _small_sample(heads)[1:]
    if len(preferred) == 1 and not any(each.accepts(*probe) for each in _made(preferred)):
        raise Refused(
            f"attn_impl {attn_impl} cannot run {heads.dtype} heads of size {heads.dim} on {heads.device}: "
            "it needs bf16 or fp16, and an NVIDIA GPU that this kernel supports. Use attn_impl auto."
        )
    if heads.device.type != "cuda":
        return first_correct([CpuKernel()], heads)
    others = _made(kind for kind in _BUILT_IN if kind not in preferred)
    if attn_impl == "auto":
        kernel, reason = fastest_correct(_made(preferred), heads, others)
    else:
        kernel, reason = first_correct(chain(_made(x for x in preferred if x is not CudnnKernel), others), heads)
    if attn_impl in ("auto", "cudnn") and CudnnKernel().accepts(*probe):
        races = attn_impl == "auto"
        condition = "gives the same results faster" if races else "gives the same results"
        reason = f"{kernel.name}: {reason}; cudnn runs the blocks of round sizes where it {condition}"
        kernel = RoundShapes(CudnnKernel(), kernel, races)
    return KernelChoice(kernel, reason)


def first_correct(kernels: Iterable[Kernel], heads: Heads) -> KernelChoice:
    return next(_correct(kernels, heads), None) or _last_resort(heads)


def fastest_correct(kernels: Iterable[Kernel], heads: Heads, otherwise: Iterable[Kernel] = ()) -> KernelChoice:
    """Return the fastest correct kernel in `kernels`. If there is none, return the first correct one in `otherwise`."""
    passed = list(_correct(kernels, heads))
    if len(passed) == 1:
        return passed[0]
    seconds = _timed(passed, heads) if passed else {}
    if not seconds:
        return first_correct(otherwise, heads)
    kernel, reason = functools.reduce(lambda best, x: x if seconds[x] < MARGIN * seconds[best] else best, seconds)
    times = ", ".join(f"{each.kernel.name} {1000 * taken:.1f} ms" for each, taken in seconds.items())
    return KernelChoice(kernel, f"{reason}; the fastest of {times}")


def _is_installed(kind: type[NewerFlashKernel]) -> bool:
    try:
        return find_spec(kind.package) is not None
    except (ImportError, OSError):  # its parent package is missing or broken
        return False


def _made(kinds: Iterable[type[Kernel]]) -> Iterator[Kernel]:
    for kind in (x for x in kinds if not issubclass(x, NewerFlashKernel) or _is_installed(x)):
        try:
            yield kind()
        except Exception as fault:  # a build for another torch or CUDA version can raise any exception
            notify(f"The {kind.name} attention kernel does not load ({first_line(fault)}).")


def _correct(kernels: Iterable[Kernel], heads: Heads) -> Iterator[KernelChoice]:
    inputs = _small_sample(heads)

    def results(kernel: Kernel, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [x for spans, window in _CASES for x in _run(kernel, spans, window, *tensors)]

    # Compute the reference in fp64 on the CPU, because a GPU may run an fp32 matmul in the less precise TF32.
    wanted = functools.cache(lambda: results(PlainKernel(), [x.cpu().double() for x in inputs]))
    for kernel in (each for each in kernels if each.accepts(*inputs[1:])):
        verdict = judge(functools.partial(results, kernel, inputs), wanted(), "the reference kernel", heads.dtype)
        if verdict.problem:
            _pass_over(kernel, verdict.problem)
        else:
            yield KernelChoice(
                kernel, f"fused; forward and backward matched the reference kernel to {verdict.error:.0e}"
            )


def _timed(choices: Sequence[KernelChoice], heads: Heads) -> dict[KernelChoice, float]:
    """Return each kernel's time for a full-size tile. Kernels whose results are wrong at that size are left out."""
    length, seconds = 3 * _TIMED_TOKENS, {}
    spans, inputs = [Span(0, length - _TIMED_TOKENS, length)], sample(heads, length, length)
    wanted = _run(PlainKernel(), spans, None, *inputs)
    for choice in choices:
        run = functools.partial(_run, choice.kernel, spans, None, *inputs)
        verdict = judge(run, wanted, "the reference kernel", heads.dtype, timed=True)
        if verdict.problem:
            _pass_over(choice.kernel, f"{verdict.problem} on a tile of {_TIMED_TOKENS} tokens")
        else:
            seconds[choice] = verdict.seconds
    return seconds


def _pass_over(kernel: Kernel, problem: str) -> None:
    notify(f"The {kernel.name} attention kernel {problem}; trying the next one.")


def _last_resort(heads: Heads) -> KernelChoice:
    warnings.warn(
        f"No fused attention kernel runs here ({heads.device}, {heads.dtype}); the reference kernel is slow.",
        stacklevel=2,
    )
    return KernelChoice(PlainKernel(), "no fused kernel passed the self-check")


def _small_sample(heads: Heads) -> list[Tensor]:
    return sample(heads, _SPANS[-1].stop, _SPANS[-1].stop)


def _run(
    kernel: Kernel, spans: Sequence[Span], window: int | None, grad: Tensor, q: Tensor, k: Tensor, v: Tensor
) -> list[Tensor]:
    grad, q = (x[spans[0].start : spans[-1].stop] for x in (grad, q))
    scale = 1.3 * q.shape[-1] ** -0.5  # not the default, so that a kernel which ignores it is caught
    dk, dv = (torch.zeros_like(x, dtype=sum_dtype(x.dtype)) for x in (k, v))
    pages = [Page(0, k, v, dk, dv)]
    out, lse = attend(kernel, q, pages, spans, scale, window)
    return [out, lse, attend_backward(kernel, grad, q, pages, out, lse, spans, scale, window), dk, dv]
