"""Dynamic loss scaling for fp16.

PyTorch's GradScaler looks only at one rank's gradients, so ranks with different shards would get different scales.
"""

from dataclasses import dataclass

_STEADY_STEPS = 2000
_LEAST = 2**-4


@dataclass
class LossScale:
    is_on: bool
    factor: float = 1.0
    steady: int = 0  # steps since `factor` last changed

    @classmethod
    def start(cls, is_on: bool) -> "LossScale":
        return cls(is_on, 2.0**16 if is_on else 1.0)

    @property
    def can_retry(self) -> bool:
        return self.is_on and self.factor >= _LEAST

    def update(self, is_finite: bool) -> None:
        """Double the scale after 2,000 steps without an overflow, and quarter it after an overflow.

        The scale falls fast because a step that overflows is repeated, which is costly on long rows.
        """
        self.steady = (self.steady + 1) % _STEADY_STEPS if is_finite else 0
        if self.is_on and not self.steady:
            self.factor *= 2 if is_finite else 0.25
