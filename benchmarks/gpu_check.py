"""The CUDA tests, then a 7B model with random weights at three lengths, and a report. Nothing is downloaded.

Without a GPU it rehearses all of that on the CPU, with a small shape. Everything runs in this one process, so that the
model is built once and never written to a disk.
"""

import argparse
import gc
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

import longspan
from benchmarks.run import HERE, describe
from longspan.attention.select import Heads, choose_kernel
from longspan.devices import GIB, is_out_of_memory, peak_memory
from longspan.engine.anatomy import layers_of, sizes_of
from longspan.engine.prepare import engine_of
from longspan.models.blueprint import draw_up
from longspan.models.placement import choose_placement
from longspan.options.resolve import complete
from longspan.options.schema import SftOptions
from longspan.plan.estimate import Estimator
from longspan.plan.machine import survey

DEFAULTS = {
    "cuda": {"shape": "qwen2.5-7b", "lengths": [8192, 32768, 131072], "dtype": "bfloat16", "lora_rank": 64},
    "cpu": {"shape": "bench", "lengths": [256, 1024, 2048], "dtype": "float32", "lora_rank": 8},
}
# Dense bf16 TFLOP/s from the makers' data sheets. The first name that the card's contains counts.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "B200": 2250, "L40S": 362}
_ENGINE = ("precision", "exactness", "families", "offload", "memory", "reader", "waiting", "liger")
TESTS = ["tests/attention", *(f"tests/engine/test_{name}.py" for name in _ENGINE), "tests/train/test_quantised.py"]
TEST_SECONDS = 240
HEADS = "| Tokens | System | Step (s) | Tokens/s | Share of peak | Peak (GiB) | `plan` (GiB) | Loss |"


class Step(NamedTuple):
    seconds: float
    peak: int
    loss: float


def run_tests(device: str) -> tuple[bool, str]:
    chosen = "cuda or gpu or liger" if device == "cuda" else "cuda or gpu"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "not hub", "-k", chosen, *TESTS]
    try:
        done = subprocess.run(
            command, cwd=HERE.parent, capture_output=True, text=True, timeout=TEST_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        return False, f"The tests took more than {TEST_SECONDS} s."
    return not done.returncode, done.stdout[-6000:] if done.returncode else done.stdout.strip().splitlines()[-1]


def build(arguments: argparse.Namespace) -> Any:
    torch.manual_seed(0)
    with torch.device(arguments.device):
        config = AutoConfig.from_pretrained(HERE / "shapes" / arguments.shape)
        model = AutoModelForCausalLM.from_config(config, dtype=arguments.dtype, attn_implementation="sdpa")
    lora = LoraConfig(r=arguments.lora_rank, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    return get_peft_model(model, lora, autocast_adapter_dtype=False).train()


def stepper(model: Any) -> Callable[[int], Step | None]:
    """Its learning rate is 0, so that all systems have one loss. None stands for out of memory."""
    device, optimizer = model.device, torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 0.0)

    def step(length: int) -> Step | None:
        ids = torch.randint(model.config.vocab_size, (1, length), generator=torch.Generator().manual_seed(0)).to(device)
        optimizer.zero_grad()
        gc.collect()
        if device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        elif sys.platform == "linux":
            Path("/proc/self/clear_refs").write_text("5")  # which resets the resident peak
        start = time.perf_counter()
        try:
            (loss := model(input_ids=ids, labels=ids, use_cache=False).loss).backward()
            optimizer.step()
            value = loss.item()  # which waits for the device
        except Exception as error:
            if is_out_of_memory(error):
                return None
            raise
        return Step(time.perf_counter() - start, peak_memory(device), value)

    return step


def model_flops(model: Any, length: int) -> float:
    """That a LoRA step needs without any recomputation: frozen matrices forward and back, and causal attention."""
    lm, (heads, _, head, _) = model.get_base_model(), sizes_of(model.config)
    matrices = sum(x.numel() for x in layers_of(lm).parameters() if x.ndim == 2) + lm.lm_head.weight.numel()
    return 4 * matrices * length + 3.5 * 2 * length**2 * heads * head * len(layers_of(lm))


def estimator_for(arguments: argparse.Namespace) -> Estimator:
    """Before the model is built, while the device's memory is free."""
    flags = {"model": HERE / "shapes" / arguments.shape, "lora_rank": arguments.lora_rank, "lora_dropout": 0}
    options = complete(SftOptions.model_validate(flags | {"gradient_accumulation_steps": 1}), needs_data=False)
    blueprint = draw_up(options, choose_placement(arguments.dtype))
    return Estimator(blueprint, survey(blueprint.options, blueprint.placement.device, 1))


def measure(arguments: argparse.Namespace, peak_rate: float | None, say: Callable[[str], None]) -> bool:
    """Whether longspan ran every length, with the stock model's loss wherever that ran too."""
    estimator, model, losses = estimator_for(arguments), build(arguments), dict[tuple[str, int], float]()
    kernel = choose_kernel("auto", Heads(model.device, model.dtype, *sizes_of(model.config)[:3]))
    say(f"Kernel: {kernel.kernel.name} ({kernel.reason}).\n\n{HEADS}\n|--:|---|--:|--:|--:|--:|--:|--:|")
    step = stepper(model)
    for system in ("longspan", "stock"):
        if system == "longspan":
            engine = engine_of(longspan.prepare(model))
            engine.room, engine.planner = estimator.room, estimator.planner
        else:
            longspan.unprepare(model).gradient_checkpointing_enable({"use_reentrant": False})
        for length in arguments.lengths:
            planned = estimator.at(length).device if system == "longspan" else estimator.baseline(length)
            found = step(length)
            if found and length < max(arguments.lengths):  # the first step pays for plans and pinned memory
                found = step(length)
            cells = ["out of memory", "", "", "", f"{planned / GIB:.1f}", ""]
            if found:
                share = f"{model_flops(model, length) / found.seconds / peak_rate:.0%}" if peak_rate else "unknown"
                cells[:4] = f"{found.seconds:.2f}", f"{length / found.seconds:,.0f}", share, f"{found.peak / GIB:.1f}"
                cells[5], losses[system, length] = f"{found.loss:.4f}", found.loss
            say(f"| {length:,} | {system} | {' | '.join(cells)} |")
    ours = [(x, losses.get(("longspan", x), torch.nan)) for x in arguments.lengths]
    return all(abs(loss - losses.get(("stock", length), loss)) < 0.02 for length, loss in ours)


def main() -> int:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", nargs="+", type=int, help="tokens per row")
    parser.add_argument("--peak_tflops", type=float, help="the device's, if the card is not known here")
    parser.add_argument("--report", type=Path, default=Path("output/gpu-check.md"))
    parser.set_defaults(device=device, **DEFAULTS[device])
    arguments = parser.parse_args()
    setting, started = describe(arguments, peers=()), time.perf_counter()
    peak = arguments.peak_tflops or next((x for name, x in PEAKS.items() if name in setting["hardware"]), None)
    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    with arguments.report.open("w") as report:

        def say(text: str) -> None:
            for stream in (sys.stdout, report):
                print(text, file=stream, flush=True)

        say("# GPU check" if device == "cuda" else "# Rehearsal on a CPU: nothing here ran on a GPU")
        say(f"\nMeasured with {', '.join(f'{name} {value}' for name, value in setting.items() if value)}.\n")
        passed, summary = run_tests(device)
        say(f"```\n{summary}\n```\n")
        passed &= measure(arguments, peak and peak * 1e12, say)
        say(f"\n{'Passed' if passed else 'FAILED'}, in {time.perf_counter() - started:.0f} s.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
