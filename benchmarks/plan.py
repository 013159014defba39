"""`longspan plan` against the peak of the real `sft`, on runs that are drawn at random."""

import argparse
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.memory import wait_for_peak
from benchmarks.plan_shapes import WORDS_PER_WIDTH, save_model
from benchmarks.run import HERE, write_rows
from longspan.utils.devices import GIB
from tests.families import FEATURES

MOST_ERROR = 0.15
SHORT = 32  # tokens of the other rows
MOST_MEMORY = "4GiB"
COMMON = "--num_train_epochs 1 --dataset_shuffle false --logging_steps 1 --add_version false --report_to none"


class Device(NamedTuple):
    runs: int
    basis: str  # of its peak
    python: list[str]  # what starts a command on it
    dtype: str
    width: int
    parameters: dict[str, float]  # by tuner: full tuning holds four times as much for each
    tiers: tuple[str, ...]  # values of --offload. `auto` gets too little memory to do without offloading
    tiles: tuple[str, ...]


DEVICES = {
    "cpu": Device(
        runs=12,
        basis="Measured",
        python=[sys.executable],
        dtype="float32",
        width=1024,
        parameters={"lora": 180e6, "qlora": 180e6, "full": 80e6},
        tiers=("none", "auto", "disk"),
        tiles=("auto",),
    ),
    "simulated": Device(
        runs=6,
        basis="Simulated",
        python=[sys.executable, "-m", "tests.simulated_gpu", sys.executable],
        dtype="bfloat16",
        width=256,  # its peak has no Python in it to outweigh
        parameters={"lora": 10e6, "qlora": 10e6, "full": 10e6},
        tiers=("none", "auto", "cpu", "disk"),
        tiles=("auto", "512", "1024"),  # a GPU's own tile would hold any of these rows
    ),
}


class Draw(NamedTuple):
    family: str
    tuner: str
    length: int
    tier: str
    tile: str
    accumulation: int
    room: float  # for `auto`: how far its budget is from the least towards what would offload nothing


def draws(name: str, seed: int) -> Iterator[Draw]:
    device, generator = DEVICES[name], random.Random(f"{name} {seed}")
    while True:
        yield Draw(
            family=generator.choice(sorted(FEATURES)),
            tuner=generator.choice(sorted(device.parameters)),
            length=generator.randint(384, 2048),
            tier=generator.choice(device.tiers),
            tile=generator.choice(device.tiles),
            accumulation=generator.choice((1, 2)),
            room=generator.uniform(0.1, 0.9),
        )


def run(device: Device, *words: str) -> int:
    """Returns the process's peak resident bytes."""
    variables = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if device is DEVICES["cpu"] else {"SIMULATED_GPUS": "1"})
    with tempfile.TemporaryFile("w+") as log:
        command = [*device.python, "-m", "longspan", *words]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=variables, cwd=HERE.parent)
        peak = wait_for_peak(process)
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{log.read()[-3000:]}\nlongspan {' '.join(words)} failed")
    return peak


def plan(device: Device, flags: list[str], scratch: Path) -> dict[str, Any]:
    run(device, "plan", *flags, "--json", str(scratch / "plan.json"))
    return json.loads((scratch / "plan.json").read_text())


def flags_for(device: Device, draw: Draw, scratch: Path) -> list[str]:
    """For two steps. The long row comes last, when the optimizer has its state."""
    model, rows = scratch / "model", scratch / "rows.jsonl"
    # In a process of its own: the peak of one that this one starts is never below this one's.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        shape = draw.family, device.width, device.parameters[draw.tuner], device.dtype
        pool.submit(save_model, *shape, model).result()
    write_rows(rows, [SHORT] * (2 * draw.accumulation - 1) + [draw.length], WORDS_PER_WIDTH * device.width)
    flags = ["--model", str(model), "--dataset", str(rows), "--dataset_cache_dir", str(scratch), *COMMON.split()]
    flags += ["--output_dir", str(scratch / "run"), "--torch_dtype", device.dtype, "--tuner_type", draw.tuner]
    flags += ["--offload", draw.tier, "--tile_size", draw.tile, "--gradient_accumulation_steps", str(draw.accumulation)]
    if draw.tier != "auto":
        return [*flags, "--device_memory", MOST_MEMORY]
    roomy = plan(device, [*flags, "--device_memory", MOST_MEMORY, "--keep_layers", "0"], scratch)
    least, most = roomy["least_device_gib"], roomy["device_gib"] - roomy["device_parts_gib"].get("heap", 0)
    budget = roomy["least_device_memory_gib"] + draw.room * (most - least)
    return [*flags, "--device_memory", f"{budget:.3f}GiB"]


def compare(device: Device, draw: Draw) -> tuple[dict[str, Any], float]:
    """The plan, and the run's peak in GiB: of the process on a CPU, and of the tensors on a GPU."""
    with tempfile.TemporaryDirectory() as folder:
        flags = flags_for(device, draw, scratch := Path(folder))
        planned, resident = plan(device, flags, scratch), run(device, "sft", *flags)
        last = json.loads((scratch / "run/logging.jsonl").read_text().splitlines()[-1])
    return planned, resident / GIB if planned["device"] == "cpu" else last["memory_allocated"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=DEVICES, default=list(DEVICES), help="what to run (default: all)")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="of the draws (default: a new one)")
    parser.add_argument("--runs", type=int, help="on each device (default: 12 on the CPU, 6 on the simulated GPU)")
    arguments, missed = parser.parse_args(), False
    multiprocessing.set_forkserver_preload(["benchmarks.plan_shapes"])
    for name in arguments.parts:
        device, errors = DEVICES[name], []
        print(f"{name}, seed {arguments.seed}\n")
        print(f"| Family | Tuner | Tokens | `--offload` | Tile | Python | Planned | {device.basis} | Error |")
        print("|---|---|--:|---|--:|--:|--:|--:|--:|")
        for _, draw in zip(range(arguments.runs or device.runs), draws(name, arguments.seed), strict=False):
            planned, peak = compare(device, draw)
            errors.append(planned["device_gib"] / peak - 1)
            gib = planned["device_parts_gib"].get("process", 0), planned["device_gib"], peak
            cells = [draw.family, draw.tuner, f"{draw.length:,}", draw.tier, f"{planned['settings']['tile_size']:,}"]
            print(f"| {' | '.join([*cells, *(f'{1024 * x:,.0f}' for x in gib)])} | {errors[-1]:+.1%} |", flush=True)
        print(f"\nSizes are MiB. The errors are from {min(errors):+.1%} to {max(errors):+.1%}.\n")
        if max(map(abs, errors)) > MOST_ERROR:
            print(f"Missed target: every plan within {MOST_ERROR:.0%}\n")
            missed = True
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
