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

_BUILT_IN = (FlashKernel, EfficientKernel, CpuKernel)  # that run any shape without a pause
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
_TIMED_TOKENS = 4096  # a tile, which meets its diagonal and a past of twice its length
# Two documents; the first has a past that is longer than its queries. No length is a multiple of a kernel's block.
_SPANS = (Span(0, 83, 150), Span(150, 150, 171))
_CASES = ((_SPANS[:1], None), (_SPANS, None), (_SPANS, 19))  # with a window short enough that one key too many shows


class KernelChoice(NamedTuple):
    kernel: Kernel
    reason: str


def check_attn_impl(attn_impl: str) -> None:
    if attn_impl not in _PREFERRED:
        raise Refused(f"attn_impl {attn_impl!r} is not available. Use one of: {', '.join(_PREFERRED)}.")
    kind = _PREFERRED[attn_impl][0]
    if issubclass(kind, NewerFlashKernel) and not _is_installed(kind):
        raise Refused(f"attn_impl {attn_impl} needs its package: `{kind.install}`. Or use attn_impl auto.")


@functools.cache
def choose_kernel(attn_impl: str, heads: Heads) -> KernelChoice:
    """The first kernel that passes the self-check, or for `auto` the fastest. Each failure gets a warning."""
    check_attn_impl(attn_impl)
    if attn_impl == "eager":
        return KernelChoice(PlainKernel(), "set by attn_impl")
    preferred, probe = _PREFERRED[attn_impl], _small_sample(heads)[1:]
    if len(preferred) == 1 and not any(each.accepts(*probe) for each in _made(preferred)):
        raise Refused(
            f"attn_impl {attn_impl} cannot run {heads.dtype} heads of size {heads.dim} on {heads.device}: "
            "it needs an NVIDIA GPU that it was made for, and bf16 or fp16. Use attn_impl auto."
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
        condition = "agrees with it and is faster" if races else "agrees with it"
        reason = f"{kernel.name}: {reason}; cudnn takes each round shape on which it {condition}"
        kernel = RoundShapes(CudnnKernel(), kernel, races)
    return KernelChoice(kernel, reason)


def first_correct(kernels: Iterable[Kernel], heads: Heads) -> KernelChoice:
    return next(_correct(kernels, heads), None) or _last_resort(heads)


def fastest_correct(kernels: Iterable[Kernel], heads: Heads, otherwise: Iterable[Kernel] = ()) -> KernelChoice:
    """If none of `kernels` is correct, the first of `otherwise` that is."""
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
        except Exception as fault:  # a build for another torch or CUDA fails in any way
            notify(f"The {kind.name} attention kernel does not load ({first_line(fault)}).")


def _correct(kernels: Iterable[Kernel], heads: Heads) -> Iterator[KernelChoice]:
    inputs = _small_sample(heads)

    def results(kernel: Kernel, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [x for spans, window in _CASES for x in _run(kernel, spans, window, *tensors)]

    # In fp64 on the host, because a GPU's fp32 matmul may be TF32.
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
    """Seconds for a whole tile, of those that are correct at that size too."""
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
