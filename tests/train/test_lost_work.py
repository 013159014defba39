"""Failures and mistakes must not lose a run's finished steps, or destroy anybody's files."""

import contextlib
import errno
import io
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import longspan
from longspan import Failed, Refused
from longspan.runs.manifest import find_damage
from longspan.train import job
from longspan.train.logs import JsonLog
from longspan.train.loop import Loop
from tests.helpers import flags, read_log
from tests.ranks import on_ranks
from tests.train.test_checkpoints import saved_steps
from tests.train.test_killed import SHARDED, spoil


@contextlib.contextmanager
def after_step(step, action):
    logged = JsonLog.logged

    def acting(log, record):
        logged(log, record)
        if record["global_step"] == step:
            action()

    with mock.patch.object(JsonLog, "logged", acting):
        yield


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextlib.contextmanager
def hangups(handler):
    usual = signal.signal(signal.SIGHUP, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, usual)


@pytest.mark.parametrize("numbers", [["SIGHUP", "SIGHUP"], ["SIGTERM", "SIGHUP"], ["SIGHUP", "SIGTERM"]], ids=str)
def test_a_closed_terminal_saves_the_run_however_many_signals_it_sends(options, numbers):
    def send():
        for name in numbers:
            signal.raise_signal(getattr(signal, name))

    fatal = hangups(lambda *_: pytest.fail("SIGHUP would have killed it"))
    with fatal, after_step(1, send), pytest.raises(KeyboardInterrupt):
        longspan.sft(**options)
    assert saved_steps(options["output_dir"]) == [2]


def test_under_nohup_it_trains_on(options):
    with hangups(signal.SIG_IGN), after_step(1, lambda: signal.raise_signal(signal.SIGHUP)):
        assert longspan.sft(**options).checkpoint.name == "checkpoint-4"


class Unwritable(io.StringIO):
    def __init__(self, number):
        super().__init__()
        self.number = number

    def write(self, _):
        raise OSError(self.number, os.strerror(self.number))


def train_unheard(options, number):
    stream = Unwritable(number) if number else None
    with contextlib.redirect_stdout(stream), contextlib.redirect_stderr(stream):
        return longspan.sft(**options).checkpoint.name


@pytest.mark.parametrize("number", [errno.EPIPE, errno.ENOSPC, errno.EIO, None])
def test_a_run_outlives_its_output(options, number):
    assert train_unheard(options | {"max_steps": 2}, number) == "checkpoint-2"


@pytest.mark.ranks
def test_a_sharded_run_does_too(options):
    assert on_ranks(2, train_unheard, options | SHARDED, errno.ENOSPC) == ["checkpoint-4"] * 2


@pytest.mark.faults
@pytest.mark.exhaustive
def test_the_command_with_its_ranks_outlives_its_pipe_and_saves_on_sighup(options):
    words = [sys.executable, "-m", "longspan", *flags(options | SHARDED | {"max_steps": 10**6})]
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    with hangups(signal.SIG_DFL):
        process = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=variables)
    try:
        assert any(line.startswith(b"step 1/") for line in process.stdout)
        process.stdout.close()
        logged = len(read_log(options["output_dir"]))
        while len(read_log(options["output_dir"])) < logged + 3:
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.1)
        process.send_signal(signal.SIGHUP)
        assert process.wait(300) == 130
    finally:
        process.kill()
    (checkpoint,) = options["output_dir"].glob("checkpoint-*")
    assert not find_damage(checkpoint)


@pytest.fixture
def copied(options, tmp_path):
    """A checkpoint that was copied into another folder, from a run that keeps only one checkpoint."""
    run = longspan.sft(**options | {"max_steps": 2, "save_steps": 1, "save_total_limit": 1})
    return Path(shutil.copytree(run.checkpoint, tmp_path / "keep/checkpoint-2"))


def test_resuming_from_a_copy_in_another_runs_folder_touches_nothing_there(options, copied, tmp_path, capsys):
    other = longspan.sft(**options | {"output_dir": tmp_path / "other", "max_steps": 1})
    keep = Path(shutil.copytree(other.output_dir, copied.parent, dirs_exist_ok=True))
    before = files_in(keep)
    with pytest.raises(Refused, match="did not write"):
        longspan.sft(resume_from_checkpoint=copied, max_steps=4, add_version=False)
    result = longspan.sft(resume_from_checkpoint=copied, max_steps=4)
    assert before.items() <= files_in(keep).items()
    assert (result.output_dir.parent, saved_steps(result.output_dir)) == (keep, [4])
    assert "holds files of another run" in capsys.readouterr().out


