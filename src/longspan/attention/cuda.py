"""PyTorch's fused CUDA attention. The ops are private, so they are named in this file only.

Their backward ops read LSE as packed [1, heads, tokens] whatever its strides say, and take the forward's random
state, which they do not read without dropout.
"""

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.functional import pad

from longspan.attention.kernel import Kernel, from_batched, sum_dtype, to_batched
from longspan.attention.plain import PlainKernel

aten = torch.ops.aten


class FlashKernel(Kernel):
    """FlashAttention 2 as built into PyTorch: fp16 and bf16, Ampere or later."""

    name = "flash"

    def accepts(self, q: Tensor, k: Tensor, v: Tensor) -> bool:
        return q.is_cuda and q.shape[-1] % 8 == 0 and cuda.can_use_flash_attention(_params(q, k, v))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        out, lse, *_ = aten._scaled_dot_product_flash_attention(*to_batched(q, k, v), 0.0, causal, scale=scale)
        return from_batched(out), from_batched(lse)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        seed, offset = q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64)
        dq, dk, dv = aten._scaled_dot_product_flash_attention_backward(
            *to_batched(grad, q, k, v, out), _packed(lse), None, None, len(q), len(k), 0.0, causal, seed, offset,
            scale=scale,
        )  # fmt: skip
        return from_batched(dq), from_batched(dk), from_batched(dv)


class CudnnKernel(Kernel):
    """cuDNN's attention: fp16 and bf16. It builds a plan for each new shape, and has none for a single key."""

    name = "cudnn"

    def accepts(self, q: Tensor, k: Tensor, v: Tensor) -> bool:
        return q.is_cuda and cuda.can_use_cudnn_attention(_params(q, k, v))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        if min(len(q), len(k)) == 1:
            return PlainKernel().forward(q, k, v, causal, scale)
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention(
            *to_batched(q, k, v), None, True, 0.0, causal, scale=scale
        )
        return from_batched(out), from_batched(lse.flatten(2))

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        if min(len(q), len(k)) == 1:
            return PlainKernel().backward(grad, q, k, v, out, lse, causal, scale)
        seed = q.new_empty((), dtype=torch.int64)
        dq, dk, dv = aten._scaled_dot_product_cudnn_attention_backward(
            *to_batched(grad, q, k, v, out), _packed(lse).unsqueeze(-1), seed, seed, None, None, None,
            len(q), len(k), 0.0, causal, scale=scale,
        )  # fmt: skip
        return from_batched(dq), from_batched(dk), from_batched(dv)


class EfficientKernel(Kernel):
    """The memory-efficient kernel: also fp32 and older cards. It has no grouped K/V before torch 2.14."""

    name = "efficient"

    def accepts(self, q: Tensor, k: Tensor, v: Tensor) -> bool:
        return q.is_cuda and cuda.can_use_efficient_attention(_params(q, *_ungrouped(q, k, v)))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        out, lse, *_ = aten._scaled_dot_product_efficient_attention(
            *to_batched(q, *_ungrouped(q, k, v)), None, True, 0.0, causal, scale=scale
        )
        return from_batched(out), from_batched(lse).narrow(0, 0, len(q))

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        seed = torch.empty((), dtype=torch.int64)
        lse = pad(_packed(lse), (0, -len(q) % 32), value=torch.inf)  # as its forward returns it
        dq, *shared, _ = aten._scaled_dot_product_efficient_attention_backward(
            *to_batched(grad, q, *_ungrouped(q, k, v)), None, *to_batched(out), lse, seed, seed, 0.0,
            [True, True, True, False], causal, scale=scale,
        )  # fmt: skip
        dk, dv = (from_batched(x).unflatten(1, (k.shape[1], -1)).sum(2, dtype=sum_dtype(x.dtype)) for x in shared)
        return from_batched(dq), dk, dv


def _params(q: Tensor, k: Tensor, v: Tensor) -> cuda.SDPAParams:
    # Some cards run a head size forward only, and say so only for inputs that need gradients.
    with torch.enable_grad():
        q, k, v = to_batched(*(x.detach().requires_grad_() for x in (q, k, v)))
    return cuda.SDPAParams(q, k, v, None, 0.0, True, q.shape[1] != k.shape[1])


def _packed(lse: Tensor) -> Tensor:
    return lse.t().unsqueeze(0).clone(memory_format=torch.contiguous_format)


def _ungrouped(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    return [x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v)]
