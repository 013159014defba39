"""What the loop minimises.

`base.py` says what an objective is. `supervised.py` is that of `sft`, and `preference.py` has those of `rlhf`, whose
formulas are in `losses.py`. `scoring.py` scores rows without gradients, and `reference.py` does so once with the
reference model.
"""
