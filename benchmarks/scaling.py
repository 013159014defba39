"""How step time and resources go with length, ranks and time, for the real command on a CPU."""

import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.memory import COMMON, Bench, run_parts
from benchmarks.run import write_rows

MOST_PER_TOKEN, MOST_GROWTH, MOST_DRIFT, LEAST_GAIN = 1.15, 1.03, 1.1, 1.7
ROUNDS = 3
STEPS, LENGTHS = 200, (40, 150, 300, 520, 700, 900, 1100, 1500, 1900, 2300)


def window(bench: Bench) -> Iterator[str]:
    yield "| Tokens | Step (s) | Per 1,000 tokens (s) |\n|--:|--:|--:|"
    rates = []
    for length in (4096, 8192, 16384, 32768):
        seconds = bench.sft("windowed", length, "--tile_size 1024 --lora_dropout 0").seconds
        rates.append(seconds / length)
        yield f"| {length:,} | {seconds:.1f} | {1000 * rates[-1]:.2f} |"
    if rates[-1] > MOST_PER_TOKEN * rates[0]:
        yield f"Missed target: the longest row takes at most {MOST_PER_TOKEN} times as long for each token"


def hybrid(bench: Bench) -> Iterator[str]:
    """With one thread for each rank. Two runs of one rank side by side show how much a second core can give here."""
    flags = bench.flags("hybrid", 8192, "--lora_dropout 0", warm_up=8192)
    yield "| Round | 1 rank (s) | 2 ranks (s) | Speed-up | Speed-up of two separate runs |\n|--:|--:|--:|--:|--:|"
    gains = []
    with bench.variables(OMP_NUM_THREADS="1"), ThreadPoolExecutor(2) as pool:
        for number in range(1, ROUNDS + 1):
            one, two = (bench.run([*flags, "--sequence_parallel_size", ranks]).seconds for ranks in "12")
            separate = sum(one / run.seconds for run in pool.map(bench.run, [flags, flags]))
            gains.append(one / two)
            yield f"| {number} | {one:.1f} | {two:.1f} | {gains[-1]:.2f}x | {separate:.2f}x |"
    if statistics.median(gains) < LEAST_GAIN:
        yield f"Missed target: 2 ranks are {LEAST_GAIN} times as fast as one"


def sparse(bench: Bench) -> Iterator[str]:
    """The stock model stops before a length at which four times its last peak would not fit."""
    yield "| Tokens | Step (s) | Peak (MiB) | Stock step (s) | Stock peak (MiB) |\n|--:|--:|--:|--:|--:|"
    peaks, stock_peak = [], 0
    for length in (4096, 8192, 16384, 32768):
        ours, theirs = bench.sft("sparse", length, "--tile_size 1024 --lora_dropout 0 --offload none"), "not run | "
        if 4 * stock_peak < psutil.virtual_memory().available:
            seconds, stock_peak = bench.sft("sparse", length, "--lora_dropout 0 --engine stock")
            theirs = f"{seconds:.1f} | {stock_peak / 2**20:,.0f}"
        peaks.append(ours.peak)
        yield f"| {length:,} | {ours.seconds:.1f} | {ours.peak / 2**20:,.0f} | {theirs} |"
    early, late = (peaks[2] - peaks[0]) / (16384 - 4096), (peaks[3] - peaks[2]) / 16384
    yield f"\nGrowth: {early / 1024:.1f} KiB a token up to 16,384 tokens, and {late / 1024:.1f} KiB from there."
    if late > MOST_PER_TOKEN * early:
        yield "Missed target: memory grows linearly"


def steady(bench: Bench) -> Iterator[str]:
    """Each quarter of the steps has the same lengths in another order. The store is on disk, so files are in use."""
    flags, quarter = bench.flags("shallow", 1, "--offload disk --tile_size 512 --save_steps 25"), STEPS // 4
    orders = (random.Random(seed).sample(LENGTHS, len(LENGTHS)) for seed in range(STEPS // len(LENGTHS)))
    write_rows(bench.scratch / "rows.jsonl", [length for order in orders for length in order], 1000)
    log, seen = bench.scratch / "run" / "logging.jsonl", list[tuple[int, int, int]]()
    command = [sys.executable, "-m", "longspan", "sft", *flags, *COMMON.split(), "--output_dir", str(log.parent)]
    with psutil.Popen([*command, "--add_version", "false"], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with process.oneshot():
                step = len(log.read_text().splitlines()) if log.exists() else 0
                if 0 < step < STEPS:
                    seen.append((step, process.memory_info().rss, process.num_fds()))
            time.sleep(0.1)
    times = [json.loads(line)["step_time"] for line in log.read_text().splitlines()]
    yield "| Steps | Mean step (s) | Most resident (MiB) | Most open files |\n|---|--:|--:|--:|"
    rows = []
    for start in range(0, STEPS, quarter):
        _, memory, files = map(max, zip(*(x for x in seen if start <= x[0] < start + quarter), strict=True))
        rows.append((statistics.fmean(times[start : start + quarter]), memory, files))
        yield f"| {start + 1} to {start + quarter} | {rows[-1][0]:.3f} | {memory / 2**20:,.0f} | {files} |"
    (seconds, memory, files), last = rows[0], rows[-1]
    if last[0] > MOST_DRIFT * seconds or last[1] > MOST_GROWTH * memory or last[2] > files + 2:  # a save may be caught
        yield "Missed target: no growth in step time, memory or open files"


if __name__ == "__main__":
    sys.exit(run_parts({"window": window, "hybrid": hybrid, "sparse": sparse, "steady": steady}, __doc__))
