"""Rows that begin alike are computed together.

`calls.py` makes trees of one step's rows, and deals them out. `groups.py` finds long common beginnings in a whole
data set, for `--group_by_prefix`. `saving.py` says beforehand what both will save, and `order.py` chooses a step's
size and whether to group.
"""
