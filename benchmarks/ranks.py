"""Run longspan and its peers with each row shared among ranks, each with one thread or one GPU, and write a table."""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.launch import run_ranks
from benchmarks.rank_report import TARGET_LENGTH, make_table, missed_targets
from benchmarks.rank_systems import BASELINE, SYSTEMS
from benchmarks.report import Measurement, faults, write_results
from benchmarks.run import HERE, WARM_UP_TOKENS, describe, jobs, make_parser, medians, summarise
from benchmarks.systems import Job
from longspan.commands.cli import HUGE_PAGES

ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__, SYSTEMS)
    parser.add_argument("--ranks", type=int, default=2, help=f"for every system but {BASELINE!r}, which has one")
    parser.set_defaults(lengths=[TARGET_LENGTH], output_dir=Path("output/benchmark-ranks"))
    arguments = parser.parse_args()
    if arguments.ranks < 2:
        parser.error("--ranks must be at least 2")
    if any(length % arguments.ranks for length in [WARM_UP_TOKENS, *arguments.lengths]):
        parser.error(f"--ranks must divide --lengths and the warm-up's {WARM_UP_TOKENS} tokens, as DeepSpeed requires")
    if arguments.device == "cuda" and (gpus := torch.cuda.device_count()) < arguments.ranks:
        parser.error(
            f"--ranks {arguments.ranks} needs as many GPUs, not {gpus}; for the CPU, set CUDA_VISIBLE_DEVICES="
        )
    return arguments


def measure(job: Job, length: int) -> Measurement:
    folder = Path(f"{job.scratch}-job")
    folder.mkdir(exist_ok=True)
    job.save(folder / "job.json")
    command = [sys.executable, "-m", "benchmarks.rank_systems", str(folder / "job.json")]
    allocator = {HUGE_PAGES: "1"} if job.system.startswith("longspan") else {}  # as the command sets it
    failed = run_ranks(command, job.ranks, ONE_THREAD | allocator, cwd=HERE.parent, logs=folder)
    # A rank that is ended while it writes leaves an empty file.
    results = [json.loads(text) for path in sorted(folder.glob("*.result")) if (text := path.read_text())]
    if not failed or any("failure" in result for result in results):
        return summarise(job, length, results)
    # Every rank's, because the first to exit may only have lost the one that failed.
    for log in sorted(folder.glob("*.log")):
        print(f"Rank {log.stem}:\n{log.read_text(errors='replace')[-2000:]}", file=sys.stderr)
    failure = ", ".join(f"exit status {status} on rank {rank}" for rank, status in failed.items())
    return Measurement(job.system, length, failure=failure)


def main() -> int:
    arguments = parse_arguments()
    measurements = []
    for job, length in jobs(arguments, WARM_UP_TOKENS):
        measurements.append(measure(replace(job, ranks=1) if job.system == BASELINE else job, length))
        print(measurements[-1], flush=True)
    measurements = medians(measurements)
    setting = describe(arguments, peers=("deepspeed", "axolotl-ringmaster")) | {"threads_per_rank": 1}
    table = make_table(measurements, arguments.ranks)
    write_results(measurements, setting, table, arguments.output_dir)
    print(table)
    found = faults(measurements, setting) + missed_targets(measurements, setting)
    for problem in found:
        print(problem, file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
