"""A simulated GPU: `cuda` devices for a CPU build of PyTorch, so that CUDA branches run unchanged. See docs/gpu.md.

    python -m tests.simulated_gpu longspan sft --model M --dataset D

`__main__` compiles `device.cpp` and starts the command. In every process, `startup/sitecustomize.py` then installs
`ops`, `attention`, `runtime`, `nccl`, `liger` and `fla`. Tests change the card, and read what happened on it,
through `card`.
"""

import os

LIBRARY_VARIABLE = "SIMULATED_GPU_LIBRARY"


def is_simulated():
    return LIBRARY_VARIABLE in os.environ
