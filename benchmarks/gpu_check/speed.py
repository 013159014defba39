"""LoRA steps with longspan's defaults, and with the stock model under checkpointing and Liger."""

import argparse
import math
import sys
from importlib.util import find_spec
from typing import Any

import longspan
from benchmarks.gpu_check import FAILED, INCOMPLETE, PASSED
from benchmarks.gpu_check.machine import DEVICE, IS_REAL, NAME
from benchmarks.gpu_check.model import Step, idle_optimizer, kernel_faults, prepared_as_by_sft, take_step
from longspan.engine.hf.structure import layers_of, sizes_of
from longspan.utils.cards import CARDS, find_card
from longspan.utils.devices import GIB, unfragmented

LENGTHS = [8192, 32768, 131072] if IS_REAL else [1024, 2048]
_ONE_STEP = 65536  # on a longer row, what the first step pays for plans and pinned memory is small


def model_flops(model: Any, length: int) -> float:
    """That a LoRA step needs without any recomputation: frozen matrices forward and back, and causal attention."""
    lm, (heads, _, head, _) = model.get_base_model(), sizes_of(model.config)
    matrices = sum(x.numel() for x in layers_of(lm).parameters() if x.ndim == 2) + lm.lm_head.weight.numel()
    return 4 * matrices * length + 3.5 * 2 * length**2 * heads * head * len(layers_of(lm))


def measure(model: Any, system: str, length: int, peak_tflops: float) -> Step | None:
    optimizer = idle_optimizer(model)
    step = take_step(model, optimizer, length)
    if step and length <= _ONE_STEP:
        step = take_step(model, optimizer, length)
    cells = ["out of memory", "", "", "", ""]
    if step:
        share = f"{model_flops(model, length) / step.seconds / peak_tflops / 1e12:.0%}" if peak_tflops else "unknown"
        cells = [f"{step.seconds:.2f}", f"{length / step.seconds:,.0f}", share, f"{step.peak / GIB:.3g}"]
        cells.append(f"{step.loss:.4f}")
    print(f"| {length:,} | {system} | {' | '.join(cells)} |")
    return step


def make_stock(model: Any) -> bool:
    """Returns whether it has Liger, which patches transformers for the rest of the process."""
    longspan.unprepare(model).gradient_checkpointing_enable({"use_reentrant": False})
    if DEVICE.type != "cuda" or not find_spec("liger_kernel"):
        return False
    from liger_kernel.transformers import apply_liger_kernel_to_qwen2

    apply_liger_kernel_to_qwen2(model=model.get_base_model())
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", nargs="*", type=int)
    parser.add_argument("--peak_tflops", type=float)
    arguments = parser.parse_args()
    lengths = arguments.lengths or LENGTHS
    peak = arguments.peak_tflops or (CARDS[card].half_tflops if (card := find_card(NAME)) else 0)
    print(
        "| Tokens | System | Step (s) | Tokens/s | Share of peak | Peak (GiB) | Loss |\n|--:|---|--:|--:|--:|--:|--:|"
    )
    with unfragmented(DEVICE), kernel_faults() as faults:
        model, _ = prepared_as_by_sft()
        ours = [measure(model, "longspan", length, peak) for length in lengths]
        has_liger = make_stock(model)
        theirs = [measure(model, "stock with Liger" if has_liger else "stock", length, peak) for length in lengths]
    print()
    passes = not faults and all(step and math.isfinite(step.loss) for step in ours)
    for length, own, other in zip(lengths, ours, theirs, strict=True):
        if own and other:
            difference = abs(own.loss - other.loss)
            print(f"- {length:,}: {other.seconds / own.seconds:.2f} times as fast; losses differ by {difference:.4f}.")
            passes &= difference < 0.02
        else:
            print(f"- {length:,}: not compared, because {'stock' if own else 'longspan'} ran out of memory.")
    return FAILED if not passes else PASSED if has_liger else INCOMPLETE


if __name__ == "__main__":
    sys.exit(main())
