"""What a real model learns under the defaults that no gradient can check: rows per step, `rlhf`'s rate, row order.

Every run trains SmolLM2-135M-Instruct on generated rows, with the defaults except for the one that is compared.
"""

import contextlib
import io
import json
import random
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import longspan
from benchmarks.memory import Bench, run_parts
from examples.logs import PLACES, THINGS, make_record

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_ASKED = 30  # rows of a set that are asked after training
# By the number of rows: the rows in a step, and the epochs.
STEPS = {
    10: ((1, 10), (1, 3), (2, 3), (16, 3)),
    50: ((1, 3), (2, 3), (4, 3), (16, 3)),
    200: ((1, 3), (4, 3), (16, 3)),
}
RATES = [  # the objective, the pairs, the learning rate
    *(("dpo", count, rate) for count in (10, 50, 200) for rate in (1e-5, 1e-4)),
    *((objective, 50, 1e-4) for objective in ("kto", "orpo", "simpo", "cpo")),
]

Record = dict[str, Any]


def fact(draw: random.Random) -> Record:
    """A question whose answer can only be remembered."""
    question = f"Where is the {draw.choice(THINGS)} of flat {draw.randint(10, 999)} kept?"
    right, wrong = draw.sample(PLACES, 2)
    return {"question": question, "answer": f"In the {right}.", "rejected": f"In the {wrong}."}


def reading(draw: random.Random) -> Record:
    """A question whose answer follows from the two sentences before it."""
    things, (first, last) = draw.sample(THINGS, 2), draw.sample(PLACES, 2)
    moves = draw.sample([(things[0], first, last), (things[1], *draw.sample(PLACES, 2))], 2)
    told = " ".join(f"The {thing} went from the {old} to the {new}." for thing, old, new in moves)
    question = f"{told} Where was the {things[0]} at first?"
    return {"question": question, "answer": f"It was in the {first}.", "rejected": f"It was in the {last}."}


def rows_of(count: int) -> tuple[list[Record], list[Record]]:
    """Training rows of both kinds in turn, and held-out ones of the kind that can be learned from others."""
    draw = random.Random(0)
    held_out = [reading(draw) for _ in range(MOST_ASKED)]
    return [(reading if number % 2 else fact)(draw) for number in range(count)], held_out


def answered(rows: list[Record]) -> list[Record]:
    return [{"question": row["question"], "answer": row["answer"]} for row in rows]


def quietly(bench: Bench, command: Any, **options: Any) -> Any:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        folder = tempfile.mkdtemp(dir=bench.scratch)
        return command(**options, output_dir=folder, dataset_cache_dir=bench.scratch / "cache")


def log_of(run: Any) -> list[Record]:
    return list(map(json.loads, (run.output_dir / "logging.jsonl").read_text().splitlines()))


def small_sets(bench: Bench) -> Iterator[str]:
    yield "| Rows | Rows a step | Epochs | Updates | Own rows right | Held-out rows right | Held-out loss |"
    yield "|--:|--:|--:|--:|--:|--:|--:|"
    for count, steps in STEPS.items():
        rows, held_out = map(answered, rows_of(count))
        for size, epochs in steps:
            options = {"gradient_accumulation_steps": size, "num_train_epochs": epochs}
            run = quietly(bench, longspan.sft, model=MODEL, dataset=rows, **options)
            asking = {"adapters": run.checkpoint, "tasks": ["loss", "answers"], "max_new_tokens": 10}
            own, new = (
                quietly(bench, longspan.evaluate, val_dataset=x[:MOST_ASKED], **asking) for x in (rows, held_out)
            )
            right = " | ".join(f"{each['answers']['exact_match']:.0%}" for each in (own, new))
            yield f"| {count} | {size} | {epochs} | {log_of(run)[-1]['global_step']} | {right} | {new['loss']:.3f} |"


def preference_rates(bench: Bench) -> Iterator[str]:
    """Preference tuning after a short `sft`, as it is used."""
    yield "| Objective | Pairs | Learning rate | Updates | Held-out answers right |\n|---|--:|--:|--:|--:|"
    draw = random.Random(1)
    first = answered([each(draw) for _ in range(10) for each in (fact, reading)])
    start = quietly(bench, longspan.sft, model=MODEL, dataset=first, num_train_epochs=3).checkpoint
    asking = {"val_dataset": answered(rows_of(0)[1]), "tasks": ["answers"], "max_new_tokens": 10}

    def answers_right(checkpoint: Any) -> str:
        return f"{quietly(bench, longspan.evaluate, adapters=checkpoint, **asking)['answers']['exact_match']:.0%}"

    yield f"| none | | | | {answers_right(start)} |"
    for objective, count, rate in RATES:
        options = {"adapters": start, "rlhf_type": objective, "learning_rate": rate}
        run = quietly(bench, longspan.rlhf, dataset=rows_of(count)[0], **options)
        updates = log_of(run)[-1]["global_step"]
        yield f"| {objective} | {count} | {rate:g} | {updates} | {answers_right(run.checkpoint)} |"


def row_order(bench: Bench) -> Iterator[str]:
    """One epoch in each order, and then as many shuffled steps as take the grouped epoch's time."""
    yield "| Order | Updates | Tokens computed | Training (s) | Held-out loss |\n|---|--:|--:|--:|--:|"
    draw = random.Random(0)
    rows, held_out = ([make_record(draw) for _ in range(count)] for count in (40, 16))
    options = {"model": MODEL, "dataset": rows, "val_dataset": held_out, "gradient_accumulation_steps": 16}
    seconds: list[float] = []

    def line(name: str, **more: Any) -> str:
        *steps, last = log_of(quietly(bench, longspan.sft, logging_steps=1, **options | more))
        seconds.append(sum(step["step_time"] for step in steps))
        share = sum(step["computed_share"] for step in steps) / len(steps)
        return f"| {name} | {len(steps)} | {share:.0%} | {seconds[-1]:.0f} | {last['eval_loss']:.3f} |"

    yield line("grouped", group_by_prefix=True, num_train_epochs=1)
    yield line("shuffled, the same rows", group_by_prefix=False, num_train_epochs=1)
    yield line("shuffled, the same time", group_by_prefix=False, num_train_epochs=seconds[0] / seconds[1])


if __name__ == "__main__":
    sys.exit(run_parts({"small": small_sets, "rates": preference_rates, "order": row_order}, __doc__))
