"""Checks longspan on this machine's GPU, and writes a report as it goes. It downloads nothing.

`__main__` runs each part in a process of its own, most telling first. `gradients` has the parts `gradients`, `hybrid`
and `experts`, and `commands` has `commands` and `ranks`. On the simulated GPU, or without one, the parts rehearse with
tiny models.
"""

import os
import sys
from typing import NoReturn

PASSED, FAILED, INCOMPLETE, NOT_APPLICABLE = 0, 1, 3, 4  # a part's exit status


def finish(status: int) -> NoReturn:
    """End a part whose last work was a backward pass on the GPU.

    Autograd's device thread may still be waiting for the GIL, and Python's usual shutdown would then abort the process
    (pytorch/pytorch#38228), so that a part that passed would be reported as failed.
    """
    sys.stdout.flush()
    os._exit(status)
