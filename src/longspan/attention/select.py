"""Choose a kernel, and trust it only after it has matched plain maths on this device."""

import functools
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from longspan.attention.blockwise import Page, Span, attend, attend_backward
from longspan.attention.cpu import CpuKernel
from longspan.attention.cuda import (
    CudnnKernel,
    EfficientKernel,
    Flash3Kernel,
    Flash4Kernel,
    FlashKernel,
    NewerFlashKernel,
    RoundShapes,
)
from longspan.attention.kernel import Kernel, sum_dtype
from longspan.attention.plain import PlainKernel
from longspan.errors import Refused, first_line

_BUILT_IN = (FlashKernel, CudnnKernel, EfficientKernel, CpuKernel)
_PREFERRED: dict[str, tuple[type[Kernel], ...]] = {
    "auto": (FlashKernel, Flash3Kernel, Flash4Kernel, *_BUILT_IN[1:]),
    "sdpa": _BUILT_IN,
    "flash_attention_2": (FlashKernel,),
    "flash_attn": (FlashKernel,),
    "flash_attention_3": (Flash3Kernel,),
    "flash_attention_4": (Flash4Kernel,),
    "cudnn": (CudnnKernel,),
    "eager": (PlainKernel,),
}
_TIMED_TOKENS = 4096  # a tile, which meets its diagonal and a past of twice its length
_MARGIN = 0.95  # a later kernel must take less than this share of the time, so that noise does not choose
# Relative error allowed in the self-check: several times what rounding gives, far below what a fault gives.
_TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 1e-4, torch.float64: 1e-10}
# Two documents; the first has a past that is longer than its queries. No length is a multiple of a kernel's block.
_SPANS = (Span(0, 83, 150), Span(150, 150, 171))
_CASES = ((_SPANS[:1], None), (_SPANS, None), (_SPANS, 19))  # with a window short enough that one key too many shows


class Heads(NamedTuple):
    """All that decides whether a kernel applies."""

    device: torch.device
    dtype: torch.dtype
    query_heads: int
    kv_heads: int
    dim: int


class Choice(NamedTuple):
    kernel: Kernel
    reason: str


def check_attn_impl(attn_impl: str) -> None:
    if attn_impl not in _PREFERRED:
        raise Refused(f"attn_impl {attn_impl!r} is not available. Use one of: {', '.join(_PREFERRED)}.")
    kind = _PREFERRED[attn_impl][0]
    if issubclass(kind, NewerFlashKernel) and not _is_installed(kind):
        raise Refused(f"attn_impl {attn_impl} needs its package: `{kind.install}`. Or use attn_impl auto.")


@functools.cache
def choose_kernel(attn_impl: str, heads: Heads) -> Choice:
    """The first kernel that passes the self-check, or for `auto` the fastest. Each failure gets a warning."""
    check_attn_impl(attn_impl)
    if attn_impl == "eager":
        return Choice(PlainKernel(), "set by attn_impl")
    preferred = _PREFERRED[attn_impl]
    if len(preferred) == 1 and not any(each.accepts(*_sample(heads)[1:]) for each in _made(preferred)):
        raise Refused(
            f"attn_impl {attn_impl} cannot run {heads.dtype} heads of size {heads.dim} on {heads.device}: "
            "it needs an NVIDIA GPU that it was made for, and bf16 or fp16. Use attn_impl auto."
        )
    kinds = [kind for kind in dict.fromkeys(preferred + _BUILT_IN) if heads.device.type == "cuda" or kind is CpuKernel]
    return (fastest_correct if attn_impl == "auto" else first_correct)(_made(kinds), heads)


def first_correct(kernels: Iterable[Kernel], heads: Heads) -> Choice:
    return next(_correct(kernels, heads), None) or _last_resort(heads)


