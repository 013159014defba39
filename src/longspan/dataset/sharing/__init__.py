"""Prefix sharing: rows with a common prefix run together, so that the prefix is computed once.

`calls.py` builds prefix trees from one step's rows and divides them among the data-parallel groups. `groups.py` finds
long shared prefixes in a whole data set, for `--group_by_prefix`. `saving.py` estimates how many tokens both will save.
`order.py` chooses the rows per step, the number of epochs and whether to group.
"""
