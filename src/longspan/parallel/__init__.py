"""Training on several ranks: which tensors the ranks exchange, and which part of each weight a rank holds.

- `ranks.py`: the collectives on one process group, and all-to-all and all-gather with gradients. Start here.
- `layout.py`: a rank's data-, sequence- and tensor-parallel groups.
- `grid.py`, `exchange.py`: sequence parallelism.
- `tensor.py`: tensor parallelism.
- `shards.py`: ZeRO-style sharding with FSDP2.
- `fsdp_hooks.py`: gathers a sharded layer once for all its tiles.
- `shard_spec.py`: which part of each parameter a rank holds.
- `multihead.py`: a sequence-parallel `nn.MultiheadAttention` for users' own models.
"""

from longspan.parallel.multihead import UlyssesMultiheadAttention

__all__ = ["UlyssesMultiheadAttention"]
