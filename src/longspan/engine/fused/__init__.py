"""Faster implementations of a layer's parts, with the same gradients. All of them are optional.

- `inplace_ops.py`: swaps them into a layer while it runs. Start here.
- `known_parts.py`: recognises the modules that can be replaced.
- `lora.py`: LoRA as one autograd function.
- `liger.py`, `fla.py`: call the Triton kernels of Liger and of flash-linear-attention (FLA).
- `experts.py`: a mixture's experts. `routes.py` has their matmuls, plain or on the kernels in `routes_triton.py`.
- `liger_check.py`, `fla_check.py`, `experts_check.py`, `sparse_check.py`: test each kind of kernel against plain
  PyTorch before it is used. The kernels of sparse attention are in the package `attention`.
- `checking.py`: helpers for those tests.
"""
