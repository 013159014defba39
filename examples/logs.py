"""Generated maintenance logs, each with one note to find. `python examples/logs.py FOLDER` writes a small data set."""

import json
import random
import sys
from pathlib import Path

PLACES = ["attic", "cellar", "garage", "kitchen", "library", "office", "garden", "workshop"]
MACHINES = ["pump", "boiler", "gate", "fan", "valve", "lift"]
EVENTS = ["was inspected", "was restarted", "ran normally", "was cleaned", "was oiled"]
LINES = 78  # about 1,250 tokens

Conversation = list[dict[str, str]]


def make_conversation(rng: random.Random) -> Conversation:
    lines = [
        f"Entry {number}: the {rng.choice(MACHINES)} in hall {rng.randint(1, 9)} {rng.choice(EVENTS)}."
        for number in range(1, LINES + 1)
    ]
    place = rng.choice(PLACES)
    lines.insert(rng.randrange(LINES), f"Note: the spare key is in the {place}.")
    question = "\n".join([*lines, "", "Where is the spare key?"])
    return [{"role": "user", "content": question}, {"role": "assistant", "content": f"FOUND: {place}"}]


def write_rows(path: Path, conversations: list[Conversation]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in conversations))
    return path


if __name__ == "__main__":
    folder, rng = Path(sys.argv[1]), random.Random(0)
    for name, count in (("train", 24), ("test", 8)):
        write_rows(folder / f"{name}.jsonl", [make_conversation(rng) for _ in range(count)])
    log, answer = (message["content"] for message in make_conversation(rng))
    (folder / "log.txt").write_text(log.rpartition("\n\n")[0])
    print(f"Wrote train.jsonl, test.jsonl and log.txt to {folder}. The answer for log.txt is {answer!r}.")
