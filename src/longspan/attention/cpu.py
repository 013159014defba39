"""PyTorch's fused CPU attention. Its ops are private to PyTorch, so only this file calls them."""

import torch
from torch import Tensor

from longspan.attention.kernel import Causal, Kernel, from_batched, to_batched

aten = torch.ops.aten


class CpuKernel(Kernel):
    name = "cpu-flash"
    block_size = 4096  # larger blocks are no faster, and their dK and dV take more memory

    def accepts(self, q: Tensor, k: Tensor, v: Tensor) -> bool:
        return q.is_cpu and k.shape[-1] == v.shape[-1]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: Causal, scale: float) -> tuple[Tensor, Tensor]:
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(*to_batched(q, k, v), 0.0, causal, scale=scale)
        return from_batched(out), from_batched(lse)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: Causal, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        dq, dk, dv = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *to_batched(grad, q, k, v, out, lse), 0.0, causal, scale=scale
        )
        return from_batched(dq), from_batched(dk), from_batched(dv)
