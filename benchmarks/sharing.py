"""Questions on one document: as one tree, and row by row.

Rows that run apart are equal work, so a few are timed, and their median counts for each of them.
"""

import json
import random
import statistics
import sys
import tempfile
import timeit
from collections.abc import Iterator
from functools import partial

from benchmarks.memory import Bench, run_parts
from benchmarks.report import Measurement
from benchmarks.run import DEFAULTS, measure
from benchmarks.systems import SYSTEMS, Job
from benchmarks.traces import GIB, estimator_for
from longspan.batch.row import Row

QUESTION, TIMED_ROWS, ROUNDS = 32, 3, 5
HEADER = "| Shape | Document | Questions | System | Step (s) | Peak (MiB) | Time against sharing |\n"
HEADER += "|---|--:|--:|---|--:|--:|--:|"


def questions(document: int, count: int, own: int = QUESTION, seed: int = 0) -> list[dict[str, list[int]]]:
    """Every token of a question is labelled."""
    draw = random.Random(seed)
    text = draw.choices(range(1, 20000), k=document)
    asked = (draw.choices(range(1, 20000), k=own) for _ in range(count))
    return [{"input_ids": text + each, "labels": [-100] * document + each} for each in asked]


def timed(bench: Bench, shape: str, system: str, rows: list[dict[str, list[int]]], step: int) -> Measurement:
    """The first `step` rows are a warm-up."""
    (path := bench.scratch / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    usual = {name: value for name, value in DEFAULTS["cpu"].items() if name in Job.__dataclass_fields__}
    scratch = tempfile.mkdtemp(dir=bench.scratch)
    job = Job(system, str(bench.model(shape)), str(path), "cpu", scratch=scratch, rows_per_step=step, **usual)
    if (found := measure(job, max(map(len, rows[0].values())))).failure:
        raise RuntimeError(f"{system} failed: {found.failure}")
    return found


def compared(
    bench: Bench, shape: str, document: int, count: int, targets: dict[str, float], most_memory: float = float("inf")
) -> Iterator[str]:
    """`targets` has the least speed-up against each system."""
    rows, case = questions(document, count), f"| {shape} | {document:,} | {count}"
    tree = timed(bench, shape, "longspan-auto", rows * 2, count)
    yield f"{case} | longspan, defaults | {tree.seconds:,.1f} | {tree.peak_mib:,.0f} | |"
    for system, least in targets.items():
        apart = timed(bench, shape, system, rows[: 1 + TIMED_ROWS], 1)
        speed = (seconds := count * apart.seconds) / tree.seconds
        yield f"{case} | {SYSTEMS[system][0]} | {seconds:,.0f} | {apart.peak_mib:,.0f} | {speed:.1f}x |"
        if speed < least:
            yield f"Missed target: at least {least} times the speed of {system}"
        if tree.peak_mib > most_memory * apart.peak_mib:
            yield f"Missed target: at most {most_memory} times the memory of {system}"


def many(bench: Bench) -> Iterator[str]:
    yield HEADER
    yield from compared(bench, "bench", 16384, 64, {"longspan-apart": 45}, most_memory=1.25)


def peers(bench: Bench) -> Iterator[str]:
    yield HEADER
    yield from compared(bench, "bench", 8192, 16, {"alst": 12, "trl": 12})


def families(bench: Bench) -> Iterator[str]:
    yield HEADER
    for shape in ("windowed", "hybrid"):
        yield from compared(bench, shape, 8192, 16, {"longspan-apart": 10})


def unshared(bench: Bench) -> Iterator[str]:
    """Both settings make the same calls, so the search for a tree is all that differs. It is timed by itself too."""
    import numpy as np

    from longspan.batch.row import Row
    from longspan.dataset.sharing.calls import SharingRules, plan_calls

    rows = [questions(224, 1, seed=seed)[0] for seed in range(16 * 4)]
    rounds = [
        [timed(bench, "bench", system, rows, 16).seconds for system in ("longspan-auto", "longspan-apart")]
        for _ in range(ROUNDS)
    ]
    on, off = map(statistics.median, zip(*rounds, strict=True))
    step = [Row(*(np.array(column, np.int32) for column in row.values()), "") for row in rows[:16]]
    search = min(timeit.repeat(partial(plan_calls, step, 1, 1, SharingRules()), number=1))
    yield f"16 rows of 256 tokens that share nothing: {on:.2f} s, and {off:.2f} s with --share_prefix false."
    yield f"The search takes {search * 1000:.1f} ms. Rounds: {', '.join(f'{x / y:.3f}' for x, y in rounds)}."
    if on > 1.02 * off:
        yield "Missed target: within 2%"


def traced(_: Bench) -> Iterator[str]:
    """One layer and two are traced. The last layer does less than the others, which all do what the second adds."""
    import numpy as np

    from longspan.engine.planner.trace import trace
    from longspan.engine.token_batch import TokenBatch

    draw, estimator = np.random.default_rng(0), estimator_for({"tuner_type": "qlora"}, 24 * GIB)
    document, layers = (
        draw.integers(20000, size=2**20, dtype=np.int32),
        estimator.blueprint.source.text.num_hidden_layers,
    )
    flops = []
    yield "| Questions | Tokens computed | Device (GiB) | `plan` (GiB) | Host (GiB) | PFLOP |"
    yield "|--:|--:|--:|--:|--:|--:|"
    for count in (1, 100):
        ids = [np.append(document, draw.integers(20000, size=128, dtype=np.int32)) for _ in range(count)]
        labels = [np.where(np.arange(len(row)) < len(document), -100, row) for row in ids]
        rows = [Row(x, y, "") for x, y in zip(ids, labels, strict=True)]
        stream = TokenBatch.from_rows(rows, [0] * count).stream
        planned = estimator.at(len(stream))
        assert planned.choice
        last, two = (trace(estimator.spec, planned.choice.plan, len(stream), x, stream=stream) for x in (1, 2))
        flops.append(two.flops + (layers - 2) * (two.flops - last.flops))
        peak = estimator.weights.device + two.peak
        sizes = " | ".join(f"{size / GIB:,.1f}" for size in (peak, planned.device, planned.host))
        yield f"| {count} | {len(stream):,} | {sizes} | {flops[-1] / 1e15:,.1f} |"
        if peak > 24 * GIB or planned.shortage or not estimator.holds_tree(len(stream), len(ids[0])):
            yield "Missed target: fits 24 GiB"
    yield f"\nThe tree takes {flops[1] / flops[0]:.3f} times one row's arithmetic."
    if flops[1] > 1.05 * flops[0]:
        yield "Missed target: at most 1.05 times"


if __name__ == "__main__":
    parts = {"many": many, "peers": peers, "families": families, "unshared": unshared, "traced": traced}
    sys.exit(run_parts(parts, __doc__))
