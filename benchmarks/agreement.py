"""How often each score of `eval` agrees with a reading of the reply.

    python -m benchmarks.agreement [--judge_model MODEL]

The files in replies/ have greedy replies, of up to 64 tokens, to questions on short invented documents. `is_right` is
model-labelled: a language model read each reply before seeing its scores. A reply is right if it states the fact that
was asked for, even among other sentences, and gives no other answer first. The rules of `answer_match` were written
with development.jsonl in view, and were fixed before the replies in held_out.jsonl were generated.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from longspan.evaluation.judge import check_judge, grade_all
from longspan.evaluation.loaded import load, session
from longspan.evaluation.trained import find_trained
from longspan.launch.world import alone
from longspan.options.schema import SftOptions
from longspan.scores.metrics import BUILT_IN, Expected, Sample

FOLDER = Path(__file__).parent / "replies"
SCORES = ("answer_match", "contains", "exact_match")


def scored(name: str) -> list[dict[str, Any]]:
    lines = (FOLDER / f"{name}.jsonl").read_text("utf-8").splitlines()
    rows = [row for line in lines for row in json.loads(line)["qas"]]
    for row in rows:
        sample = Sample(row["reply"], Expected(row["answers"], row["question"]), "", row["reply"], [], {})
        row |= {score: BUILT_IN[score]([sample])[0] for score in SCORES}
    return rows


def agreement(rows: list[dict[str, Any]], score: str) -> float:
    return sum(row.get(score) == row["is_right"] for row in rows) / len(rows)


def add_grades(rows: list[dict[str, Any]], model: str) -> None:
    judge = find_trained("eval", None, SftOptions(model=model))
    for row in rows:
        row["answered"] = row["reply"]
    with alone() as world, session(judge):
        check_judge(loaded := load(judge, world))
        grade_all(loaded, [{"replies": rows, "metrics": []}], lambda _: None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--judge_model", help="also have this model grade the held-out replies")
    sets = {name: scored(name) for name in ("held_out", "development")}
    if model := parser.parse_args().judge_model:
        add_grades(sets["held_out"], model)
    print("| Replies | Score | Agrees with the labels | Wrong, taken for right | Right, taken for wrong |")
    print("|---|---|--:|--:|--:|")
    for name, rows in sets.items():
        about = f"{name}: {len(rows)}, {sum(row['is_right'] for row in rows)} right"
        for score in (x for x in (*SCORES, "judge") if any(x in row for row in rows)):
            errors = [sum(row.get(score) == 1 - row["is_right"] == said for row in rows) for said in (1, 0)]
            print(f"| {about} | {score} | {agreement(rows, score):.1%} | {errors[0]} | {errors[1]} |")


if __name__ == "__main__":
    main()
