"""Several ranks on one job: how they start, what they exchange, and how they end together."""

from longspan.parallel.multihead import UlyssesMultiheadAttention

__all__ = ["UlyssesMultiheadAttention"]
