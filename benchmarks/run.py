"""Run longspan and its peers on the same rows, each in its own process, and write a table and a plot."""

import argparse
import json
import multiprocessing
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.report import Measurement, problems, write_report
from benchmarks.systems import SYSTEMS, Job, Step
from longspan.commands.cli import HUGE_PAGES

HERE = Path(__file__).parent
WARM_UP_TOKENS = 256
DEFAULTS = {
    "cpu": {
        "shape": "bench",
        "lengths": [4096, 16384],
        "dtype": "float32",
        "steps": 1,
        "lora_rank": 8,
        "tile_size": 1024,
        "alst_mlp_tile": 512,
        "alst_loss_tile": 512,
    },
    "cuda": {
        "shape": "qwen2.5-7b",
        "lengths": [8192, 32768],
        "dtype": "bfloat16",
        "steps": 3,
        "lora_rank": 64,
        "tile_size": 4096,
        "alst_mlp_tile": 4096,
        "alst_loss_tile": 2048,
    },
}


def make_parser(description: str, systems: Collection[str]) -> argparse.ArgumentParser:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--systems", nargs="+", choices=systems, default=list(systems), help="what to run")
    parser.add_argument("--shape", help="a name under benchmarks/shapes, or a folder with a config.json")
    parser.add_argument("--lengths", nargs="+", type=int, help="tokens per row")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="of the weights")
    parser.add_argument("--steps", type=int, help="timed steps per process, after one warm-up step")
    parser.add_argument("--rounds", type=int, default=1, help="run the systems in turn so often, and take the median")
    parser.add_argument("--labelled", type=float, default=1.0, help="the share of each row, at its end, with labels")
    parser.add_argument("--lora_rank", type=int, help="for every system")
    parser.add_argument("--tile_size", type=int, help="longspan's")
    parser.add_argument("--alst_mlp_tile", type=int, help="tokens per shard of ALST's MLP")
    parser.add_argument("--alst_loss_tile", type=int, help="tokens per shard of ALST's loss")
    parser.add_argument("--output_dir", type=Path, default=Path("output/benchmark"), help="for the results")
    parser.set_defaults(device=device, **DEFAULTS[device])
    return parser


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = make_parser(__doc__, SYSTEMS)
    ours = ["longspan-small", "longspan-8GiB"] if parser.get_default("device") == "cpu" else ["longspan-auto"]
    parser.set_defaults(systems=[*ours, "alst", "stock", "trl"])
    return parser.parse_args(words)


def save_random_model(shape: Path, dtype: str, device: str, folder: Path) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(shape), dtype=dtype).save_pretrained(folder)


def write_rows(path: Path, lengths: list[int], vocabulary: int, labelled: float = 1.0) -> None:
    """`labelled` is the share of each row, at its end, that has labels."""
    generator = torch.Generator().manual_seed(0)
    rows = (torch.randint(1, vocabulary, (length,), generator=generator).tolist() for length in lengths)
    masked = ((row, round(len(row) * (1 - labelled))) for row in rows)
    path.write_text("".join(json.dumps({"input_ids": x, "labels": [-100] * n + x[n:]}) + "\n" for x, n in masked))


def jobs(arguments: argparse.Namespace, warm_up: int | None = None) -> Iterator[tuple[Job, int]]:
    """A job for each length, round and system, with that length. Its files last until the next one is asked for.

    The first row is as long as the others, unless `warm_up` gives its tokens.
    """
    shape = Path(arguments.shape) if Path(arguments.shape).is_dir() else HERE / "shapes" / arguments.shape
    vocabulary = json.loads((shape / "config.json").read_text())["vocab_size"]
    shared = {name: value for name, value in vars(arguments).items() if name in Job.__dataclass_fields__}
    with tempfile.TemporaryDirectory() as scratch:
        model, rows = Path(scratch, "model"), Path(scratch, "rows.jsonl")
        # In a process of its own, so that this one holds no memory while the others are measured.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(save_random_model, shape, arguments.dtype, arguments.device, model).result()
        for length in arguments.lengths:
            write_rows(rows, [warm_up or length] + [length] * arguments.steps, vocabulary, arguments.labelled)
            for turn, system in enumerate(arguments.systems * arguments.rounds):
                yield Job(system, str(model), str(rows), scratch=f"{scratch}/{turn}-{length}", **shared), length


def measure(job: Job, length: int) -> Measurement:
    path = Path(job.scratch).with_suffix(".json")
    job.save(path)
    command = [sys.executable, "-m", "benchmarks.systems", str(path)]
    variables = os.environ | {HUGE_PAGES: "1"}  # as the `longspan` command sets it before it imports torch
    process = subprocess.run(command, cwd=HERE.parent, env=variables, capture_output=True, text=True, check=False)
    if process.returncode:
        print(process.stderr[-2000:], file=sys.stderr)
        return Measurement(job.system, length, failure=f"exit status {process.returncode}")
    return summarise(job, length, [json.loads(path.with_suffix(".result").read_text())])


def summarise(job: Job, length: int, results: list[dict[str, Any]]) -> Measurement:
    """From each rank's result: the median step of the slowest rank, the largest peak, and the first timed loss."""
    for result in results:
        if "failure" in result:
            return Measurement(job.system, length, failure=result["failure"])
    ranks = [[Step(*step) for step in result["steps"]] for result in results]
    seconds = max(statistics.median(step.seconds for step in steps) for steps in ranks)
    peak_mib = max(result["peak_bytes"] for result in results) / 2**20
    shares = [step.comm_share for step in ranks[0] if step.comm_share is not None]
    comm_share = statistics.median(shares) if shares else None
    return Measurement(job.system, length, seconds, peak_mib, ranks[0][0].loss, comm_share=comm_share)


def medians(measurements: list[Measurement]) -> list[Measurement]:
    """One for each system and length, with its rounds' median time and largest peak. A failure stands for them all."""
    rounds = defaultdict(list)
    for each in measurements:
        rounds[each.system, each.length].append(each)
    return [next((x for x in same if x.failure), None) or _median(same) for same in rounds.values()]


def _median(rounds: list[Measurement]) -> Measurement:
    shares = [x.comm_share for x in rounds if x.comm_share is not None]
    return rounds[0]._replace(
        seconds=statistics.median(x.seconds for x in rounds),
        peak_mib=max(x.peak_mib for x in rounds),
        rounds=tuple(x.seconds for x in rounds),
        comm_share=statistics.median(shares) if shares else None,
    )


def describe(arguments: argparse.Namespace, peers: Collection[str] = ("deepspeed", "trl")) -> dict[str, Any]:
    """All that is needed to read the figures: settings, hardware and versions."""
    described = {name: value for name, value in vars(arguments).items() if name != "output_dir"}
    if arguments.device == "cuda":
        described["hardware"] = torch.cuda.get_device_name()
    else:
        cores = psutil.cpu_count(logical=False)
        described["hardware"] = f"{cores} {platform.machine()} cores ({torch.backends.cpu.get_cpu_capability()})"
    for package in ("torch", "transformers", "peft", *peers):
        try:
            described[package] = version(package)
        except PackageNotFoundError:
            described[package] = "not installed"
    return described


def main() -> int:
    arguments = parse_arguments()
    measurements = []
    for job, length in jobs(arguments):
        measurements.append(measure(job, length))
        print(measurements[-1], flush=True)
    measurements, setting = medians(measurements), describe(arguments)
    print(write_report(measurements, setting, arguments.output_dir))
    found = problems(measurements, setting)
    for problem in found:
        print(problem, file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
