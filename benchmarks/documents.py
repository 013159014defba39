"""How the token cache and the time to prepare data grow with a document's questions, and with the number of PDFs."""

import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.data import TOKENIZER
from benchmarks.memory import Bench, run_command, run_parts
from examples.contracts import invent, write_markdown, write_pdf
from longspan.dataset.encode import Encoder
from longspan.dataset.load import load_data
from longspan.dataset.row_format import RowFormat
from longspan.options.schema import SftOptions

MOST_CACHE_GROWTH, MOST_TIME_GROWTH, MOST_PDF_GROWTH = 2, 3, 12
TOKENS = 16000


def run_data(dataset: Path) -> tuple[float, int, int]:
    """Run `longspan data` on an empty cache, and return its seconds, its peak memory and the cache's bytes."""
    with tempfile.TemporaryDirectory() as cache:
        flags = f"--model {TOKENIZER} --max_length 20000 --rope_scaling yarn --dataset_cache_dir {cache}"
        start = time.perf_counter()
        peak = run_command("data", *flags.split(), "--dataset", str(dataset))
        return time.perf_counter() - start, peak, sum(x.stat().st_size for x in Path(cache).rglob("*") if x.is_file())


def questions(bench: Bench) -> Iterator[str]:
    """Questions about one document of 16,000 tokens. Times are the median of three."""
    tokenizer, draw, text = AutoTokenizer.from_pretrained(TOKENIZER), random.Random(0), ""
    for number in range(100):
        write_markdown(invent(number)[0], path := bench.scratch / "contract.md")
        text += path.read_text()
    document = tokenizer.decode(tokenizer(text, verbose=False).input_ids[:TOKENS])
    yield (
        "| Questions | File (KiB) | Cache (KiB) | `longspan data` (s) | Of that, loading the rows (s) |\n"
        + "|--:" * 5
        + "|"
    )
    found = []
    for count in (200, 2000):
        pairs = [(number, *draw.choice(invent(number)[1])) for number in range(count)]
        qas = [{"question": f"In agreement {number}: {asked}", "answer": answer} for number, asked, answer in pairs]
        (path := bench.scratch / "questions.jsonl").write_text(json.dumps({"document": document, "qas": qas}))
        runs, loads = [run_data(path) for _ in range(3)], []
        for _ in range(3):
            with tempfile.TemporaryDirectory() as cache:
                options, start = SftOptions(dataset=[str(path)], dataset_cache_dir=cache), time.perf_counter()
                load_data(RowFormat(options), Encoder(tokenizer, len(tokenizer), options), quiet=True)
                loads.append(time.perf_counter() - start)
        found.append((size := runs[0][2], seconds := statistics.median(x[0] for x in runs), statistics.median(loads)))
        sizes = f"{path.stat().st_size / 2**10:.0f} | {size / 2**10:.0f}"
        yield f"| {count:,} | {sizes} | {seconds:.1f} | {found[-1][2]:.2f} |"
    larger, slower, loading = (many / few for few, many in zip(*found, strict=True))
    yield f"\nTen times the questions take {larger:.2f} times the cache."
    yield f"The command takes {slower:.2f} times as long, and loading the rows {loading:.1f} times."
    if larger > MOST_CACHE_GROWTH or slower > MOST_TIME_GROWTH:
        yield f"Missed target: at most {MOST_CACHE_GROWTH} times the cache and {MOST_TIME_GROWTH} times as long"


def pdfs(bench: Bench) -> Iterator[str]:
    """PDFs of about 2,700 tokens, with one question each. One PDF measures start-up."""
    blocks, seconds = [block for number in range(16) for block in invent(number)[0]], []
    write_pdf(blocks, first := bench.scratch / "first.pdf")
    yield "| PDFs | `longspan data` (s) | Peak (MiB) |\n|--:|--:|--:|"
    for count in (1, 100, 1000):
        for number in range(count):  # a comment makes each file's content differ, so that each is converted
            (bench.scratch / f"{number}.pdf").write_bytes(first.read_bytes() + b"%% %d\n" % number)
        rows = "".join(f"{number}.pdf,Who is the supplier?,Oak Books Ltd\n" for number in range(count))
        (path := bench.scratch / "questions.csv").write_text(f"file,question,answer\n{rows}")
        taken, peak, _ = run_data(path)
        seconds.append(taken)
        yield f"| {count:,} | {taken:.1f} | {peak / 2**20:,.0f} |"
    growth = (seconds[2] - seconds[0]) / (seconds[1] - seconds[0])
    yield f"\nTen times the PDFs take {growth:.1f} times as long beyond start-up."
    if growth > MOST_PDF_GROWTH:
        yield f"Missed target: at most {MOST_PDF_GROWTH} times as long"


if __name__ == "__main__":
    sys.exit(run_parts({"questions": questions, "pdfs": pdfs}, __doc__))
