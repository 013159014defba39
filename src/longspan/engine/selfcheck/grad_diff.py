"""How far one model's loss and gradients are from another's."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

TOLERANCE = 1e-4  # for fp32; about a hundred times the rounding error


class LossAndGradients(NamedTuple):
    loss: float
    gradients: Mapping[str, Tensor]

    @classmethod
    def take(cls, loss: float, model: nn.Module) -> "LossAndGradients":
        """Move the model's gradients to the CPU, and clear them in the model."""
        found = {name: x.grad.cpu() for name, x in model.named_parameters() if x.grad is not None}
        model.zero_grad()
        return cls(loss, found)


class Distance(NamedTuple):
    loss: float  # the absolute difference of the losses
    gradient: float  # the relative error of all gradients together
    worst: float  # the largest error of any one tensor, relative to its norm plus 1% of the total gradient norm
    where: str  # the name of that tensor

    @property
    def is_rounding(self) -> bool:
        """Whether the differences are small enough to be fp32 rounding error."""
        return self.loss <= TOLERANCE and self.worst <= TOLERANCE


def distance(got: LossAndGradients, want: LossAndGradients) -> Distance:
    """Measure how far `got` is from `want`. A missing gradient counts as zero, and NaN or inf as an infinite error."""
    zero, names = torch.zeros(()), sorted({*got.gradients, *want.gradients})
    wanted = [want.gradients.get(name, zero) for name in names]
    norms = torch.stack([x.double().norm() for x in wanted])
    errors = torch.stack(
        [(got.gradients.get(name, zero).double() - x).norm() for name, x in zip(names, wanted, strict=True)]
    )
    each = (errors / (norms + norms.norm() / 100)).nan_to_num(torch.inf, torch.inf)
    whole = (errors.norm() / norms.norm()).nan_to_num(torch.inf, torch.inf)
    return Distance(abs(got.loss - want.loss), whole.item(), each.max().item(), names[int(each.argmax())])
