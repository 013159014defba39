"""Packing against single rows, and how preparing data grows with its amount. Both measure the real commands."""

import json
import random
import sys
import tempfile
import time
from collections.abc import Iterator

from benchmarks.memory import Bench, run_command, run_parts
from benchmarks.run import write_rows

MOST_PACKING_TIME, MOST_TIME_GROWTH, MOST_MEMORY_GROWTH = 1.1, 12, 1.5
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def packing(bench: Bench) -> Iterator[str]:
    """The second of two steps, each of the same 16 rows of 1,024 tokens."""
    seconds = {}
    for name, more in (("one by one", "--gradient_accumulation_steps 16"), ("packed", "--packing true")):
        flags = bench.flags("bench", 1024, f"--tile_size 1024 --offload none --max_length 16384 --max_steps 2 {more}")
        write_rows(bench.scratch / "rows.jsonl", [1024] * 16, 1000)
        seconds[name] = bench.run(flags).seconds
        yield f"16 rows of 1,024 tokens, {name}: {seconds[name]:.1f} s"
    yield f"Packed rows take {(ratio := seconds['packed'] / seconds['one by one']):.2f} times as long."
    if ratio > MOST_PACKING_TIME:
        yield f"Missed target: at most {MOST_PACKING_TIME} times as long"


def preparing(bench: Bench) -> Iterator[str]:
    yield "| Rows | Tokens | Time (s) | Beyond start-up (s) | Peak (MiB) |\n|--:|--:|--:|--:|--:|"
    runs, draw = [], random.Random(0)
    words = "the tenant shall pay rent notice clause days premises landlord within of repair 90 written".split()  # noqa: SIM905
    for count in (1, 1, 2000, 20000):  # the first fetches the tokenizer, and the second measures start-up
        with (path := bench.scratch / "documents.jsonl").open("w") as file:
            for _ in range(count):
                record = {"context": " ".join(draw.choices(words, k=1000)), "question": "How long?", "answer": "90."}
                file.write(json.dumps(record) + "\n")
        result, start = bench.scratch / "data.json", time.perf_counter()
        with tempfile.TemporaryDirectory() as cache:
            more = "--dataset_cache_dir", cache, "--json", str(result)
            peak = run_command("data", "--model", TOKENIZER, "--dataset", str(path), *more)
            runs.append((seconds := time.perf_counter() - start, peak))
        if len(runs) > 1:
            tokens, beyond = json.loads(result.read_text())["tokens_read"], seconds - runs[1][0]
            yield f"| {count:,} | {tokens:,} | {seconds:.1f} | {beyond:.1f} | {peak / 2**20:,.0f} |"
    _, (start_up, _), (small, small_peak), (large, large_peak) = runs
    slower, larger = (large - start_up) / (small - start_up), large_peak / small_peak
    yield f"\nTen times the data takes {slower:.1f} times as long beyond start-up, and {larger:.2f} times the memory."
    if slower > MOST_TIME_GROWTH or larger > MOST_MEMORY_GROWTH:
        yield f"Missed target: at most {MOST_TIME_GROWTH} times as long and {MOST_MEMORY_GROWTH} times the memory"


if __name__ == "__main__":
    sys.exit(run_parts({"packing": packing, "preparing": preparing}, __doc__))
