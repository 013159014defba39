"""Saving and validating by epoch, the best checkpoint, and early stopping."""

import json
import os
import shutil
import signal

import pytest
from transformers import TrainerCallback

import longspan
from longspan.commands.cli import main
from longspan.runs.names import checkpoints_in, step_of
from tests.helpers import chat, flags, read_log, write_jsonl
from tests.ranks import on_ranks


@pytest.fixture
def overfits(options, tmp_path):
    """A run whose validation loss falls for some steps, and then rises."""
    held_out = write_jsonl(tmp_path / "val.jsonl", [chat("How long?", "12 hours, says the lease.")])
    changes = {
        "val_dataset": held_out,
        "tile_size": 256,
        "tuner_type": "full",
        "lr_scheduler_type": "constant",
        "max_steps": 12,
    }
    return options | changes | {"eval_steps": 1}


def saved(folder):
    return sorted(map(step_of, checkpoints_in(folder)))


def scores(folder, key="eval_loss"):
    return {line["global_step"]: line[key] for line in read_log(folder, key)}


def lowest(found):
    return min(found, key=found.get)


@pytest.mark.parametrize(
    ("changes", "saves", "validations"),
    [
        ({"save_strategy": "epoch"}, [3, 6, 7], [3, 6, 7]),
        ({"save_strategy": "no", "eval_strategy": "epoch", "eval_on_start": True}, [7], [0, 3, 6, 7]),
        ({"save_strategy": "epoch", "eval_strategy": "steps", "eval_steps": 5}, [3, 6, 7], [5, 7]),
        ({"save_steps": 4, "eval_strategy": "no"}, [4, 7], []),
    ],
    ids=str,
)
def test_strategies(overfits, changes, saves, validations):
    del overfits["eval_steps"]
    assert main(flags(overfits | {"max_steps": 7} | changes)) == 0
    assert (saved(overfits["output_dir"]), list(scores(overfits["output_dir"]))) == (saves, validations)


def test_the_best_is_named_kept_and_used_by_the_other_commands(overfits, tmp_path, capsys):
    result = longspan.sft(**overfits | {"save_steps": 1, "save_total_limit": 2, "add_version": True})
    found = scores(result.output_dir)
    step = lowest(found)
    best = result.output_dir / f"checkpoint-{step}"
    assert 1 < step < 10
    assert (result.best_checkpoint, result.best_metric, saved(result.output_dir)) == (best, found[step], [step, 12])
    assert result.checkpoint.name == "checkpoint-12"
    assert f"Best checkpoint: {best} (eval_loss {found[step]:.4f})" in capsys.readouterr().out

    measure = ["--val_dataset", overfits["val_dataset"], "--output_dir", tmp_path / "eval"]
    assert main(list(map(str, ["eval", "--adapters", result.output_dir, *measure]))) == 0
    printed = capsys.readouterr()
    assert f"Using {best}, the run's best checkpoint" in printed.out + printed.err
    assert f"{found[step]:.4f}" in printed.out
    (result.output_dir / "logging.jsonl").unlink()
    assert main(["infer", "--model", str(overfits["output_dir"]), "--prompt", "Hi", "--max_new_tokens", "1"]) == 0
    assert f"Using {best}, the latest run's best checkpoint" in capsys.readouterr().err


def test_without_validation_a_runs_folder_stands_for_its_last_checkpoint(options, capsys):
    result = longspan.sft(**options | {"save_steps": 3, "add_version": True})
    assert (result.best_checkpoint, result.best_metric) == (None, None)
    assert main(["export", "--adapters", str(result.output_dir)]) == 0
    printed = capsys.readouterr()
    assert f"Using {result.checkpoint}, the run's last checkpoint." in printed.out + printed.err
    assert (result.output_dir / "checkpoint-4-merged/config.json").exists()
    (options["output_dir"] / "v1-20990101-000000").mkdir()
    assert main(["export", "--adapters", str(options["output_dir"])]) == 2
    assert "v1-20990101-000000, has no checkpoint" in capsys.readouterr().err


