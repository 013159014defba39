"""Saving, stopping and resuming."""

import errno
import signal
from contextlib import nullcontext
from unittest import mock

import pytest

import longspan
from longspan import Failed, Refused
from longspan.train.checkpoints.folder import open_folder
from longspan.train.logs import JsonLog
from longspan.train.loop import Loop
from longspan.train.setup import set_up
from tests.helpers import CHATML, chat, read_log, write_jsonl


def weights(checkpoint):
    (path,) = checkpoint.glob("*model.safetensors")
    return path.read_bytes()


def curve(folder):
    return [(line["global_step"], line["loss"], line["learning_rate"]) for line in read_log(folder)]


def saved_steps(folder):
    return sorted(int(path.name.partition("-")[2]) for path in folder.glob("checkpoint-*"))


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    """Run on the CPU: these tests compare results bit for bit, and CUDA's attention sums in no fixed order."""
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)


@pytest.mark.parametrize(
    ("changes", "number"),
    [
        ({"lora_dropout": 0.3, "modules_to_save": ["norm"]}, signal.SIGINT),
        ({"torch_dtype": "float16"}, signal.SIGTERM),
        ({"tuner_type": "full", "rope_scaling": "yarn", "max_length": 1024}, signal.SIGTERM),
        ({"tuner_type": "full", "torch_dtype": "bfloat16", "optim": "sgd"}, signal.SIGINT),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_stopped_run_resumes_with_no_other_flag_and_ends_bit_equal(options, tmp_path, monkeypatch, changes, number):
    options |= {"max_steps": 7} | changes
    whole = longspan.sft(**options | {"output_dir": tmp_path / "whole"})
    logged, handler = JsonLog.logged, signal.getsignal(number)

    def interrupt(log, record):
        logged(log, record)
        if record["global_step"] == 3:
            signal.raise_signal(number)

    with monkeypatch.context() as patch:
        patch.setattr(JsonLog, "logged", interrupt)
        with pytest.raises(KeyboardInterrupt):
            longspan.sft(**options)
    assert signal.getsignal(number) == handler
    resumed = longspan.sft(resume_from_checkpoint=options["output_dir"] / "checkpoint-4")
    assert resumed.output_dir == options["output_dir"]
    assert weights(resumed.checkpoint) == weights(whole.checkpoint)
    assert curve(resumed.output_dir) == curve(whole.output_dir)


@pytest.mark.parametrize("add_version", [False, True])
def test_auto_starts_afresh_then_passes_over_a_damaged_checkpoint(options, capsys, add_version):
    options |= {"resume_from_checkpoint": "auto", "save_steps": 2, "add_version": add_version}
    first = longspan.sft(**options)
    expected, log = weights(first.checkpoint), curve(first.output_dir)
    assert "starting afresh" in capsys.readouterr().out
    assert longspan.sft(**options) == first
    assert "Nothing is left to train" in capsys.readouterr().out

    (first.checkpoint / "adapter_model.safetensors").write_bytes(expected[:-1] + bytes([expected[-1] ^ 1]))
    with pytest.raises(Refused, match="has changed"):
        longspan.sft(resume_from_checkpoint=first.checkpoint)
    assert longspan.sft(**options) == first
    assert f"Passed over {first.checkpoint}" in capsys.readouterr().out
    assert (weights(first.checkpoint), curve(first.output_dir)) == (expected, log)


def test_no_run_is_overwritten(options, tmp_path):
    run = longspan.sft(**options | {"save_steps": 2})
    with pytest.raises(Refused, match="already holds a run"):
        longspan.sft(**options)
    with pytest.raises(Refused, match="would overwrite"):
        longspan.sft(resume_from_checkpoint=run.output_dir / "checkpoint-2")
    branch = longspan.sft(resume_from_checkpoint=run.output_dir / "checkpoint-2", output_dir=tmp_path / "branch")
    assert weights(branch.checkpoint) == weights(run.checkpoint)
    again = longspan.sft(**options | {"output_dir": tmp_path / "branch", "add_version": True})
    assert (branch.output_dir.name[:3], again.output_dir.name[:3]) == ("v0-", "v1-")


def test_resuming_as_another_run_is_refused(options):
    resume = {"resume_from_checkpoint": longspan.sft(**options).checkpoint, "max_steps": 6}
    with pytest.raises(Refused, match="--lora_rank is 4"):
        longspan.sft(**resume, lora_rank=4)
    with pytest.raises(Refused, match="would have 3 rows"):
        longspan.sft(**resume, gradient_accumulation_steps=3)
    write_jsonl(options["dataset"], [chat("a", "b")])
    with pytest.raises(Refused, match="training rows differ"):
        longspan.sft(**resume)


def test_a_template_that_prints_the_time_can_be_resumed(options, tmp_path):
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%S.%f') }}" + CHATML)
    first = longspan.sft(**options, chat_template=tmp_path / "dated.jinja")
    assert longspan.sft(resume_from_checkpoint=first.checkpoint, max_steps=5).checkpoint.name == "checkpoint-5"


def test_save_only_model_cannot_be_resumed(options):
    checkpoint = longspan.sft(**options, save_only_model=True).checkpoint
    with pytest.raises(Refused, match="save_only_model"):
        longspan.sft(resume_from_checkpoint=checkpoint)


@pytest.mark.parametrize(("limit", "best", "kept"), [(2, 5, [4, 5]), (1, 2, [2, 5]), (3, 1, [1, 4, 5])])
def test_rotation_keeps_the_newest_and_the_best(options, monkeypatch, limit, best, kept):
    monkeypatch.setattr(Loop, "validate", lambda loop: abs(loop.step - best))
    options |= {"max_steps": 5, "save_steps": 1, "save_total_limit": limit, "val_dataset": options["dataset"]}
    assert saved_steps(longspan.sft(**options).output_dir) == kept


def test_a_full_disk_leaves_the_last_checkpoint_whole(options, monkeypatch):
    save_file = longspan.train.checkpoints.state.save_file

    def until_full(tensors, path):
        if saved_steps(options["output_dir"]):
            raise OSError(errno.ENOSPC, "No space left on device")
        save_file(tensors, path)

    options |= {"save_steps": 2, "save_total_limit": 1}
    with monkeypatch.context() as patch:
        patch.setattr("longspan.train.checkpoints.state.save_file", until_full)
        with pytest.raises(Failed, match="No space left"):
            longspan.sft(**options)
    assert [path.name for path in options["output_dir"].iterdir() if path.is_dir()] == ["checkpoint-2"]
    assert saved_steps(longspan.sft(**options, resume_from_checkpoint="auto").output_dir) == [4]


@pytest.mark.parametrize(("method", "kept"), [("validate", [3, 5]), ("_train_step", [3, 4])])
@pytest.mark.slow
def test_running_out_of_memory_does_not_lose_the_finished_steps(options, tmp_path, monkeypatch, method, kept):
    options |= {"max_steps": 5, "save_steps": 3, "save_total_limit": 1, "val_dataset": options["dataset"]}
    whole, usual = longspan.sft(**options | {"output_dir": tmp_path / "whole"}), getattr(Loop, method)
    with monkeypatch.context() as patch:
        patch.setattr(Loop, method, lambda loop: bytearray(2**60) if loop.step >= 4 else usual(loop))
        with pytest.raises(Failed, match="Out of memory"):
            longspan.sft(**options)
    assert saved_steps(options["output_dir"]) == kept
    resumed = longspan.sft(**options, resume_from_checkpoint="auto")
    assert weights(resumed.checkpoint) == weights(whole.checkpoint)


def test_auto_leaves_another_programs_checkpoints_alone(options):
    (options["output_dir"] / "checkpoint-3").mkdir(parents=True)
    with pytest.raises(Refused, match="none of its checkpoints"):
        longspan.sft(**options, resume_from_checkpoint="auto")


def test_auto_does_not_fall_back_on_an_older_run(options):
    options |= {"add_version": True, "max_steps": 1}
    longspan.sft(**options)
    (options["output_dir"] / "v1-20260101-000000").mkdir()
    assert longspan.sft(**options, resume_from_checkpoint="auto").output_dir.name.startswith("v2-")


def test_runs_that_chose_the_same_version_get_a_folder_each(options):
    setup = set_up(options | {"add_version": True})
    with (
        open_folder(setup.folder, setup.options, None) as first,
        open_folder(setup.folder, setup.options, None) as second,
    ):
        pass
    assert (first, second.name[:3]) == (setup.folder, "v1-")


@pytest.mark.parametrize(
    ("place", "error", "kind"),
    [
        (
            "transformers.PreTrainedTokenizerBase.save_pretrained",
            Exception("No space left on device (os error 28)"),
            Refused,
        ),
        ("longspan.train.logs.JsonLog.logged", OSError(errno.ENOSPC, "No space left on device"), Failed),
    ],
)
def test_a_full_disk_is_named_wherever_it_is_met(options, place, error, kind):
    with mock.patch(place, side_effect=error), pytest.raises(kind, match=r"No space left.*Free some disk space"):
        longspan.sft(**options)


def test_a_signal_in_the_last_step_does_not_lose_the_last_validation(options):
    with mock.patch("longspan.train.job.stop_requests", lambda: nullcontext(lambda: True)):
        result = longspan.sft(**options | {"max_steps": 1, "val_dataset": options["dataset"]})
    assert read_log(result.output_dir, "eval_loss")
