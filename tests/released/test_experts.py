"""The first release left stacked experts unquantised, and its runs must load that way still.

`record_experts.py` made the archive of such a run.
"""

import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import longspan
from longspan import evaluate, export
from tests.helpers import read_log, reference, relative_error, rows_of, stock_model

pytest.importorskip("bitsandbytes")


@pytest.fixture
def given(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with tarfile.open(Path(__file__).with_name("experts-1.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return {"model": tmp_path / "model", "val_dataset": tmp_path / "train.jsonl"}


def test_it_resumes_to_the_weights_that_the_release_reached(given, tmp_path):
    wanted = load_file(tmp_path / "qlora/checkpoint-2/adapter_model.safetensors")
    shutil.rmtree(tmp_path / "qlora/checkpoint-2")
    given |= {"dataset": given["val_dataset"], "resume_from_checkpoint": tmp_path / "qlora/checkpoint-1"}
    with pytest.raises(longspan.Refused, match="--quant_experts is True"):
        longspan.sft(**given, quant_experts=True)
    assert relative_error(load_file(longspan.sft(**given).checkpoint / "adapter_model.safetensors"), wanted) < 1e-5


def test_it_is_evaluated_and_exported_with_the_experts_that_it_was_trained_on(given, tmp_path):
    checkpoint, wanted = tmp_path / "qlora/checkpoint-2", read_log(tmp_path / "qlora", "eval_loss")[-1]["eval_loss"]
    own, rounded = (
        evaluate(adapters=checkpoint, **given, **asked, output_dir=tmp_path / f"eval-{len(asked)}")["loss"]
        for asked in ({}, {"quant_experts": True})
    )
    assert abs(own - wanted) < 1e-4 < 0.1 * abs(rounded - wanted)
    merged = stock_model(export(adapters=checkpoint, model=given["model"], output_dir=tmp_path / "merged"))
    experts = (model.model.layers[0].mlp.experts.down_proj for model in (merged, stock_model(given["model"])))
    assert torch.equal(*experts)
    rows = rows_of({"model": given["model"], "dataset": given["val_dataset"], "output_dir": tmp_path / "unused"})
    assert reference(merged, rows)[0] == pytest.approx(wanted, abs=1e-4)


@pytest.mark.exhaustive
def test_a_new_run_from_its_adapter_starts_at_its_loss(given, tmp_path):
    given |= {"dataset": given["val_dataset"], "adapters": tmp_path / "qlora/checkpoint-2", "tuner_type": "qlora"}
    run = longspan.sft(**given, max_steps=1, eval_on_start=True, report_to="none", output_dir=tmp_path / "new")
    first, wanted = read_log(run.output_dir, "eval_loss")[0], read_log(tmp_path / "qlora", "eval_loss")[-1]
    assert first["eval_loss"] == pytest.approx(wanted["eval_loss"], abs=1e-4)
