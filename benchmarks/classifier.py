"""Train a classifier on invented contracts with the default settings, and measure it on contracts that it has not seen.

A contract's kind shows in one clause, at a random place among others. The held-out contracts word that clause in ways
that no training contract does.
"""

import json
import random
import sys
import time
from collections.abc import Iterator

import longspan
from benchmarks.memory import Bench, run_parts

MODEL, TRAINED, HELD_OUT, LEAST = "HuggingFaceTB/SmolLM2-135M-Instruct", 96, 60, 0.9
PARTIES = ["Alder", "Brandt", "Castillo", "Dunmore", "Eze", "Fujita", "Grieg", "Haddad", "Ivanov", "Joshi"]
# For each kind, the last two wordings are held out.
CLAUSES = {
    "lease": [
        "{a} rents the flat on Mill Road to {b}.",
        "{b} shall pay {a} a monthly rent of {n} dollars.",
        "The tenant, {b}, keeps the premises in good repair.",
        "{a} lets the shop to {b} for two years.",
        "The landlord may inspect the house once a quarter.",
        "{b} moves into the apartment in May, and pays rent to {a}.",
        "As landlord, {a} hands {b} the keys to the office.",
    ],
    "loan": [
        "{a} lends {b} the sum of {n} dollars.",
        "{b} shall repay the principal in twelve instalments.",
        "Interest accrues on the debt at five percent a year.",
        "The borrower, {b}, pledges a car as collateral.",
        "The lender may call in the balance after a default.",
        "{b} borrows {n} dollars from {a} until June.",
        "{a} extends credit to {b}, to be paid back with interest.",
    ],
    "confidentiality": [
        "{b} shall keep the designs of {a} secret.",
        "Confidential information may not be passed to third parties.",
        "{b} may not disclose any trade secret of {a}.",
        "All private documents are destroyed when the talks end.",
        "The recipient tells nobody what it learns from {a}.",
        "{b} will not reveal the customer list to anyone.",
        "Whatever {a} shares with {b} stays strictly confidential.",
    ],
}
FILLERS = [
    "This agreement is between {a} and {b}.",
    "Notices must be given in writing.",
    "Disputes go to the courts of the capital.",
    "Each party bears its own costs.",
    "Changes need both signatures.",
    "A breach costs {n} dollars.",
    "Either party may end it with a month's notice.",
]


def contracts(count: int, wordings: slice, seed: int) -> Iterator[dict[str, str]]:
    draw = random.Random(seed)
    for number in range(count):
        kind, (a, b) = list(CLAUSES)[number % len(CLAUSES)], draw.sample(PARTIES, 2)
        clauses = draw.sample([draw.choice(CLAUSES[kind][wordings]), *draw.sample(FILLERS, 3)], 4)
        yield {"text": " ".join(clauses).format(a=a, b=b, n=draw.randrange(100, 9000)), "label": kind}


def accuracy(bench: Bench) -> Iterator[str]:
    train, test = bench.scratch / "train.jsonl", bench.scratch / "test.jsonl"
    for path, rows in ((train, contracts(TRAINED, slice(-2), 0)), (test, contracts(HELD_OUT, slice(-2, None), 1))):
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    start = time.process_time()
    flags = {"task_type": "seq_cls", "per_device_train_batch_size": 2}  # a default step's two short rows in one pass
    run = longspan.sft(model=MODEL, dataset=train, output_dir=bench.scratch / "run", **flags)
    seconds = time.process_time() - start
    result = longspan.evaluate(adapters=run.checkpoint, val_dataset=test, output_dir=bench.scratch / "eval")
    yield (
        f"After {TRAINED} contracts and {seconds:.0f} s of processor time: accuracy {result['accuracy']:.1%} on "
        f"{HELD_OUT} held-out contracts, against {result['majority_accuracy']:.1%} for always giving one class."
    )
    if result["accuracy"] < LEAST:
        yield f"Missed target: {LEAST:.0%}"


if __name__ == "__main__":
    sys.exit(run_parts({"accuracy": accuracy}, __doc__))
