"""Generated logs of a building, in which things are moved about, each with a question on where every thing ended up.

`python examples/logs.py FOLDER` writes a small data set.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

PLACES = ["attic", "cellar", "garage", "kitchen", "library", "office", "garden", "workshop"]
THINGS = ["ladder", "key", "torch", "hammer", "map", "rope", "bucket", "radio"]
MACHINES = ["pump", "boiler", "gate", "fan", "valve", "lift"]
EVENTS = ["was inspected", "was restarted", "ran normally", "was cleaned", "was oiled"]
MOVES, OTHER_LINES = 3, 12  # for each thing, and in all

Record = dict[str, Any]


def make_record(rng: random.Random) -> Record:
    """Only a thing's last move counts."""
    moves = [(thing, place) for thing in THINGS for place in rng.sample(PLACES, MOVES)]
    rng.shuffle(moves)
    lines = [f"The {thing} was moved to the {place}." for thing, place in moves]
    for _ in range(OTHER_LINES):
        line = f"The {rng.choice(MACHINES)} in hall {rng.randint(1, 9)} {rng.choice(EVENTS)}."
        lines.insert(rng.randrange(len(lines) + 1), line)
    questions = [{"question": f"Where is the {thing} now?", "answer": place} for thing, place in dict(moves).items()]
    return {"document": "\n".join(lines), "qas": rng.sample(questions, len(questions))}


def as_pairs(record: Record) -> Record:
    """For preference tuning. The rejected reply is where the thing was first."""
    pairs = []
    for each in record["qas"]:
        thing = each["question"].split()[3]
        first = record["document"].partition(f"The {thing} was moved to the ")[2].partition(".")[0]
        pairs.append({"question": each["question"], "chosen": each["answer"], "rejected": first})
    return record | {"qas": pairs}


def write_records(path: Path, records: list[Record]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


if __name__ == "__main__":
    folder, rng = Path(sys.argv[1]), random.Random(0)
    for name, count in (("train", 48), ("test", 8)):
        records = [make_record(rng) for _ in range(count)]
        write_records(folder / f"{name}.jsonl", records)
        write_records(folder / f"{name}-pairs.jsonl", list(map(as_pairs, records)))
    record = make_record(rng)
    (folder / "log.txt").write_text(record["document"])
    print(f"Wrote {folder}. For log.txt: {record['qas'][0]['question']} In the {record['qas'][0]['answer']}.")
