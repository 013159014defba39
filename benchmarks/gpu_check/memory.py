"""LoRA steps on rows of unequal lengths, planned for a 24 GiB card, with the allocator held to that much."""

import math

import torch

from benchmarks.gpu_check import FAILED, INCOMPLETE, PASSED, finish
from benchmarks.gpu_check.machine import DEVICE, IS_REAL
from benchmarks.gpu_check.model import idle_optimizer, prepared_as_by_sft, take_step
from longspan.sizing.report import describe_store
from longspan.utils.devices import GIB, unfragmented

CONTEXT_GIB = 0.75  # that CUDA takes besides the allocator's memory
CARD_GIB, LENGTHS = (24, [20011, 32768, 3001, 27001]) if IS_REAL else (CONTEXT_GIB + 0.03, [1500, 2048, 300])


def main() -> int:
    if DEVICE.type != "cuda":
        print("Only a GPU's allocator can be held to a limit.")
        return INCOMPLETE
    limit = (CARD_GIB - CONTEXT_GIB) * GIB
    torch.cuda.set_per_process_memory_fraction(min(limit / torch.cuda.get_device_properties(DEVICE).total_memory, 1.0))
    print(f"The allocator may reserve {limit / GIB:.2f} GiB.\n")
    print(
        "| Tokens | Settings | Step (s) | `plan` (GiB) | Allocated (GiB) | Reserved (GiB) |\n|--:|---|--:|--:|--:|--:|"
    )
    with unfragmented(DEVICE):
        model, estimator = prepared_as_by_sft(device_memory=f"{CARD_GIB}GiB")
        optimizer, passes = idle_optimizer(model), True
        for length in LENGTHS:
            planned, step = estimator.at(length), take_step(model, optimizer, length)
            sizes = planned.device, torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
            cells = [f"{step.seconds:.2f}" if step else "OUT OF MEMORY", *(f"{size / GIB:.3g}" for size in sizes)]
            print(f"| {length:,} | {describe_store(planned)} | {' | '.join(cells)} |")
            passes &= step is not None and math.isfinite(step.loss)
    return PASSED if passes else FAILED


if __name__ == "__main__":
    finish(main())