def test_a_copy_alone_in_its_folder_is_continued_there_and_never_deleted(copied):
    (notes := copied.with_name(".partial-notes")).mkdir()
    with mock.patch.object(Loop, "run", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        longspan.sft(resume_from_checkpoint=copied, max_steps=4)
    assert saved_steps(longspan.sft(resume_from_checkpoint=copied, max_steps=4).output_dir) == [2, 4]
    assert notes.exists()


def test_a_moved_run_goes_on_in_its_folder_and_deletes_only_its_own(options, copied, tmp_path):
    other = longspan.sft(**options | {"output_dir": tmp_path / "other", "max_steps": 1})
    moved = options["output_dir"].rename(tmp_path / "moved")
    shutil.copytree(other.checkpoint, moved / "checkpoint-1")
    longspan.sft(resume_from_checkpoint=moved / "checkpoint-2", max_steps=4)
    assert (saved_steps(moved), len(read_log(moved))) == ([1, 4], 4)


@pytest.mark.parametrize("name", ["args.json", "logging.jsonl"])
def test_another_programs_files_are_not_overwritten(options, name):
    options["output_dir"].mkdir()
    (options["output_dir"] / name).write_text('{"global_step": 1}\n')
    with pytest.raises(Refused, match="another --output_dir"):
        longspan.sft(**options, resume_from_checkpoint="auto")


@pytest.mark.parametrize("resume", [None, "auto", "checkpoint-1"])
def test_a_run_that_finished_while_another_was_starting_is_left_whole(options, resume):
    if resume == "checkpoint-1":
        resume = longspan.sft(**options | {"max_steps": 1}).checkpoint
    options |= {"max_steps": 2, "resume_from_checkpoint": resume}
    train, before = job._train, {}

    def overtaken(*arguments):
        with mock.patch.object(job, "_train", train):
            before.update(files_in(longspan.sft(**options).output_dir))
        return train(*arguments)

    with mock.patch.object(job, "_train", overtaken), pytest.raises(Refused, match="--output_dir"):
        longspan.sft(**options)
    assert files_in(options["output_dir"]) == before


@pytest.mark.parametrize(
    "changes",
    [
        {"lora_rank": 64},
        {"tuner_type": "full", "optim": "sgd", "torch_dtype": "bfloat16"},
        {"tuner_type": "full", "save_only_model": True},
    ],
    ids=str,
)
def test_a_checkpoint_that_cannot_fit_the_disk_is_refused_before_training(options, tmp_path, capsys, changes):
    def train(free, name, **more):
        with mock.patch("shutil.disk_usage", return_value=mock.Mock(total=2**40, free=free)):
            return longspan.sft(**options | changes | {"max_steps": 1, "output_dir": tmp_path / name} | more)

    size = sum(path.stat().st_size for path in train(2**40, "roomy").checkpoint.rglob("*.safetensors"))
    with pytest.raises(Refused, match="A checkpoint takes at least"):
        train(0.9 * size, "full")
    assert not (tmp_path / "full").exists()
    train(size, "tight", max_steps=2, save_steps=1)
    assert "will hold 2 at once" in capsys.readouterr().out


def test_so_is_one_over_the_limit_on_a_files_size(options, monkeypatch):
    monkeypatch.setattr("longspan.train.checkpoints.space.process_limit", lambda _: 2**15)
    with pytest.raises(Refused, match="ulimit -f"):
        longspan.sft(**options)


def diverge(options):
    with pytest.raises(Failed, match="weights that are not finite"):
        longspan.sft(**options | {"max_steps": 1})
    assert not saved_steps(options["output_dir"])


@pytest.mark.parametrize(
    "changes",
    [
        {"learning_rate": 1e30, "weight_decay": 1e30},
        {"learning_rate": 1e6, "torch_dtype": "float16", "tuner_type": "full"},
    ],
    ids=["fp32", "only when rounded"],
)
def test_weights_that_are_not_finite_are_not_saved(options, changes):
    diverge(options | changes)


@pytest.mark.ranks
def test_nor_by_ranks(options):
    on_ranks(2, diverge, options | SHARDED | {"learning_rate": 1e30, "weight_decay": 1e30})


def test_starting_again_beside_damaged_checkpoints_is_said_on_stderr_first_and_last(options, capsys):
    options |= {"resume_from_checkpoint": "auto", "max_steps": 1}
    spoil(longspan.sft(**options).checkpoint, truncate=True)
    assert "WARNING" not in capsys.readouterr().err
    longspan.sft(**options)
    assert capsys.readouterr().err.count("is intact (checkpoint-1), so this run starts again from step 0") == 2


def train_by_the_clock(options, minutes_a_step):
    """Train, and return the checkpoints that exist as each step begins. Only the last rank's clock advances."""
    seen, step = [], Loop._train_step
    moves = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1

    def watched(loop):
        seen.append(saved_steps(options["output_dir"]))
        return step(loop)

    with (
        mock.patch("longspan.train.checkpoints.manager._clock", lambda: 60 * minutes_a_step * len(seen) * moves),
        mock.patch.object(Loop, "_train_step", watched),
    ):
        longspan.sft(**options)
    return [*seen[1:], saved_steps(options["output_dir"])]


@pytest.mark.parametrize(
    ("changes", "held"),
    [
        ({}, [[], [2], [2], [4], [4], [6]]),
        ({"save_steps": 3, "save_total_limit": 1}, [[], [2], [3], [3], [3, 5], [6]]),
        ({"save_minutes": 0}, [[], [], [], [], [], [6]]),
    ],
    ids=str,
)
def test_a_checkpoint_is_saved_every_half_hour_and_replaced_by_the_next(options, changes, held):
    assert train_by_the_clock(options | {"max_steps": 6} | changes, 20) == held


@pytest.mark.ranks
def test_ranks_save_by_time_together(options):
    assert on_ranks(2, train_by_the_clock, options | SHARDED, 20) == [[[], [2], [2], [4]]] * 2


def test_a_checkpoint_saved_by_time_resumes_to_the_same_weights(options, tmp_path):
    whole = longspan.sft(**options | {"output_dir": tmp_path / "whole"})
    with after_step(3, lambda: signal.default_int_handler(0, None)), pytest.raises(KeyboardInterrupt):
        train_by_the_clock(options, 20)
    assert json.loads((options["output_dir"] / "checkpoint-2/training/state.json").read_text())["timed"]
    resumed = longspan.sft(**options, resume_from_checkpoint="auto")
    assert saved_steps(resumed.output_dir) == [4]
    assert read_log(resumed.output_dir)[-1]["loss"] == pytest.approx(read_log(whole.output_dir)[-1]["loss"], rel=1e-5)


def lose_the_cache(options):
    def truncate():
        for tokens in options["dataset_cache_dir"].rglob("*/*/tokens"):
            tokens.write_bytes(b"")

    with after_step(2, truncate), pytest.raises(Failed, match="damaged or deleted while in use"):
        longspan.sft(**options)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.ranks)])
