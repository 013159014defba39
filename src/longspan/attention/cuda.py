"""PyTorch's fused CUDA attention. Its ops are private to PyTorch, so only this file calls them.

The backward ops have two quirks. They read the LSE as a contiguous [1, heads, tokens] tensor, whatever its strides.
They also require the forward pass's random state, but read it only for dropout, so we pass empty tensors.
"""

from collections.abc import Callable, Sequence
from importlib import import_module
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.functional import pad

from longspan.attention.kernel import Causal, Kernel, Runs, from_batched, sum_dtype, to_batched
from longspan.attention.plain import PlainKernel
from longspan.utils.devices import upload

aten = torch.ops.aten


class FlashKernel(Kernel):
    """FlashAttention 2 as built into PyTorch: fp16 and bf16, Ampere or later."""

    name = "flash"
    takes_runs = True
    _forward: Callable[..., Any]
    _backward: Callable[..., Any]

    def __init__(self) -> None:
        self._forward, self._backward = aten._flash_attention_forward, aten._flash_attention_backward

    def accepts(self, q: Tensor, k: Tensor, v: Tensor) -> bool:
        return q.is_cuda and q.shape[-1] % 8 == 0 and cuda.can_use_flash_attention(_params(q, k, v))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: Causal, scale: float) -> tuple[Tensor, Tensor]:
        tensors, sizes, named = _flash_arguments([q, k, v], causal, len(q), len(k))
        out, lse, *_ = self._forward(*tensors, *sizes, False, scale=scale, **named)
        return out.view(q.shape), lse.view(q.shape[1], -1).t()

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: Causal, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        tensors, sizes, named = _flash_arguments([grad, q, k, v, out, _packed(lse).squeeze(0)], causal, len(q), len(k))
        state = q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64)
        dq, dk, dv = self._backward(*tensors, *sizes, *state, scale=scale, **named)
        return dq.view(q.shape), dk.view(k.shape), dv.view(v.shape)


class NewerFlashKernel(FlashKernel):
    """A FlashAttention version that is installed as a separate package."""

    package: str  # the name to import
    install: str
    capabilities: tuple[int, ...]

    def accepts(self, q: Tensor, k: Tensor, v: Tensor) -> bool:
        return super().accepts(q, k, v) and torch.cuda.get_device_capability(q.device)[0] in self.capabilities


class Flash3Kernel(NewerFlashKernel):
    """FlashAttention 3, by calling the functions of PyTorch's adapter directly.

    Activating the adapter would instead replace the built-in op for the whole process.
    """

    name, package, capabilities = "flash-3", "flash_attn_interface", (9,)
    install = "pip install --no-build-isolation 'git+https://github.com/Dao-AILab/flash-attention#subdirectory=hopper'"

    def __init__(self) -> None:
        from torch.nn.attention import _fa3

        _fa3._fa3_import_module(self.package)
        self._forward, self._backward = _fa3._fa3_flash_attention_forward_impl, _fa3._fa3_flash_attention_backward_impl


class Flash4Kernel(NewerFlashKernel):
    """FlashAttention 4, called without PyTorch's adapter.

    Since 4.0.0b19, flash-attn-4 returns more values than the adapter in torch 2.13 expects.
    """

    name, package, capabilities = "flash-4", "flash_attn.cute", (9, 10)
    install = "pip install --pre flash-attn-4"

    def __init__(self) -> None:
        interface = import_module(f"{self.package}.interface")

        def named(sizes: Sequence[Any], scale: float) -> dict[str, Any]:
            names = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"
            return dict(zip(names, sizes, strict=False), causal=sizes[5], softmax_scale=scale)

        def forward(q: Tensor, k: Tensor, v: Tensor, *sizes: Any, scale: float, **window: int) -> Any:
            out, lse, *_ = interface._flash_attn_fwd(q, k, v, return_lse=True, **named(sizes, scale), **window)
            return out, lse.contiguous()

        def backward(grad: Tensor, *others: Any, scale: float, **window: int) -> Any:
            q, k, v, out, lse, *sizes = others
            return interface._flash_attn_bwd(q, k, v, out, grad, lse, **named(sizes, scale), **window)[:3]

        self._forward, self._backward = forward, backward


