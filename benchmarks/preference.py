"""DPO on one long prompt with two replies, beside `sft` and TRL."""

import random
import sys
from collections.abc import Iterator

from benchmarks.memory import Bench, run_parts
from benchmarks.sharing import timed
from benchmarks.systems import DPO_SYSTEMS
from benchmarks.traces import GIB, estimator_for
from longspan.batch.row import Row

PROMPT, REPLY = 16384, 256
MOST_STEPS, LEAST_SPEED, MOST_MEMORY = 1.6, 4, 1 / 3


def pairs(count: int, prompt: int = PROMPT) -> list[dict[str, list[int]]]:
    """Token 0 ends a reply."""
    draw, sizes = random.Random(0), {"prompt_ids": prompt, "chosen_ids": REPLY - 1, "rejected_ids": REPLY - 1}
    return [
        {key: draw.choices(range(1, 20000), k=size) + [0] * (size < prompt) for key, size in sizes.items()}
        for _ in range(count)
    ]


def steps(bench: Bench) -> Iterator[str]:
    yield "| System | Step (s) | Peak (MiB) | Loss |\n|---|--:|--:|--:|"
    rows = pairs(2)
    single = [
        {"input_ids": x["prompt_ids"] + x["chosen_ids"], "labels": [-100] * PROMPT + x["chosen_ids"]} for x in rows
    ]
    sft, found = timed(bench, "bench", "longspan-auto", single, 1), {}
    yield f"| `longspan sft` on the chosen row | {sft.seconds:.1f} | {sft.peak_mib:,.0f} | |"
    for system, (label, _) in DPO_SYSTEMS.items():
        each = found[system] = timed(bench, "bench", system, rows, 1)
        yield f"| {label} | {each.seconds:.1f} | {each.peak_mib:,.0f} | {each.loss:.3f} |"
    theirs, met = found["trl-dpo"], False
    for system in ("longspan-dpo", "longspan-dpo-small"):
        ours = found[system]
        cost, speed, memory = ours.seconds / sft.seconds, theirs.seconds / ours.seconds, ours.peak_mib / theirs.peak_mib
        yield f"\n{system}: {cost:.2f} steps of sft; {speed:.2f} times TRL's speed, in {memory:.2f} of its memory."
        met |= cost <= MOST_STEPS and speed >= LEAST_SPEED and memory <= MOST_MEMORY
    if not met:
        yield f"Missed target: {MOST_STEPS} steps, {LEAST_SPEED} times the speed and {MOST_MEMORY:.2f} of the memory"


def trl_memory(bench: Bench) -> Iterator[str]:
    """A shorter prompt, on which TRL's own loss takes most of the memory."""
    rows = pairs(2, PROMPT // 4)
    stock, prepared = (timed(bench, "bench", system, rows, 1).peak_mib for system in ("trl-dpo", "trl-dpo-prepared"))
    yield f"On {PROMPT // 4:,} tokens TRL peaks at {stock:,.0f} MiB, and on a prepared model at {prepared:,.0f} MiB."
    if prepared > stock:
        yield "Missed target: no higher than stock TRL"


def traced(_: Bench) -> Iterator[str]:
    import numpy as np

    from longspan.engine.planner.trace import trace
    from longspan.engine.token_batch import TokenBatch

    draw, estimator = np.random.default_rng(0), estimator_for({"tuner_type": "qlora", "rlhf_type": "dpo"}, 24 * GIB)
    prompt = draw.integers(20000, size=2**20, dtype=np.int32)
    ids = [np.append(prompt, draw.integers(20000, size=REPLY, dtype=np.int32)) for _ in range(2)]
    rows = [Row(x, np.where(np.arange(len(x)) < len(prompt), -100, x), "") for x in ids]
    stream = TokenBatch.from_rows(rows, [0, 0]).stream
    planned = estimator.at(len(stream))
    assert planned.choice
    found = trace(estimator.spec, planned.choice.plan, len(stream), 2, stream=stream, logprobs=True)
    peak = estimator.weights.device + found.peak
    yield f"Traced: {peak / GIB:.1f} GiB. `plan`: {planned.device / GIB:.1f}, and {planned.host / GIB:.0f} on the host."
    if peak > 24 * GIB or planned.shortage:
        yield "Missed target: fits 24 GiB"


if __name__ == "__main__":
    sys.exit(run_parts({"steps": steps, "trl_memory": trl_memory, "traced": traced}, __doc__))
