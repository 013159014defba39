"""Preference tuning on a GPU, with its defaults."""

import pytest

import longspan
from tests.helpers import read_log, write_jsonl
from tests.objectives.test_rlhf import PAIRS

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(("kind", "dtype", "first"), [("dpo", "auto", 0.693), ("kto", "float16", 0.5)])
def test_the_model_begins_as_its_reference_and_learns(options, kind, dtype, first):
    write_jsonl(options["dataset"], PAIRS)
    options |= {"rlhf_type": kind, "torch_dtype": dtype, "gradient_accumulation_steps": 6, "offload": "cpu"}
    log = read_log(longspan.rlhf(**options).output_dir)
    assert log[0]["loss"] == pytest.approx(first, abs=0.01)
    assert log[-1]["rewards/margins"] > 0.05 and log[-1]["computed_share"] < 0.7
