"""A run is killed at random moments, and started again each time with the same command."""

import itertools
import os
import random
import signal
import sys
from multiprocessing.connection import wait
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import longspan
from longspan import Refused
from longspan.runs.names import checkpoints_in
from longspan.train.checkpoints.folder import open_folder
from longspan.train.checkpoints.manager import CheckpointManager
from longspan.train.loop import Loop
from longspan.train.setup import set_up
from tests.helpers import read_log, relative_error, tiny_model
from tests.ranks import on_ranks, started

KILLS, STEPS = 10, 10
WHILE_SAVING = "when a checkpoint is half written"
SHARDED = {"shard": "full", "sequence_parallel_size": 2, "tp_size": 1}
OTHERS = [
    (2, SHARDED),
    (1, {"shard": "none", "sequence_parallel_size": 1, "tp_size": 1}),
    (2, {"shard": "none", "sequence_parallel_size": 1, "tp_size": 2}),
    (2, {"shard": "optimizer", "sequence_parallel_size": 1, "tp_size": 1}),
]


def train(options, victim=None, moment=None, spared=0):
    """Train, and kill the rank `victim` at its Python call number `moment`. Returns the number of calls counted.

    Counting starts once `spared` checkpoints have been saved. The moment may also be `WHILE_SAVING`.
    """
    calls, run, save, saves = itertools.count(), Loop.run, CheckpointManager.save, []
    is_victim = int(os.environ["RANK"]) == victim

    def count(*_):
        number = next(calls)
        is_saving = moment == WHILE_SAVING and number % 20 == 0 and any(options["output_dir"].glob(".partial-*/*"))
        if is_victim and (number == moment or is_saving):
            os.kill(os.getpid(), signal.SIGKILL)

    def counted(loop):
        sys.settrace(None if spared else count)
        return run(loop)

    def saving(*arguments, **keywords):
        checkpoint = save(*arguments, **keywords)
        saves.append(checkpoint)
        if len(saves) == spared:
            sys.settrace(count)
        return checkpoint

    with mock.patch.object(Loop, "run", counted), mock.patch.object(CheckpointManager, "save", saving):
        longspan.sft(**options)
    return next(calls)


def spoil(checkpoint, truncate):
    path = max(checkpoint.rglob("*.safetensors"), key=lambda path: (truncate == (path.parent == checkpoint), path.name))
    data = path.read_bytes()
    path.write_bytes(data[:-9] if truncate else data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])


@pytest.mark.parametrize(
    "layouts",
    [[(2, SHARDED)], pytest.param(OTHERS, marks=pytest.mark.exhaustive)],
    ids=["same layout", "other layouts"],
)
@pytest.mark.faults
def test_a_killed_run_ends_with_the_unbroken_runs_weights(options, tmp_path, layouts):
    is_same, folder = len(layouts) == 1, options["output_dir"]
    options |= {"max_steps": STEPS, "save_steps": 1, "save_total_limit": 3, "resume_from_checkpoint": "auto"}
    options |= {"tile_size": 128, "learning_rate": 1e-3} | ({} if is_same else {"tuner_type": "full"})
    calls = min(on_ranks(2, train, options | SHARDED | {"output_dir": tmp_path / "whole"}, None, None, STEPS - 1))
    chance = random.Random(0)
    for kill, (ranks, layout) in zip(range(KILLS), itertools.cycle(layouts)):
        if checkpoints_in(folder):
            options.pop("gradient_accumulation_steps", None)
        elif layout["shard"] == "optimizer":  # two data-parallel groups; no checkpoint sets a first run's rows per step
            layout = layout | {"gradient_accumulation_steps": 1}
        victim, moment = chance.randrange(ranks), chance.randrange(int(0.9 * calls / (3 - ranks)))
        if kill == 4:  # the number of calls differs between machines, so chance alone may never hit a save
            victim, moment = 0, WHILE_SAVING
        with started(ranks, train, options | layout, victim, moment, kill % 3 == 0) as (processes, _):
            assert wait([processes[victim].sentinel], timeout=300)
            processes[victim].join()
            assert processes[victim].exitcode == -signal.SIGKILL
        assert moment != WHILE_SAVING or any(folder.glob(".partial-*"))
        if kill in (6, 9):
            spoil(checkpoints_in(folder)[0], truncate=kill == 6)
    on_ranks(2, train, options | SHARDED)

    got, want = (load_file(next(x.glob(f"checkpoint-{STEPS}/*.safetensors"))) for x in (folder, tmp_path / "whole"))
    assert all(torch.equal(got[name], want[name]) for name in want) if is_same else relative_error(got, want) < 1e-5
    lines, wanted = read_log(folder), read_log(tmp_path / "whole")
    assert [line["global_step"] for line in lines] == list(range(1, STEPS + 1))
    assert [x["loss"] for x in lines] == pytest.approx([x["loss"] for x in wanted], rel=0 if is_same else 1e-4, abs=0)


def test_auto_starts_afresh_beside_damaged_checkpoints_and_keeps_them(options, capsys):
    spoil(longspan.sft(**options).checkpoint, truncate=True)
    longspan.sft(**options | {"resume_from_checkpoint": "auto", "max_steps": 2})
    assert "Passed over" in capsys.readouterr().out
    (aside,) = options["output_dir"].glob("damaged-*")
    assert sorted(path.name for path in aside.iterdir()) == ["args.json", "checkpoint-4", "logging.jsonl"]
    assert len(read_log(options["output_dir"])) == 2


def test_changed_weights_of_the_base_model_are_refused(options, tmp_path):
    checkpoint = longspan.sft(**options).checkpoint
    other = tiny_model("llama", vocab_size=260, initializer_range=0.11, tie_word_embeddings=True)
    other.save_pretrained(tmp_path / "other")
    for path in options["model"].glob("*"):
        if "model.safetensors" not in path.name:
            (tmp_path / "other" / path.name).write_bytes(path.read_bytes())
    with pytest.raises(Refused, match=r"weights of .*other differ"):
        longspan.sft(resume_from_checkpoint=checkpoint, model=tmp_path / "other", max_steps=5)


def test_two_runs_cannot_write_to_one_folder(options):
    setup = set_up(options)
    with open_folder(setup.folder, setup.options, None), pytest.raises(Refused, match="Another run is writing"):
        longspan.sft(**options)
