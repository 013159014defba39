"""Causal attention computed block by block, on any device.

Tensors here have no batch: queries, keys and values are [tokens, heads, dim], log-sum-exp (LSE) is [tokens, heads].

Read `kernel.py` (one block), `plain.py` (the reference kernel) and `blockwise.py` (many blocks), which takes
shared prefixes from `ancestors.py`. `select.py` chooses among the fused kernels of `cpu.py`, `cuda.py` and
`round.py`, with `check.py`. `sparse.py` attends to selected keys.
"""
