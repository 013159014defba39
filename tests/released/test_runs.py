"""Run folders and the web page's list of runs, as the first release wrote them. `record_runs.py` made the archive."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

import longspan
from longspan.commands.cli import main
from longspan.runs.names import checkpoints_in
from longspan.ui.curves import describe_curves
from longspan.ui.jobs.progress import progress_of
from longspan.ui.jobs.runs import Runs
from longspan.ui.status import describe_run
from tests.helpers import read_log, relative_error, rows_of, stock_model, write_jsonl
from tests.ranks import on_ranks
from tests.ui.helpers import end_runs, until

WRITTEN_IN = "/tmp/format-1"


@pytest.fixture
def released(tmp_path):
    with tarfile.open(Path(__file__).with_name("format-1.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def moved(released):
    """The flags that point to the unpacked files. The checkpoints still name the paths where they were written."""
    return {"model": released / "model", "dataset": released / "train.jsonl"}


def weights(checkpoint):
    return load_file(next(checkpoint.glob("*model.safetensors")))


def interrupt(run):
    """Delete the run's last checkpoint. Returns the final weights and the losses of the first release's full run."""
    wanted = weights(run / "checkpoint-4"), [line["loss"] for line in read_log(run)]
    shutil.rmtree(run / "checkpoint-4")
    return wanted


def assert_ends_as(run, wanted):
    assert relative_error(weights(run / "checkpoint-4"), wanted[0]) < 1e-5
    assert [line["loss"] for line in read_log(run)] == pytest.approx(wanted[1], rel=1e-5)


@pytest.mark.parametrize("name", ["lora", "full"])
def test_a_run_resumes_to_the_weights_that_the_release_reached(released, name):
    wanted = interrupt(released / name)
    longspan.sft(resume_from_checkpoint=released / name / "checkpoint-2", **moved(released))
    assert_ends_as(released / name, wanted)


def resume(options):
    longspan.sft(**options)


@pytest.mark.ranks
def test_a_sharded_run_does_too(released):
    wanted = interrupt(released / "sharded")
    on_ranks(2, resume, {"resume_from_checkpoint": released / "sharded/checkpoint-2", **moved(released)})
    assert_ends_as(released / "sharded", wanted)


@pytest.mark.parametrize("name", ["lora", "full", "sharded"])
def test_a_checkpoint_replies_as_it_did_and_has_the_stock_loss(released, capsys, name):
    checkpoint = released / name / "checkpoint-2"
    given, data = ["--adapters", str(checkpoint)], moved(released)
    if name == "lora":
        given += ["--model", str(data["model"])]
        stock, data["system"] = PeftModel.from_pretrained(stock_model(data["model"]), checkpoint), "Be brief."
    else:
        stock = stock_model(checkpoint)
    capsys.readouterr()
    assert main(["infer", *given, "--prompt", "How long?", "--temperature", "0", "--max_new_tokens", "12"]) == 0
    assert capsys.readouterr().out == json.loads((released / "replies.json").read_text())[name]

    assert main(["eval", *given, "--val_dataset", str(data["dataset"]), "--output_dir", str(released / "eval")]) == 0
    rows = rows_of(data | {"output_dir": released / "unused"})
    count = sum(int((labels[1:] != -100).sum()) for _, labels in rows)
    with torch.no_grad():
        loss = sum(stock(input_ids=x[None], labels=y[None], num_items_in_batch=count).loss.item() for x, y in rows)
    assert json.loads((released / "eval/eval.json").read_text())["loss"] == pytest.approx(loss, abs=1e-4)


@pytest.fixture
def runs(released):
    for path in [*released.glob("ui/runs/*/run.json"), *released.glob("ui/runs/*/log.txt")]:
        path.write_text(path.read_text().replace(WRITTEN_IN, str(released)))
    yield (runs := Runs(released / "ui/runs"))
    end_runs(runs)


def test_the_page_shows_its_runs(runs, released):
    for run, name in zip(runs.all(), ["sharded", "full", "lora"], strict=True):
        drawn = describe_run(run, run.state()) + describe_curves(run)
        assert (run.state(), "4 / 4" in drawn, drawn.count("<figure>")) == ("finished", True, 4)
        assert run.checkpoints() == [released / name / "checkpoint-4", released / name / "checkpoint-2"]


@pytest.mark.browser
def test_the_page_resumes_one_and_follows_its_events(runs, released):
    wanted, run = interrupt(released / "lora"), runs.all()[-1]
    run.resume()
    assert run.checkpoints()[-1] == released / "lora/checkpoint-2"  # also before the new process has said anything
    until(lambda: not run.is_alive())
    assert (run.state(), run.events()[-1]["event"], progress_of(run.events())) == ("finished", "finished", (4, 4))
    assert_ends_as(released / "lora", wanted)


def test_a_released_runs_own_checkpoints_rotate_and_a_copy_beside_another_runs_does_not(released):
    shutil.copytree(released / "lora/checkpoint-4", released / "full/checkpoint-3")
    copied = shutil.copytree(released / "lora/checkpoint-4", released / "sharded/checkpoint-5")
    more = moved(released) | {"max_steps": 6, "save_steps": 1, "save_total_limit": 1}
    longspan.sft(resume_from_checkpoint=released / "full/checkpoint-4", **more)
    assert [path.name for path in checkpoints_in(released / "full")] == ["checkpoint-6", "checkpoint-3"]
    assert longspan.sft(resume_from_checkpoint=copied, **more).output_dir.parent == released / "sharded"
    assert len(checkpoints_in(released / "sharded")) == 3


def test_a_run_whose_rows_are_now_read_differently_is_refused_and_can_go_on(released):
    """The first release ignored `loss_mask`, so it read this edited file as the rows that the run was trained on."""
    records = [json.loads(line) for line in (released / "train.jsonl").read_text().splitlines()]
    records[2]["loss_mask"] = [0, 0]
    write_jsonl(released / "train.jsonl", records)
    interrupt(released / "lora")
    options = moved(released) | {"resume_from_checkpoint": released / "lora/checkpoint-2"}
    with pytest.raises(longspan.Refused, match=r"version of longspan has changed.*--allow_changed_data"):
        longspan.sft(**options)
    assert longspan.sft(**options, allow_changed_data=True).checkpoint == released / "lora/checkpoint-4"
    assert longspan.sft(resume_from_checkpoint=released / "lora/checkpoint-4", max_steps=5).checkpoint.exists()