def test_a_best_step_between_checkpoints_is_saved(overfits, tmp_path):
    first = longspan.sft(**overfits)
    step = lowest(scores(first.output_dir))
    assert (saved(first.output_dir), first.best_checkpoint.name) == ([step, 12], f"checkpoint-{step}")
    result = longspan.sft(**overfits | {"load_best_model_at_end": True, "output_dir": tmp_path / "best"})
    assert result.checkpoint == result.best_checkpoint == tmp_path / f"best/checkpoint-{step}"
    assert saved(result.output_dir) == [step, 12]


@pytest.mark.parametrize(
    ("changes", "key"),
    [({"metric_for_best_model": "token_acc"}, "eval_token_acc"), ({"greater_is_better": True}, "eval_loss")],
    ids=["accuracy", "highest loss"],
)
def test_another_metric(overfits, changes, key):
    result = longspan.sft(**overfits | changes | {"save_steps": 1, "save_total_limit": 1, "max_steps": 8})
    found = scores(result.output_dir, key)
    step = max(found, key=found.get)
    assert step != lowest(scores(result.output_dir))
    assert (step_of(result.best_checkpoint), saved(result.output_dir)) == (step, sorted({step, 8}))


@pytest.mark.parametrize("objective", [None, "orpo", "kto"])
def test_a_metric_that_validation_does_not_give_is_refused_with_those_that_it_does(options, objective):
    if objective:
        write_jsonl(options["dataset"], [{"prompt": x, "chosen": f"{x}!", "rejected": "No."} for x in "AB"])
    options |= {"val_dataset": options["dataset"], "max_steps": 1, "rlhf_type": objective}
    train = longspan.rlhf if objective else longspan.sft
    with pytest.raises(longspan.Refused, match="cannot be 'rouge-l'") as refusal:
        train(**options, metric_for_best_model="rouge-l")
    assert not options["output_dir"].exists()
    offered = str(refusal.value).rpartition("gives ")[2].rstrip(".").split(", ")
    (line,) = read_log(train(**options).output_dir, "eval_loss")
    assert {f"eval_{name}" for name in offered} == line.keys() - {"global_step", "epoch", "eval_runtime"}


class Interrupt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **_):
        if state.global_step + 1 == self.step:
            os.kill(os.getpid(), signal.SIGTERM)


def test_early_stopping_ends_at_the_same_step_when_resumed_and_stays_ended(overfits, tmp_path, capsys):
    overfits |= {"early_stop_interval": 3, "resume_from_checkpoint": "auto"}
    assert main(flags(overfits | {"events_file": tmp_path / "events"})) == 0
    found = scores(overfits["output_dir"])
    step = lowest(found)
    assert (max(found), saved(overfits["output_dir"])) == (step + 3, [step, step + 3])
    assert f"after step {step + 3} of 12: eval_loss has not improved for 3 validations" in capsys.readouterr().out
    last_event = json.loads((tmp_path / "events").read_text().splitlines()[-1])
    assert last_event["best_checkpoint"] == str(overfits["output_dir"] / f"checkpoint-{step}")

    for stop in (step, step + 3):
        shutil.rmtree(overfits["output_dir"])
        with pytest.raises(KeyboardInterrupt):
            longspan.sft(**overfits, callbacks=[Interrupt(stop)])
        result = longspan.sft(**overfits)
        assert (scores(result.output_dir), step_of(result.best_checkpoint)) == (found, step)
        assert step_of(result.checkpoint) == step + 3
    assert longspan.sft(**overfits) == result
    assert "To go on, raise --early_stop_interval" in capsys.readouterr().out
    assert step_of(longspan.sft(**overfits | {"early_stop_interval": 0}).checkpoint) == 12


class SavesOnRankOne(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_save = state.global_step == 1


def train(options):
    return longspan.sft(**options, callbacks=[SavesOnRankOne] if os.environ["RANK"] == "1" else [])


@pytest.mark.ranks
@pytest.mark.parametrize("shard", ["full", pytest.param("optimizer", marks=pytest.mark.exhaustive)])
def test_sharded_ranks_validate_save_and_stop_early_together(overfits, shard):
    changes = {"early_stop_interval": 2, "load_best_model_at_end": True, "shard": shard}
    result, other = on_ranks(2, train, overfits | changes | {"gradient_accumulation_steps": 1})
    step = lowest(scores(result.output_dir))
    assert result == other
    assert (step_of(result.checkpoint), saved(result.output_dir)) == (step, [1, step, step + 2])
