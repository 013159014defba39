"""How far one model's loss and gradients are from another's."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

TOLERANCE = 1e-4  # in fp32; about a hundred times what rounding gives


class LossAndGradients(NamedTuple):
    loss: float
    gradients: Mapping[str, Tensor]

    @classmethod
    def take(cls, loss: float, model: nn.Module) -> "LossAndGradients":
        """The gradients move out of the model, to the host."""
        found = {name: x.grad.cpu() for name, x in model.named_parameters() if x.grad is not None}
        model.zero_grad()
        return cls(loss, found)


class Distance(NamedTuple):
    loss: float  # absolute
    gradient: float  # of all together, relative
    worst: float  # of one tensor, relative to its own norm plus a hundredth of the whole
    where: str

    @property
    def is_rounding(self) -> bool:
        """In fp32."""
        return self.loss <= TOLERANCE and self.worst <= TOLERANCE


def distance(got: LossAndGradients, want: LossAndGradients) -> Distance:
    """A gradient that is absent counts as zero, and one that is not finite as infinitely far."""
    zero, names = torch.zeros(()), sorted({*got.gradients, *want.gradients})
    wanted = [want.gradients.get(name, zero) for name in names]
    norms = torch.stack([x.double().norm() for x in wanted])
    errors = torch.stack(
        [(got.gradients.get(name, zero).double() - x).norm() for name, x in zip(names, wanted, strict=True)]
    )
    each = (errors / (norms + norms.norm() / 100)).nan_to_num(torch.inf, torch.inf)
    whole = (errors.norm() / norms.norm()).nan_to_num(torch.inf, torch.inf)
    return Distance(abs(got.loss - want.loss), whole.item(), each.max().item(), names[int(each.argmax())])