def fastest_correct(kernels: Iterable[Kernel], heads: Heads) -> Choice:
    passed = list(_correct(kernels, heads))
    if len(passed) < 2:
        return passed[0] if passed else _last_resort(heads)
    seconds = {each: _seconds(each.kernel, heads) for each in passed}

    def fastest(choices: Iterable[Choice]) -> Choice:
        return functools.reduce(lambda best, each: each if seconds[each] < _MARGIN * seconds[best] else best, choices)

    kernel, reason = fastest(passed)
    if isinstance(kernel, CudnnKernel):  # it pauses to build a plan for every new row length
        kernel = RoundShapes(kernel, fastest(each for each in passed if each.kernel is not kernel).kernel)
    times = ", ".join(f"{each.kernel.name} {1000 * taken:.1f} ms" for each, taken in seconds.items())
    return Choice(kernel, f"{reason}; the fastest of {times}")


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
            warnings.warn(f"The {kind.name} attention kernel does not load ({first_line(fault)}).", stacklevel=1)


def _correct(kernels: Iterable[Kernel], heads: Heads) -> Iterator[Choice]:
    sample = _sample(heads)

    def results(kernel: Kernel, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [x for spans, window in _CASES for x in _run(kernel, spans, window, *tensors)]

    # In fp64 on the host, because a GPU's fp32 matmul may be TF32.
    expected = results(PlainKernel(), [x.cpu().double() for x in sample])
    for kernel in (each for each in kernels if each.accepts(*sample[1:])):
        try:
            pairs = zip(results(kernel, sample), expected, strict=True)
            error = torch.stack([(got.cpu() - want).norm() / want.norm() for got, want in pairs]).max().item()
        except torch.OutOfMemoryError:
            raise
        except Exception as fault:  # another package's kernel raises whatever its compiler does
            problem = f"failed ({first_line(fault)})"
        else:
            if error <= _TOLERANCE[heads.dtype]:
                yield Choice(kernel, f"fused; forward and backward matched plain maths to {error:.0e}")
                continue
            problem = f"differs from plain maths by {error:.1e}"
        warnings.warn(f"The {kernel.name} attention kernel {problem}; trying the next one.", stacklevel=2)


def _last_resort(heads: Heads) -> Choice:
    warnings.warn(
        f"No fused attention kernel runs here ({heads.device}, {heads.dtype}); plain maths is slow.", stacklevel=2
    )
    return Choice(PlainKernel(), "no fused kernel passed the self-check")


def _seconds(kernel: Kernel, heads: Heads) -> float:
    """The best of a few passes, the first of which may compile."""
    length, times = 3 * _TIMED_TOKENS, []
    sample = _sample(heads, length, heads.device)
    for _ in range(3):
        start = time.perf_counter()
        _run(kernel, [Span(0, length - _TIMED_TOKENS, length)], None, *sample)[-1][0, 0, 0].item()
        times.append(time.perf_counter() - start)
    return min(times)


def _sample(heads: Heads, length: int = _SPANS[-1].stop, drawn_on: torch.device | str = "cpu") -> list[Tensor]:
    """An output gradient, queries, keys and values, drawn without touching the global random state."""
    generator = torch.Generator(drawn_on).manual_seed(0)
    shapes = [(length, count, heads.dim) for count in [heads.query_heads] * 2 + [heads.kv_heads] * 2]
    return [torch.randn(shape, generator=generator, device=drawn_on).to(heads.device, heads.dtype) for shape in shapes]


def _run(
    kernel: Kernel, spans: Sequence[Span], window: int | None, grad: Tensor, q: Tensor, k: Tensor, v: Tensor
) -> list[Tensor]:
    grad, q = (x[spans[0].start : spans[-1].stop] for x in (grad, q))
    scale = 1.3 * q.shape[-1] ** -0.5  # not the default, so that a kernel which ignores it is caught
    dk, dv = (torch.zeros_like(x, dtype=sum_dtype(x.dtype)) for x in (k, v))
    pages = [Page(0, k, v, dk, dv)]
    out, lse = attend(kernel, q, pages, spans, scale, window)
    return [out, lse, attend_backward(kernel, grad, q, pages, out, lse, spans, scale, window), dk, dv]
