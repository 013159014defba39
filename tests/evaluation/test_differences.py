import numpy as np
import pytest

from benchmarks.intervals import coverage
from longspan.evaluation.differences import Pair, compare, difference
from longspan.evaluation.documents import document_numbers
from tests.helpers import random_ids


def test_independent_rows_get_the_paired_t_interval():
    gains = np.array([0.3, -0.1, 0.25, 0.4, 0.05, 0.2])
    found = difference([Pair(0.5 + gain, 0.5, at) for at, gain in enumerate(gains)], "rouge_l")
    half = 2.570582 * gains.std(ddof=1) / 6**0.5  # Student's t for 5 degrees of freedom, from its table
    assert (found["low"], found["high"]) == pytest.approx((gains.mean() - half, gains.mean() + half), abs=1e-5)
    assert (found["rows"], found["verdict"]) == (6, "within noise")


def test_a_gain_on_one_document_of_six_is_noise_however_many_questions_it_has():
    wins = [(1, 0)] * 30 + [(1, 1)] * 150
    assert difference([Pair(*x, at // 30) for at, x in enumerate(wins)], "choice")["verdict"] == "within noise"
    assert difference([Pair(*x, at % 6) for at, x in enumerate(wins)], "choice")["verdict"] == "better"
    assert difference([Pair(*x[::-1], 0) for x in wins], "choice")["verdict"] == "worse"


def test_little_evidence_gives_no_verdict_and_no_false_precision():
    assert difference([Pair(1, 0, at // 20) for at in range(80)], "choice")["verdict"] == "too few"
    assert difference([Pair(1, 0, 0)], "choice")["low"] is None
    assert difference([Pair(1, 1, at) for at in range(8)], "choice")["high"] > 0.25
    assert difference([Pair(2 + 1e-7, 2, at) for at in range(8)], "loss")["verdict"] == "within noise"


def test_the_interval_holds_the_truth_where_one_that_ignores_documents_does_not():
    ours, by_rows = coverage(documents=8, questions=16, spread=2, gain=0, trials=300)
    assert ours > 0.92 and by_rows < 0.8


def test_losses_are_weighted_by_tokens_and_compared_only_on_the_same_tokens():
    def model(loss, tokens=1):
        return {
            "by_row": [{"source": f"{x}", "document": x, "tokens": x * tokens, "loss": loss * x} for x in range(1, 9)]
        }

    found = compare(model(1), model(2))["differences"]["loss"]
    assert (found["difference"], found["verdict"]) == (pytest.approx(-204 / 36), "better")
    assert compare(model(1), model(2, tokens=2))["differences"] == {}


def test_rows_share_a_document_by_their_record_or_by_their_text_but_not_by_a_system_prompt():
    system, one, two, three = (random_ids(length, seed=length).numpy() for length in (150, 300, 301, 302))
    asked = [random_ids(9, seed=seed).numpy() for seed in range(7)]
    prompts = [(one, asked[0]), (one, asked[1]), (asked[2], two), (asked[3], two), (three,), (asked[5],), (asked[6],)]
    rows = zip("abcdeffg", (np.concatenate([system, *parts]) for parts in [*prompts, prompts[-1]]), strict=True)
    assert document_numbers(rows) == [0, 0, 1, 1, 2, 3, 3, 3]
