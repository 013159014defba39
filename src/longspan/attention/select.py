"""Choose a kernel, and trust it only after it has matched plain maths on this device."""

import functools
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from longspan.attention.blockwise import Page, Span, attend, attend_backward
from longspan.attention.cpu import CpuKernel
from longspan.attention.cuda import CudnnKernel, EfficientKernel, FlashKernel
from longspan.attention.kernel import Kernel, sum_dtype
from longspan.attention.plain import PlainKernel
from longspan.errors import Refused, first_line

# Flash comes before cuDNN, which pauses to build a plan for every new row length.
_FUSED = (FlashKernel, CudnnKernel, EfficientKernel, CpuKernel)
_PREFERRED: dict[str, tuple[type[Kernel], ...]] = {
    "auto": _FUSED,
    "sdpa": _FUSED,
    "flash_attention_2": (FlashKernel,),
    "flash_attn": (FlashKernel,),
    "cudnn": (CudnnKernel,),
    "eager": (PlainKernel,),
}
# Relative error allowed in the self-check: several times what rounding gives, far below what a fault gives.
_TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 1e-4, torch.float64: 1e-10}
# Two documents; the first has a past that is longer than its queries. No length is a multiple of a kernel's block.
_SPANS = (Span(0, 83, 150), Span(150, 150, 171))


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


@functools.cache
def choose_kernel(attn_impl: str, heads: Heads) -> Choice:
    """The first kernel for `attn_impl` that passes the self-check, else the next that does, with a warning."""
    check_attn_impl(attn_impl)
    if attn_impl == "eager":
        return Choice(PlainKernel(), "set by attn_impl")
    preferred = _PREFERRED[attn_impl]
    if preferred is not _FUSED and not preferred[0]().accepts(*_sample(heads)[1:]):
        raise Refused(
            f"attn_impl {attn_impl} cannot run {heads.dtype} heads of size {heads.dim} on {heads.device}: "
            "it needs a recent NVIDIA GPU and bf16 or fp16. Use attn_impl auto."
        )
    return first_correct([kind() for kind in dict.fromkeys(preferred + _FUSED)], heads)


def first_correct(kernels: Sequence[Kernel], heads: Heads) -> Choice:
    sample = _sample(heads)
    # In fp64 on the host, because a GPU's fp32 matmul may be TF32.
    expected = _run(PlainKernel(), *(x.cpu().double() for x in sample))
    for kernel in kernels:
        if not kernel.accepts(*sample[1:]):
            continue
        try:
            pairs = zip(_run(kernel, *sample), expected, strict=True)
            error = torch.stack([(got.cpu() - want).norm() / want.norm() for got, want in pairs]).max().item()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as fault:
            problem = f"failed ({first_line(fault)})"
        else:
            if error <= _TOLERANCE[heads.dtype]:
                return Choice(kernel, f"fused; forward and backward matched plain maths to {error:.0e}")
            problem = f"differs from plain maths by {error:.1e}"
        warnings.warn(f"The {kernel.name} attention kernel {problem}; trying the next one.", stacklevel=2)
    warnings.warn(
        f"No fused attention kernel runs here ({heads.device}, {heads.dtype}); plain maths is slow.", stacklevel=2
    )
    return Choice(PlainKernel(), "no fused kernel passed the self-check")


def _sample(heads: Heads) -> list[Tensor]:
    """An output gradient, queries, keys and values, drawn without touching the global random state."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(_SPANS[-1].stop, count, heads.dim) for count in [heads.query_heads] * 2 + [heads.kv_heads] * 2]
    return [torch.randn(shape, generator=generator, device="cpu").to(heads.device, heads.dtype) for shape in shapes]


def _run(kernel: Kernel, grad: Tensor, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    grad, q = grad[_SPANS[0].start :], q[_SPANS[0].start :]
    scale = 1.3 * q.shape[-1] ** -0.5  # not the default, so that a kernel which ignores it is caught
    dk, dv = (torch.zeros_like(x, dtype=sum_dtype(x.dtype)) for x in (k, v))
    pages = [Page(0, k, v, dk, dv)]
    out, lse = attend(kernel, q, pages, _SPANS, scale)
    return [out, lse, attend_backward(kernel, grad, q, pages, out, lse, _SPANS, scale), dk, dv]
