"""Offloading and planning: measure the real commands on a CPU, and trace the engine for a GPU."""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from benchmarks.run import HERE, WARM_UP_TOKENS, save_random_model, write_rows
from benchmarks.traces import desktops, traces

MOST_GROWTH, MOST_SLOWDOWN, MOST_PLAN_ERROR = 4096, 1.1, 0.15
COMMON = "--num_train_epochs 1 --gradient_accumulation_steps 1 --dataset_shuffle false --logging_steps 1"
# Changes to the bench shape.
SHAPES: dict[str, dict[str, Any]] = {
    "bench": {},
    "one layer": {"num_hidden_layers": 1},
    "deep": {"num_hidden_layers": 24, "hidden_size": 256, "intermediate_size": 704, "vocab_size": 8000},
    "shallow": {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 1024, "vocab_size": 1000},
    "windowed": {"model_type": "mistral", "sliding_window": 1024},
    "hybrid": {"model_type": "qwen3_5_text", "head_dim": 64, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
    | {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
    "sparse": {"model_type": "qwen4_text", "num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 704}
    | {"vocab_size": 8000, "num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 64, "hc_lowrank": 32}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
    | {"indexer_head_dim": 64, "indexer_budget": 512},
    "28 layers": {"num_hidden_layers": 28, "hidden_size": 256, "intermediate_size": 704, "vocab_size": 8000},
    "tall": {"num_hidden_layers": 40},
    "weightless": {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "vocab_size": 64},
    "wide": {"num_hidden_layers": 2, "hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12}
    | {"vocab_size": 49152, "tie_word_embeddings": True},
}
PLANNED = [
    ("bench", 512, ""),
    ("bench", 6144, "--offload none"),
    ("bench", 4096, "--offload disk --stream_kv true --tile_size 256"),
    ("bench", 4096, "--tile_size 4096 --lora_rank 64"),
    ("bench", 2048, "--tuner_type full"),
    ("bench", 2048, "--tuner_type full --optim adamw_8bit --offload disk"),
    ("bench", 2048, "--tuner_type full --use_galore true"),
    ("bench", 2048, "--engine stock"),
    ("bench", 4096, "--sequence_parallel_size 2"),
    ("deep", 4096, "--offload none"),
    ("deep", 4096, "--device_memory 800MiB"),
    ("wide", 1024, ""),
    ("wide", 1024, "--tuner_type qlora"),
]


class Run(NamedTuple):
    seconds: float  # of the last step
    peak: int  # resident bytes of the largest process, from its start to its end


class Bench:
    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch

    def model(self, shape: str) -> Path:
        if not (model := self.scratch / shape).exists():
            model.mkdir()
            config = json.loads((HERE / "shapes/bench/config.json").read_text()) | SHAPES[shape]
            (model / "config.json").write_text(json.dumps(config))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                pool.submit(save_random_model, model, "float32", "cpu", model).result()
        return model

    def flags(self, shape: str, length: int, more: str, warm_up: int = WARM_UP_TOKENS) -> list[str]:
        """For a step of `warm_up` tokens, after which the optimizer has its state, and one of `length`."""
        model, rows = self.model(shape), self.scratch / "rows.jsonl"
        write_rows(rows, [warm_up, length], json.loads((model / "config.json").read_text())["vocab_size"])
        return [
            "--model",
            str(model),
            "--dataset",
            str(rows),
            "--dataset_cache_dir",
            str(self.scratch),
            *COMMON.split(),
            *more.split(),
        ]

    def variables(self, **values: str) -> AbstractContextManager[Any]:
        return mock.patch.dict(os.environ, values)

    def sft(self, shape: str, length: int, more: str) -> Run:
        return self.run(self.flags(shape, length, more))

    def run(self, flags: list[str]) -> Run:
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            peak = run_command("sft", *flags, "--output_dir", folder, "--add_version", "false")
            last = json.loads(Path(folder, "logging.jsonl").read_text().splitlines()[-1])
        return Run(last["step_time"], peak)

    def plan(self, shape: str, length: int, more: str) -> dict[str, Any]:
        run_command("plan", *self.flags(shape, length, more), "--json", str(self.scratch / "plan.json"))
        return json.loads((self.scratch / "plan.json").read_text())


def growth(bench: Bench) -> Iterator[str]:
    yield "| Tokens | `--offload` | Step (s) | Peak (MiB) |\n|--:|---|--:|--:|"
    runs, (short, long) = {}, (3072, 30720)
    for length in (short, long):
        for offload in ("none", "disk"):
            run = runs[length, offload] = bench.sft(
                "bench", length, f"--tile_size 1024 --lora_dropout 0 --offload {offload}"
            )
            yield f"| {length:,} | {offload} | {run.seconds:.1f} | {run.peak / 2**20:,.0f} |"
    grown = {x: (runs[long, x].peak - runs[short, x].peak) / (long - short) for x in ("none", "disk")}
    slowdown = runs[long, "disk"].seconds / runs[long, "none"].seconds
    yield f"\nGrowth per token: {grown['disk'] / 1024:.1f} KiB on disk, {grown['none'] / 1024:.1f} KiB in memory."
    yield f"The long step on disk takes {slowdown:.2f} times as long."
    if grown["disk"] > MOST_GROWTH or slowdown > MOST_SLOWDOWN:
        yield f"Missed target: at most {MOST_GROWTH} bytes a token and {MOST_SLOWDOWN} times as long"


def long_row(bench: Bench) -> Iterator[str]:
    run = bench.sft("one layer", 131072, "--tile_size 1024 --lora_dropout 0 --offload disk --stream_kv true")
    yield f"One layer at 131,072 tokens: {run.seconds:.0f} s, {run.peak / 2**20:,.0f} MiB."


def inputs(bench: Bench) -> Iterator[str]:
    yield "| Flags | Step (s) | Peak (MiB) | Growth (KiB a token) |\n|---|--:|--:|--:|"
    grown, (short, long) = [], (1024, 5120)
    for flags in ("--keep_attention true", "--keep_attention false", "--keep_inputs 7"):
        runs = [bench.sft("28 layers", x, f"--tile_size 512 --offload none {flags}") for x in (short, long)]
        grown.append((runs[1].peak - runs[0].peak) / (long - short))
        yield f"| `{flags}` | {runs[1].seconds:.1f} | {runs[1].peak / 2**20:,.0f} | {grown[-1] / 1024:.1f} |"
    if grown[-1] > grown[0] / 3:
        yield "Missed target: a third of the growth"


def plans(bench: Bench) -> Iterator[str]:
    yield "| Shape | Tokens | Flags | Planned (MiB) | Measured (MiB) | Error |\n|---|--:|---|--:|--:|--:|"
    errors = []
    for shape, length, more in PLANNED:
        planned, peak = bench.plan(shape, length, more)["device_gib"] * 2**30, bench.sft(shape, length, more).peak
        errors.append(planned / peak - 1)
        sizes = f"{planned / 2**20:,.0f} | {peak / 2**20:,.0f}"
        yield f"| {shape} | {length:,} | {f'`{more}`' if more else ''} | {sizes} | {errors[-1]:+.0%} |"
    if max(map(abs, errors)) > MOST_PLAN_ERROR:
        yield f"Missed target: every plan within {MOST_PLAN_ERROR:.0%}"


def run_command(*words: str) -> int:
    """Returns the peak resident bytes."""
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.Popen([sys.executable, "-m", "longspan", *words], stdout=subprocess.DEVNULL, env=variables)
    peak = wait_for_peak(process)
    if process.returncode:
        raise SystemExit(f"longspan {' '.join(words)} failed")
    return peak


def wait_for_peak(process: subprocess.Popen[bytes]) -> int:
    """Its peak resident bytes, once it has ended."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def run_parts(parts: Mapping[str, Callable[[Bench], Iterator[str]]], description: str | None) -> int:
    """Print the lines of those that the command line asks for. Returns 1 if any has missed its target."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts), help="what to run (default: all)")
    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        for part in parser.parse_args().parts:
            for line in parts[part](Bench(Path(scratch))):
                print(line, flush=True)
                missed |= line.startswith("Missed target")
            print()
    return int(missed)


if __name__ == "__main__":
    measured = {"growth": growth, "long": long_row, "inputs": inputs, "plans": plans}
    sys.exit(run_parts(measured | {"traces": lambda _: traces(), "desktops": lambda _: desktops()}, __doc__))
