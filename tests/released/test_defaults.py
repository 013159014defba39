"""Runs that depend on a default which has changed since. `record_defaults.py` made the archive."""

import json
import tarfile
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import longspan
from tests.helpers import chat, read_log
from tests.released.test_runs import assert_ends_as, interrupt

WRITTEN_IN = "/tmp/defaults-1"


@pytest.fixture
def released(tmp_path):
    with tarfile.open(Path(__file__).with_name("defaults-1.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def moved(released, name):
    """The flags that point to the run's files in their unpacked location."""
    saved = json.loads((released / name / "args.json").read_text().replace(WRITTEN_IN, str(released)))
    return {flag: saved[flag] for flag in ("model", "dataset", "val_dataset") if saved[flag]}


@pytest.mark.parametrize("name", ["start", "dpo", "split", "grouped", "pt", "after-pt", "long", "one-folder"])
def test_a_run_resumes_on_its_own_rows_and_reference_to_the_same_weights(released, name):
    run, flags = released / name, moved(released, name) | {"dataset_cache_dir": released / "empty"}
    validated, wanted = [line["eval_loss"] for line in read_log(run, "eval_loss")], interrupt(run)
    command = longspan.rlhf if name == "dpo" else longspan.sft
    for _ in range(2):  # the second time resumes from a checkpoint that the current code wrote
        start = max(run.glob("checkpoint-[23]"))
        command(resume_from_checkpoint=start, save_steps=1, **flags)
        assert_ends_as(run, wanted)
        assert [line["eval_loss"] for line in read_log(run, "eval_loss")] == pytest.approx(validated, rel=1e-5)
        interrupt(run)


@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("start", "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"),
        ("pt", "<|im_start|>user\nHi<|im_end|>\n"),
        ("after-pt", "<s>Hi\n\n"),
    ],
)
def test_its_export_builds_the_prompts_that_it_was_trained_on(released, name, prompt):
    merged = longspan.export(adapters=released / name, model=released / "model")
    assert AutoTokenizer.from_pretrained(merged).apply_chat_template(chat("Hi")["messages"], tokenize=False) == prompt
