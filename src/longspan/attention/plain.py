"""The reference kernel, in plain PyTorch. Fused kernels are checked against it, and it is their fallback."""

import torch
from torch import Tensor

from longspan.attention.kernel import Causal, Kernel, product, sum_dtype


class PlainKernel(Kernel):
    """The only kernel with attention dropout and soft-capping. Its blocks are small, as it holds their fp32 scores.

    Each call draws one dropout mask from `generator`. To get the same masks, the backward pass must start from the same
    generator state as the forward pass, and visit the blocks in the same order.
    """

    name = "plain"
    block_size = 1024

    def __init__(
        self, dropout: float = 0.0, generator: torch.Generator | None = None, softcap: float | None = None
    ) -> None:
        self.dropout, self.softcap = dropout, softcap
        self.generator = generator

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: Causal, scale: float) -> tuple[Tensor, Tensor]:
        q, k, v = _grouped(k.shape[1], q, k, v)
        scores = _masked(self._scores(q, k, scale), causal)
        lse = scores.logsumexp(-1, keepdim=True)
        weights = scores.sub_(lse).exp_()
        if self.dropout:
            weights *= self._dropout_factors(weights)
        return _ungrouped(product(weights, v)), _ungrouped(lse).squeeze(-1)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: Causal, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        grad, q, k, v, out, lse = _grouped(k.shape[1], grad, q, k, v, out, lse.unsqueeze(-1))
        scores = self._scores(q, k, scale)
        slopes = (1 - (scores / self.softcap).square_()).mul_(scale) if self.softcap else scale
        weights = kept = _masked(scores, causal).sub_(lse).exp_()
        weight_grads = grad @ v.mT
        if self.dropout:
            factors = self._dropout_factors(weights)
            kept = weights * factors
            weight_grads *= factors
        score_grads = weight_grads.sub_((grad * out).sum(-1, keepdim=True)).mul_(weights).mul_(slopes)
        dk = product(score_grads.mT, q).sum(1, keepdim=True)
        dv = product(kept.mT, grad).sum(1, keepdim=True)
        return _ungrouped(product(score_grads, k)), _ungrouped(dk), _ungrouped(dv)

    def _scores(self, q: Tensor, k: Tensor, scale: float) -> Tensor:
        scores = (q @ k.mT).mul_(scale)
        return scores.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else scores

    def _dropout_factors(self, weights: Tensor) -> Tensor:
        keep = 1 - self.dropout
        return torch.empty_like(weights).bernoulli_(keep, generator=self.generator).div_(keep or 1)


def _grouped(kv_heads: int, *tensors: Tensor) -> list[Tensor]:
    """Reshape [tokens, heads, dim] to [K/V heads, heads per K/V head, tokens, dim], in at least fp32."""
    return [x.to(sum_dtype(x.dtype)).transpose(0, 1).unflatten(0, (kv_heads, -1)) for x in tensors]


def _ungrouped(x: Tensor) -> Tensor:
    return x.flatten(0, 1).transpose(0, 1)


def _masked(scores: Tensor, causal: Causal) -> Tensor:
    if causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu_(1)
        scores.masked_fill_(future, -torch.inf)
    return scores
