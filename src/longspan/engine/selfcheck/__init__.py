"""A family that the tests do not cover must first match its own stock gradients, on a tiny copy.

Start at `parity.py`. `tiny_config.py` shrinks the model, and `grad_diff.py` measures the difference. `padding.py`
finds what the family makes of hidden tokens.
"""
