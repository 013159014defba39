"""A family that the tests do not cover must first match its own stock gradients, on a tiny copy.

Start at `parity.py`. `small_copy.py` finds how far the model can be shrunk, by the rules of `sizes.py` and `depth.py`.
`tiny_config.py` builds the copy, and `grad_diff.py` measures the difference. `padding.py` finds what the family makes
of hidden tokens.
"""
