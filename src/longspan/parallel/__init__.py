"""The maths of several ranks: what they exchange, and which part of each weight they hold.

Read `ranks.py` (the collectives), `all_to_all.py` (one of them under autograd) and `layout.py`. Sequence parallelism is
`grid.py` and `exchange.py`, and tensor parallelism is `tensor.py`. ZeRO is `shards.py`, with `fsdp_hooks.py` to gather
a layer once for all its tiles. `shard_spec.py` knows which rank holds what. `multihead.py` is a module for users' own
models.
"""

from longspan.parallel.multihead import UlyssesMultiheadAttention

__all__ = ["UlyssesMultiheadAttention"]
