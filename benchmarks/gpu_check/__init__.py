"""Checks longspan on this machine's GPU, and writes a report as it goes. It downloads nothing.

`__main__` runs each part in a process of its own, most telling first: `gradients`, `commands`, `memory`, `speed` and
`tests`. On the simulated GPU, or without one, the parts rehearse with a tiny model.
"""

PASSED, FAILED, INCOMPLETE = 0, 1, 3  # a part's exit status
