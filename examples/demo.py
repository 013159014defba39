"""Teach SmolLM2-135M-Instruct to follow things through a log in which they are moved about.

Each log has eight questions, and is computed once for all of them. The scores are on logs that it has not seen.
"""

import json
import random
import re
from pathlib import Path

from logs import PLACES, make_record, write_records

import longspan
from longspan import evaluate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path("output/demo")


def right_place(replies: list[dict]) -> float:
    """The share of replies whose first place is the right one, in whatever words."""
    found = (re.findall("|".join(PLACES), each["response"].lower())[:1] == each["answers"] for each in replies)
    return sum(found) / len(replies)


def main() -> None:
    rng = random.Random(0)
    train, held_out = ([make_record(rng) for _ in range(count)] for count in (48, 8))
    run = longspan.sft(
        model=MODEL,
        dataset=write_records(FOLDER / "train.jsonl", train),
        gradient_accumulation_steps=8,
        num_train_epochs=1,
        learning_rate=1e-3,
        logging_steps=4,
        output_dir=FOLDER,
    )
    scores = evaluate(
        adapters=run.checkpoint,
        compare="base",
        val_dataset=write_records(FOLDER / "held_out.jsonl", held_out),
        tasks="answers",
        max_new_tokens=12,
        output_dir=run.output_dir / "eval",
    )
    before, after = scores["compared"]["answers"]["replies"], scores["answers"]["replies"]
    last = json.loads((run.output_dir / "logging.jsonl").read_text().splitlines()[-1])
    print(
        f"\nTraining computed {last['computed_share']:.0%} of the rows' tokens, in {last['memory_allocated']:.1f} GiB."
    )
    print(f"The right place, for {len(after)} questions on new logs:", end=" ")
    print(f"{right_place(before):.0%} before, {right_place(after):.0%} after")
    print(f"For example, {after[0]['answers'][0]!r}: {before[0]['response']!r} before, {after[0]['response']!r} after")


if __name__ == "__main__":
    main()
