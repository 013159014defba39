"""Causal attention computed block by block, on any device.

Tensors here have no batch dimension. Queries, keys and values are [tokens, heads, dim]. The log-sum-exp of each query's
scores (LSE) is [tokens, heads].

- `kernel.py`: the interface of a kernel, which attends to one block of keys. Start here.
- `plain.py`: the reference kernel, in plain PyTorch.
- `blockwise.py`: attention over many blocks, forward and backward.
- `ancestors.py`: which keys a row sees when it shares a prefix with other rows.
- `cpu.py`, `cuda.py`: the fused kernels.
- `round.py`: limits cuDNN to a few block shapes.
- `select.py`: chooses a kernel, after testing and timing it with `check.py`.
- `sparse.py`: attention in which each query sees only selected keys.
- `sparse_fused.py`: the same on a GPU, with the kernels in `sparse_triton.py`.
"""