class CudnnKernel(Kernel):
    """cuDNN's attention: fp16 and bf16. cuDNN builds a plan for each new shape, and cannot run a single key."""

    name = "cudnn"

    def accepts(self, q: Tensor, k: Tensor, v: Tensor) -> bool:
        return q.is_cuda and cuda.can_use_cudnn_attention(_params(q, k, v))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: Causal, scale: float) -> tuple[Tensor, Tensor]:
        if min(len(q), len(k)) == 1:
            return PlainKernel().forward(q, k, v, causal, scale)
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention(
            *to_batched(q, k, v), None, True, 0.0, causal, scale=scale
        )
        return from_batched(out), from_batched(lse.flatten(2))

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: Causal, scale: float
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
    """PyTorch's memory-efficient kernel, which also runs in fp32 and on older GPUs.

    Before torch 2.14 it has no grouped-query attention, so K/V heads are repeated for it.
    """

    name = "efficient"

    def accepts(self, q: Tensor, k: Tensor, v: Tensor) -> bool:
        return q.is_cuda and cuda.can_use_efficient_attention(_params(q, *_ungrouped(q, k, v)))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: Causal, scale: float) -> tuple[Tensor, Tensor]:
        out, lse, *_ = aten._scaled_dot_product_efficient_attention(
            *to_batched(q, *_ungrouped(q, k, v)), None, True, 0.0, causal, scale=scale
        )
        return from_batched(out), from_batched(lse).narrow(0, 0, len(q))

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: Causal, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        seed = torch.empty((), dtype=torch.int64)
        # The forward op pads the LSE to a multiple of 32, and the backward op expects the same.
        lse = pad(_packed(lse), (0, -len(q) % 32), value=torch.inf)
        dq, *shared, _ = aten._scaled_dot_product_efficient_attention_backward(
            *to_batched(grad, q, *_ungrouped(q, k, v)), None, *to_batched(out), lse, seed, seed, 0.0,
            [True, True, True, False], causal, scale=scale,
        )  # fmt: skip
        dk, dv = (from_batched(x).unflatten(1, (k.shape[1], -1)).sum(2, dtype=sum_dtype(x.dtype)) for x in shared)
        return from_batched(dq), dk, dv


def _flash_arguments(
    tensors: list[Tensor], causal: Causal, queries: int, keys: int
) -> tuple[list[Tensor], tuple[Any, ...], dict[str, int]]:
    """Return the arguments for a FlashAttention op, in three parts.

    The parts are the tensors, the other positional arguments (cumulative lengths, maximum lengths, dropout and the
    causal flag), and the keyword arguments for a sliding window.
    """
    if not isinstance(causal, Runs):
        return [x.unsqueeze(0) for x in tensors], (None, None, queries, keys, 0.0, causal), {}
    device = tensors[0].device
    edges = [upload(torch.tensor(x, dtype=torch.int32, device="cpu"), device) for x in (causal.queries, causal.keys)]
    longest = [max(stop - start for start, stop in pairwise(each)) for each in (causal.queries, causal.keys)]
    window = {"window_size_left": causal.window - 1, "window_size_right": 0} if causal.window else {}
    return tensors, (*edges, *longest, 0.0, True), window


def _params(q: Tensor, k: Tensor, v: Tensor) -> cuda.SDPAParams:
    # On some GPUs, certain head sizes have no backward pass. PyTorch reports that only if the inputs need gradients.
    with torch.enable_grad():
        q, k, v = to_batched(*(x.detach().requires_grad_() for x in (q, k, v)))
    return cuda.SDPAParams(q, k, v, None, 0.0, True, q.shape[1] != k.shape[1])


def _packed(lse: Tensor) -> Tensor:
    return lse.t().unsqueeze(0).clone(memory_format=torch.contiguous_format)


def _ungrouped(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    group = q.shape[1] // k.shape[1]
    return [k, v] if group == 1 else [x.repeat_interleave(group, dim=1) for x in (k, v)]