def test_a_cache_that_is_damaged_during_a_run_ends_it_with_a_checkpoint(options, tmp_path, ranks):
    options["dataset_cache_dir"] = tmp_path / "cache"
    if ranks == 1:
        lose_the_cache(options)
    else:
        on_ranks(2, lose_the_cache, options | SHARDED)
    assert saved_steps(options["output_dir"]) == [2]


def test_a_folder_in_which_no_tokenizer_can_be_saved_is_refused(options, tmp_path):
    with pytest.raises(Refused, match="not UTF-8"):
        longspan.sft(**options | {"output_dir": tmp_path / "caf\udce9"})


def test_the_most_steps_that_are_accepted_can_be_shown(options):
    with after_step(1, lambda: signal.raise_signal(signal.SIGTERM)), pytest.raises(KeyboardInterrupt):
        longspan.sft(**options | {"max_steps": 2**63 - 1})


def test_a_stop_under_save_only_model_advises_no_resume(options, capsys):
    with after_step(1, lambda: signal.raise_signal(signal.SIGTERM)), pytest.raises(KeyboardInterrupt):
        longspan.sft(**options, save_only_model=True)
    out = capsys.readouterr().out
    assert ("cannot be resumed" in out, "--resume_from_checkpoint" in out) == (True, False)


def test_a_renamed_folder_is_named_as_the_cause_and_the_steps_are_saved(options, tmp_path):
    with after_step(1, lambda: options["output_dir"].rename(tmp_path / "renamed")), pytest.raises(Failed) as caught:
        longspan.sft(**options | {"report_to": "tensorboard"})
    assert ("renamed or deleted" in str(caught.value), "disk space" in str(caught.value)) == (True, False)
    assert longspan.sft(**options, resume_from_checkpoint="auto").checkpoint.name == "checkpoint-4"
    assert [line["global_step"] for line in read_log(options["output_dir"])] == [2, 3, 4]
