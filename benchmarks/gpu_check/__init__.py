"""Checks longspan on this machine's GPU, and writes a report as it goes. It downloads nothing.

`__main__` runs each part in a process of its own, most telling first. `gradients` has the parts `gradients`, `hybrid`
and `experts`, and `commands` has `commands` and `ranks`. On the simulated GPU, or without one, the parts rehearse with
tiny models.
"""

PASSED, FAILED, INCOMPLETE, NOT_APPLICABLE = 0, 1, 3, 4  # a part's exit status
