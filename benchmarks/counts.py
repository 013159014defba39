"""What decides speed on a GPU and can be counted without one. Run it on the simulated GPU: `make benchmark-counts`."""

import sys

from benchmarks.blocks import blocks
from benchmarks.launches import launches
from benchmarks.memory import run_parts
from benchmarks.traffic import traffic

if __name__ == "__main__":
    sys.exit(
        run_parts(
            {"launches": lambda _: launches(), "traffic": lambda _: traffic(), "blocks": lambda _: blocks()}, __doc__
        )
    )
