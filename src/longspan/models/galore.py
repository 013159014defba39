"""GaLore (Zhao et al., 2024): the optimizer sees a matrix's gradient projected on its leading singular vectors."""

import torch
from torch import Tensor, nn


def projected_shape(weight: Tensor, rank: int) -> tuple[int, int]:
    """The shape of the projected gradient: the matrix's longer side, by `rank` (at most its shorter side)."""
    return max(weight.shape), min(rank, *weight.shape)


class Projection:
    """The low-rank projection of one matrix. The optimizer updates the small `proxy`, so its state is small too."""

    def __init__(self, weight: Tensor, rank: int) -> None:
        self._weight = weight
        self.proxy = weight.new_zeros(projected_shape(weight, rank))
        self.basis: Tensor | None = None  # [shorter side, rank]

    def project(self, renew: bool) -> None:
        """Project the matrix's gradient into `proxy.grad`, and free it. With `renew`, recompute the basis first."""
        if self._weight.grad is None:
            return
        gradient, self._weight.grad = self._tall(self._weight.grad), None
        if renew or self.basis is None:
            # The eigenvectors of G^T G are G's right singular vectors, in far less time and memory than an SVD.
            square = gradient.t() @ gradient
            square /= square.max().clamp(min=torch.finfo(square.dtype).tiny)
            basis = torch.linalg.eigh(square).eigenvectors.flip(1)[:, : self.proxy.shape[1]]
            # A singular vector's sign is arbitrary. Fix it, because ranks on different machines must agree.
            self.basis = (basis * basis.gather(0, basis.abs().argmax(0, keepdim=True)).sign()).contiguous()
        self.proxy.zero_().grad = gradient @ self.basis

    def apply(self, scale: float, decay: float) -> None:
        """Project the optimizer's update from `proxy` back to full size, and add it to the matrix with weight decay."""
        if self.proxy.grad is not None and self.basis is not None:
            self._tall(self._weight).addmm_(self.proxy, self.basis.t(), beta=1 - decay, alpha=scale)

    @staticmethod
    def _tall(matrix: Tensor) -> Tensor:
        return matrix if matrix.shape[0] >= matrix.shape[1] else matrix.t()


def projected_names(model: nn.Module) -> set[str]:
    """The names of the matrices that GaLore projects: the decoder layers', which have nearly all optimizer state."""
    layers = {id(x) for part in model.modules() if isinstance(part, nn.ModuleList) for x in part.parameters()}
    return {name for name, x in model.named_parameters() if x.requires_grad and x.ndim == 2 and id(x) in layers}
