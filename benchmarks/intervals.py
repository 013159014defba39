"""How often `eval`'s 95% interval holds the true difference, on simulated right-or-wrong scores.

python -m benchmarks.intervals
"""

import itertools

import numpy as np

from longspan.evaluation.differences import Pair, difference


def coverage(documents: int, questions: int, spread: float, gain: float, trials: int) -> list[float]:
    """The share of intervals that hold the truth: with the rows' documents, and with the rows taken as independent.

    A model's log-odds of a right answer vary between documents by `spread`. The first model's are `gain` higher.
    """
    rng, held = np.random.default_rng(0), []

    def chances(count: int) -> np.ndarray:
        return 1 / (1 + np.exp(-rng.normal([gain, 0], spread, (count, 2))))

    truth = float(np.subtract(*chances(10**6).mean(0)))
    for _ in range(trials):
        right = rng.random((documents * questions, 2)) < chances(documents).repeat(questions, 0)
        found = [difference([Pair(*x, at // size) for at, x in enumerate(right)], "choice") for size in (questions, 1)]
        held.append([x["low"] <= truth <= x["high"] for x in found])
    return np.mean(held, 0).tolist()


def main() -> None:
    print("| Documents | Questions on each | Spread | Gain | Holds the truth | If rows were independent |")
    print("|--:|--:|--:|--:|--:|--:|")
    for (documents, questions), spread, gain in itertools.product([(8, 1), (5, 8), (8, 8), (30, 16)], (0, 2), (0, 2)):
        ours, by_rows = coverage(documents, questions, spread, gain, trials=2000)
        print(f"| {documents} | {questions} | {spread} | {gain} | {ours:.1%} | {by_rows:.1%} |", flush=True)


if __name__ == "__main__":
    main()
