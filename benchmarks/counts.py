"""What decides speed on a GPU and can be counted without one. Run it on the simulated GPU: `make benchmark-counts`."""

import sys

from benchmarks.blocks import blocks
from benchmarks.kernel_counts import experts, sparse
from benchmarks.launches import launches
from benchmarks.memory import run_parts
from benchmarks.traffic import traffic

if __name__ == "__main__":
    parts = {"launches": launches, "traffic": traffic, "blocks": blocks, "sparse": sparse, "experts": experts}
    sys.exit(run_parts({name: lambda _, part=part: part() for name, part in parts.items()}, __doc__))
