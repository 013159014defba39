"""Faster implementations of a layer's parts, with the same gradients. All of them are optional.

- `inplace_ops.py`: swaps them into a layer while it runs. Start here.
- `known_parts.py`: recognises the modules that can be replaced.
- `lora.py`: LoRA as one autograd function.
- `liger.py`, `fla.py`: call the Triton kernels of Liger and of flash-linear-attention (FLA).
- `liger_check.py`, `fla_check.py`: test those kernels against plain PyTorch before they are used.
- `checking.py`: helpers for both tests.
"""
