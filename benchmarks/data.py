"""Packing against single rows, how preparing data grows, and refusing oversized rows. All but `turns` run commands."""

import gzip
import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise

import pyarrow
from pyarrow import parquet
from transformers import AutoTokenizer

from benchmarks.memory import Bench, run_command, run_parts
from benchmarks.run import write_rows
from longspan.dataset.encode import Encoder
from longspan.dataset.load import load_data
from longspan.dataset.row_format import RowFormat
from longspan.options.schema import SftOptions

MOST_PACKING_TIME, MOST_TIME_GROWTH, MOST_MEMORY_GROWTH = 1.1, 12, 1.5
MOST_REFUSAL_SECONDS, ADDRESS_SPACE = 10, 5 * 2**29
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def packing(bench: Bench) -> Iterator[str]:
    """The second of two steps, each of the same 16 rows of 1,024 tokens.

    Both recompute every layer. With a `--tile_size`, only rows of one tile would otherwise keep their graphs.
    """
    seconds, common = {}, "--tile_size 1024 --keep_layers 0 --offload none --max_length 16384 --max_steps 2"
    for name, more in (("one by one", "--gradient_accumulation_steps 16"), ("packed", "--packing true")):
        flags = bench.flags("bench", 1024, f"{common} {more}")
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


def turns(bench: Bench) -> Iterator[str]:
    """One conversation into an empty cache, in this process. The median of three."""
    tokenizer, seconds = AutoTokenizer.from_pretrained(TOKENIZER), []
    for count in (200, 2000, 20000):
        said = [{"role": ("user", "assistant")[x % 2], "content": f"This is message {x}."} for x in range(count)]
        (path := bench.scratch / "conversation.jsonl").write_text(json.dumps({"messages": said}))
        rounds = []
        for _ in range(3):
            with tempfile.TemporaryDirectory() as cache:
                options = SftOptions(dataset=[str(path)], dataset_cache_dir=cache)
                (encoder := Encoder(tokenizer, len(tokenizer), options)).identity()  # a cost of start-up
                start = time.perf_counter()
                load_data(RowFormat(options), encoder, quiet=True)
                rounds.append(time.perf_counter() - start)
        seconds.append(statistics.median(rounds))
        yield f"{count:,} messages: {seconds[-1]:.2f} s"
    growth = [later / earlier for earlier, later in pairwise(seconds)]
    yield f"Ten times the turns take {growth[0]:.1f} and {growth[1]:.1f} times as long."
    if max(growth) > MOST_TIME_GROWTH:
        yield f"Missed target: at most {MOST_TIME_GROWTH} times as long"


def oversized(bench: Bench) -> Iterator[str]:
    """`sft` on small files that hold huge rows, with 2.5 GiB of address space. The tiny row measures start-up."""
    folder, text = bench.scratch, "the tenant shall pay rent. "
    with gzip.open(folder / "one-row.jsonl.gz", "wt") as file:
        file.write(json.dumps({"text": text * (100 * 2**20 // len(text))}))
    rows = pyarrow.DictionaryArray.from_arrays([0] * 4000, [text * (2**20 // len(text))])
    parquet.write_table(pyarrow.table({"text": rows}), folder / "many-rows.parquet", store_schema=False)
    (folder / "start-up.txt").write_text(text * 100)
    yield "| File | Size (KiB) | Whole command (s) | Result |\n|---|--:|--:|---|"
    for name in ("start-up.txt", "one-row.jsonl.gz", "many-rows.parquet"):
        flags = f"--model {TOKENIZER} --max_length {8 if name.endswith('txt') else 8192} --dataset {folder / name}"
        flags += f" --dataset_cache_dir {folder / 'cache'} --output_dir {folder / 'refused'}"
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-m", "longspan", "sft", *flags.split()],
            capture_output=True,
            text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE)),
        )
        seconds, is_refused = time.perf_counter() - start, done.returncode == 2 and "over max_length" in done.stderr
        result = "refused" if is_refused else done.stderr.strip()[-200:]
        yield f"| {name} | {(folder / name).stat().st_size / 2**10:,.0f} | {seconds:.1f} | {result} |"
        if not is_refused or seconds > MOST_REFUSAL_SECONDS:
            yield f"Missed target: refused within {MOST_REFUSAL_SECONDS} s"


if __name__ == "__main__":
    sys.exit(run_parts({"packing": packing, "preparing": preparing, "turns": turns, "oversized": oversized}, __doc__))
