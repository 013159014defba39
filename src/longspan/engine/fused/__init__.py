"""Faster forms of a layer's parts, with the same gradients. The engine is exact without any of them.

Start at `inplace_ops.py`, which puts them into a layer for one stage. `known_parts.py` tells which parts they apply to.
`lora.py` is LoRA as one autograd function. `liger.py` and `fla.py` call the Triton kernels of Liger and of
flash-linear-attention, once `liger_check.py` and `fla_check.py` have passed them. `checking.py` has what both use.
"""
