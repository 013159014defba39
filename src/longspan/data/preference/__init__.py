"""Data for `rlhf`: a chosen and a rejected reply, or for KTO one reply with a verdict.

`read.py` reads such a record through the usual layouts, `encode.py` makes its rows, and `judged.py` has what KTO
needs of a whole data set.
"""
