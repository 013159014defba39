"""Faster forms of a layer's parts, with the same gradients. The engine is exact without any of them.

Start at `inplace_ops.py`, which puts them into a layer for one stage. `llama_match.py` tells which parts they apply to.
`lora.py` is LoRA as one autograd function. `liger.py` calls Liger's kernels, once `liger_check.py` has passed them.
"""
