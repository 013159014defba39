"""`gpu-check`, rehearsed: it passes, and it can fail."""

import sys
import warnings
from unittest import mock

import pytest
import torch

from benchmarks.gpu_check import (
    FAILED,
    INCOMPLETE,
    NOT_APPLICABLE,
    PASSED,
    __main__,
    commands,
    gradients,
    kernels,
    overlap,
    speed,
    tests,
)
from longspan.attention.blockwise import Span
from longspan.attention.cuda import CudnnKernel, FlashKernel
from longspan.attention.round import RoundShapes
from longspan.engine.tiled import stream

pytestmark = pytest.mark.simulated


@pytest.fixture(autouse=True)
def one_case(card, monkeypatch):
    monkeypatch.setattr(gradients, "ROWS", {"ragged": [1900]})
    monkeypatch.setattr(gradients, "SETTINGS", {"recomputed": {}})


@pytest.mark.parametrize(
    ("parts", "said"),
    [
        (
            ["gradients", "commands", "memory", "speed"],
            ["| round |", "| packed |", "cudnn + flash", "Liger: on", "| qlora |", "DPO: the", "stock with Liger"],
        ),
        pytest.param(
            ["hybrid", "experts", "kernels", "ranks", "overlap"],
            ["Recurrence: flash-linear-attention", "Experts: passed", "On two ranks", "| auto: "],
            marks=[pytest.mark.ranks, pytest.mark.exhaustive],
        ),
    ],
)
def test_it_passes_and_says_that_it_was_no_gpu(tmp_path, parts, said):
    report = tmp_path / "report.md"
    status = __main__.main(["--report", str(report), "--minutes", "60", "--parts", *parts])
    text = report.read_text()
    assert status == 0, text
    assert text.startswith("# Rehearsal on a simulated h100: nothing here ran on a GPU")
    assert [words for words in said if words not in text] == []


def test_it_fails_when_the_recurrence_loses_its_state_between_tiles(capsys):
    assert gradients.main("hybrid") == PASSED
    with mock.patch("longspan.engine.hf.recurrence._Carry.get_recurrent_state", return_value=None):
        assert gradients.main("hybrid") == FAILED
    assert "| NO |" in capsys.readouterr().out


def test_the_kernels_are_raced_and_only_a_wrong_one_fails(card, capsys, monkeypatch):
    from tests.simulated_gpu.liger import KERNELS

    def slow(given, kernel=KERNELS["multiply_slots"]):
        kernel(given)
        card.milliseconds += 1

    monkeypatch.setattr(kernels, "HEADS", {"a small model": (4, 2, 16)})
    monkeypatch.setattr(kernels, "MIXTURES", kernels.MIXTURES[1:])
    monkeypatch.setitem(KERNELS, "multiply_slots", slow)
    assert kernels.main() == PASSED
    faster = [line.split("|")[-2].strip() for line in capsys.readouterr().out.splitlines()[4:]]
    assert faster == ["fused", "fused", "fused", "plain"]
    kernels.race_sparse.cache_clear()
    monkeypatch.setitem(KERNELS, "add_key_gradients", lambda _: None)
    assert kernels.main() == FAILED


def test_one_card_is_no_reason_to_fail(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    assert commands.main("ranks") == overlap.main() == NOT_APPLICABLE


@pytest.mark.parametrize(
    ("chosen", "seconds", "difference", "verdict"),
    [(2, 0.9, 0.001, PASSED), (1, 1.1, 0.001, PASSED), (2, 1.1, 0.001, FAILED), (2, 0.9, torch.nan, FAILED)],
)
def test_overlap_fails_if_it_is_wrong_or_loses_by_default(monkeypatch, chosen, seconds, difference, verdict):
    results = [overlap.Result(9, 1, 1, 1.0, 0.0), overlap.Result(9, 4, 1, 2.0, 0.0)]
    results.append(overlap.Result(9, None, chosen, seconds, difference))
    with mock.patch.multiple(overlap, IS_REAL=True, in_group=lambda *_: [results]):
        monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
        assert overlap.main() == verdict


def test_it_fails_without_attention_to_earlier_tiles(capsys):
    spans = stream.spans_between
    with mock.patch.object(stream, "spans_between", lambda *x: [Span(y.start, *y[1:]) for y in spans(*x)]):
        assert gradients.main() == FAILED
    assert "| NO |" in capsys.readouterr().out


@pytest.mark.parametrize(("kind", "part"), [(FlashKernel, 2), (CudnnKernel, 0), (RoundShapes, 1)])
def test_it_fails_when_a_backward_kernel_is_off_by_5_percent(capsys, kind, part):
    """The self-check passes over the first two. Only the comparison with the stock model can see the third.

    `part` is that of dQ, dK or dV.
    """
    backward = kind.backward

    def faulty(*arguments):
        return [x * (1.05 if index == part else 1) for index, x in enumerate(backward(*arguments))]

    with mock.patch.object(kind, "backward", faulty), warnings.catch_warnings(action="always"):
        assert gradients.main() == FAILED
    assert ("| NO |" if kind is RoundShapes else "Fault: The") in capsys.readouterr().out


def test_a_length_at_which_the_stock_model_runs_out_is_not_compared(monkeypatch, capsys):
    take_step = speed.take_step
    monkeypatch.setattr(sys, "argv", ["speed", "--lengths", "64"])
    monkeypatch.setattr(speed, "make_stock", lambda _: monkeypatch.setattr(speed, "take_step", lambda *_: None) or True)
    assert speed.main() == PASSED and speed.take_step is not take_step
    assert "64: not compared, because stock ran out of memory" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("body", "verdict"), [("pass", PASSED), ("pytest.skip('no card')", INCOMPLETE), ("assert 0", FAILED)]
)
def test_a_skipped_test_is_not_a_pass(tmp_path, capfd, body, verdict):
    name = tmp_path / f"test_{verdict}.py"
    name.write_text(f"import pytest\ndef test_one(): pass\ndef test_two(): {body}\n")
    assert tests.main([str(name), "--rootdir", str(tmp_path), "-p", "no:xdist"]) == verdict
    assert ("no card" in capfd.readouterr().out) == (verdict == INCOMPLETE)


def test_a_time_out_keeps_what_was_printed():
    def say(line):
        lines.append(line)
        timer.call_args.args[1]()  # the time is up

    lines = []
    with mock.patch("threading.Timer") as timer:
        verdict = __main__.run_part(["sh", "-c", "echo cause >&2; echo first; kill -STOP $$"], {}, 60, say)
    assert verdict == "incomplete: stopped after 60 s"
    assert lines[0] == "first" and "cause" in lines[1]
