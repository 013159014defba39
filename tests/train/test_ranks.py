"""`sft` on ranks that a launcher has started, as under torchrun."""

import json
import os
import shutil
import signal
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import longspan
from longspan import Failed, Refused
from longspan.commands.cli import main
from longspan.dataset.batches import deal
from longspan.launch.heartbeat import Heartbeat
from longspan.launch.watchdog import TICK, Watchdog
from longspan.parallel.ranks import Ranks
from longspan.runs.manifest import find_damage
from longspan.train.checkpoints.checkpoint import Saver, seal
from longspan.train.loop import Loop
from longspan.train.setup import load_data, set_up
from tests.helpers import chat, flags, read_log, relative_error, write_jsonl
from tests.ranks import on_ranks, started


@pytest.fixture
def options(options):
    """Options for SGD without clipping, so that any error in a gradient's scale shows in the weights."""
    idle = {"input_ids": [3, 4, 5], "labels": [-100] * 3}
    records = [chat("Clause. " * (3 * index) + "How long?", f"{10**index} days.") for index in range(4)]
    write_jsonl(options["dataset"], [*records, idle, {"input_ids": [7, 8]}, {"input_ids": list(range(50))}])
    del options["gradient_accumulation_steps"]
    return options | {"optim": "sgd", "max_grad_norm": 0, "lora_dropout": 0, "tile_size": 16}


def weights(checkpoint):
    (path,) = checkpoint.glob("*model.safetensors")
    return load_file(path)


def assert_same_run(got, want):
    for key, names in (("loss", ["loss", "grad_norm", "token_acc", "epoch"]), ("eval_loss", ["eval_loss"])):
        for line, wanted in zip(read_log(got.output_dir, key), read_log(want.output_dir, key), strict=True):
            assert [line[name] for name in names] == pytest.approx([wanted[name] for name in names], rel=1e-4)
    assert relative_error(weights(got.checkpoint), weights(want.checkpoint)) < 1e-5


def train_each(runs):
    return [longspan.sft(**run) for run in runs]


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (2, [(2, "auto", "lora"), (2, "gather", "full"), (1, "auto", "full")]),
        (3, [(3, "auto", "full"), (3, "ulysses", "lora")]),
        pytest.param(
            4,
            [(2, "auto", "full"), (2, "gather", "lora"), (4, "auto", "lora"), (1, "auto", "lora")],
            marks=pytest.mark.exhaustive,
        ),
    ],
)
@pytest.mark.ranks
def test_every_layout_trains_as_one_stock_process_does(options, tmp_path, ranks, layouts):
    """Seven rows in steps of four: a short last step, rows without labels, and groups without a row."""
    options |= {"val_dataset": options["dataset"], "eval_steps": 2, "per_device_eval_batch_size": 2}
    runs = [
        options
        | {"sequence_parallel_size": size, "sequence_parallel_mode": mode, "tuner_type": tuner}
        | {"gradient_accumulation_steps": 4 * size // ranks, "output_dir": tmp_path / str(index)}
        | ({"engine": "stock"} if (size, tuner) == (1, "full") else {})
        for index, (size, mode, tuner) in enumerate(layouts)
    ]
    first, *others = on_ranks(ranks, train_each, runs)
    assert all(results == first for results in others)
    options |= {"engine": "stock", "gradient_accumulation_steps": 4}
    stock = {x: longspan.sft(**options | {"tuner_type": x, "output_dir": tmp_path / x}) for x in ("lora", "full")}
    for result, (_, _, tuner) in zip(first, layouts, strict=True):
        assert_same_run(result, stock[tuner])
        assert all(0 < line["comm_share"] < 1 for line in read_log(result.output_dir))
    assert "comm_share" not in read_log(stock["lora"].output_dir)[0]


def test_rows_are_dealt_by_length(options):
    rows = set_up(options).data.train
    hands = deal(rows, 2)
    assert sorted(row.place for hand in hands for row in hand) == sorted(row.place for row in rows)
    assert abs(sum(map(len, hands[0])) - sum(map(len, hands[1]))) < 25 < len(rows[3]) - len(rows[2]) + 1


def at_step(step, rank, action):
    """Patches this process so that one rank does something in the middle of a step's forward pass."""
    call, pending = Loop._call, [(step, rank)]

    def hooked(loop, *arguments):
        if (loop.step + 1, dist.get_rank()) in pending:
            pending.clear()
            layer = loop.model.get_decoder().layers[1]

            def once(*_):
                handle.remove()
                action()

            handle = layer.register_forward_pre_hook(once)
        return call(loop, *arguments)

    return mock.patch.object(Loop, "_call", hooked)


def stop_then_resume(options):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with at_step(2, 1, lambda: signal.raise_signal(signal.SIGTERM)), pytest.raises(KeyboardInterrupt):
        longspan.sft(**options)
    return longspan.sft(resume_from_checkpoint=options["output_dir"] / "checkpoint-2", sequence_parallel_size=1)


@pytest.mark.ranks
def test_a_signal_to_one_rank_stops_all_and_the_run_resumes_on_another_layout(options, tmp_path):
    options |= {"optim": "adamw", "learning_rate": 1e-3, "gradient_accumulation_steps": 3}
    whole = longspan.sft(**options | {"output_dir": tmp_path / "whole"})
    resumed, _ = on_ranks(2, stop_then_resume, options | {"sequence_parallel_size": 2})
    assert_same_run(resumed, whole)
    # From two data-parallel ranks back to one, with the same three rows a step.
    longer = [longspan.sft(resume_from_checkpoint=run.checkpoint, max_steps=6) for run in (resumed, whole)]
    assert_same_run(*longer)


@pytest.mark.ranks
def test_a_checkpoint_from_before_ranks_resumes_on_them(options, tmp_path):
    whole = longspan.sft(**options | {"gradient_accumulation_steps": 3, "save_steps": 2})
    old = shutil.copytree(whole.output_dir / "checkpoint-2", tmp_path / "old/checkpoint-2")
    new_keys = {"rows_per_step", "sequence_parallel_size", "sequence_parallel_mode", "ddp_timeout"}
    (old / "manifest.json").unlink()
    for name in ("args.json", "training/state.json"):
        content = json.loads((old / name).read_text())
        (old / name).write_text(json.dumps({key: content[key] for key in content.keys() - new_keys}))
    seal(old, Ranks())
    (resumed,), _ = on_ranks(2, train_each, [{"resume_from_checkpoint": old}])
    assert relative_error(weights(resumed.checkpoint), weights(whole.checkpoint)) < 1e-5


def refusals(options, other_data, other_model):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # after a failure on NCCL a process cannot join another job
    rank = int(os.environ["RANK"])
    for changes, message in (
        ({"sequence_parallel_size": 3}, r"3 does not divide the job's 2 ranks.*\(1, 2\)"),
        ({"sequence_parallel_size": 2, "engine": "stock"}, "Only the tiled engine"),
        ({"dataset": "absent.jsonl"} if rank else {}, "absent.jsonl does not exist"),
        ({"dataset": other_data} if rank else {}, "differ in the training rows"),
        ({"val_dataset": other_data if rank else options["dataset"]}, "differ in the validation rows"),
        ({"seed": rank}, "differ in --seed: 0 on rank 0, 1 on rank 1"),
        ({"model": other_model} if rank else {}, "different weights"),
    ):
        with pytest.raises(Refused, match=message):
            longspan.sft(**options | changes)


@pytest.mark.ranks
def test_every_rank_is_refused_what_one_finds(options, tmp_path):
    model = shutil.copytree(options["model"], tmp_path / "other")
    save_file({name: x * 2 for name, x in weights(model).items()}, model / "model.safetensors", {"format": "pt"})
    on_ranks(2, refusals, options, write_jsonl(tmp_path / "other.jsonl", [chat("a", "b")]), model)
    assert not options["output_dir"].exists()


def planted():
    raise ZeroDivisionError("planted")


FAULTS = {
    "raises": planted,
    "is killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "hangs": lambda: threading.Event().wait(),
    "is frozen": lambda: os.kill(os.getpid(), signal.SIGSTOP),
}


def command_with_fault(options, fault, culprit, folder):
    for number, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    train_step = Loop._train_step

    def impatient_at_the_fault(loop):
        """Shorten the timeout only when the fault happens, so that a slow machine is not taken for a stalled one."""
        if loop.step == 2 and fault in ("hangs", "is frozen"):
            loop.world.everyone.gather(None)
            loop.world.heartbeat.timeout = 3
        return train_step(loop)

    with at_step(3, culprit, FAULTS[fault]), mock.patch.object(Loop, "_train_step", impatient_at_the_fault):
        status = main(flags(options))
    sys.stdout.flush()
    os._exit(status)


@pytest.mark.parametrize(
    ("fault", "culprit", "size", "message"),
    [
        ("raises", 1, 2, "Rank 1 failed:\nTraceback"),
        ("raises", 0, 1, "Rank 0 failed:\nTraceback"),
        ("is killed", 0, 2, "Rank 0 has died"),
        ("hangs", 1, 2, "Rank 1 has stalled for 3 seconds"),
        ("is frozen", 1, 2, "Rank 1 has not answered for 3 seconds"),
    ],
)
@pytest.mark.faults
def test_when_a_rank_fails_the_others_end_say_why_once_and_save(options, tmp_path, fault, culprit, size, message):
    options |= {"sequence_parallel_size": size, "tuner_type": "full", "lr_scheduler_type": "constant"}
    options |= {"gradient_accumulation_steps": 2 * size}
    with started(2, command_with_fault, options, fault, culprit, tmp_path) as (processes, _):
        for rank, process in enumerate(processes):
            if rank != culprit or not fault.startswith("is "):
                process.join(60)
                assert process.exitcode == 1
    errors, shown = (tmp_path / "err").read_text(), (tmp_path / "out").read_text()
    assert errors.startswith(f"longspan: {message}")
    assert errors.count("longspan: ") == shown.count("step 2/4") == shown.count("saved ") == 1
    assert {"raises": "ZeroDivisionError: planted", "hangs": "threading.Event().wait()"}.get(fault, "") in errors
    rescued = options["output_dir"] / "checkpoint-2"
    assert not find_damage(rescued)
    options |= {"sequence_parallel_size": 1, "gradient_accumulation_steps": 4, "max_steps": 2}
    want = longspan.sft(**options | {"output_dir": tmp_path / "want"})
    assert relative_error(weights(rescued), weights(want.checkpoint)) < 1e-5


def dies_at_once(options):
    rank, die = int(os.environ["RANK"]), (lambda *_: FAULTS["is killed"]())
    with mock.patch("longspan.train.job.set_up", set_up if rank else die), pytest.raises(Failed) as failure:
        longspan.sft(**options)
    return str(failure.value)


@pytest.mark.faults
def test_a_rank_that_dies_before_it_was_ever_seen_alive_is_named(options):
    with started(2, dies_at_once, options) as (_, pipes):
        error, message = pipes[1].recv()
    assert not error
    assert message.startswith("Rank 0 has died")


def slow_but_well(options):
    """Train slowly but without stalling, ticking the watchdog by hand. Returns the stalls that it reported."""
    watchdogs, found = [], {"tokenising": set(), "saving": set(), "computing": set()}

    def pass_time(doing, seconds):
        (watchdog,) = watchdogs
        watchdog._heartbeat.timeout = 10
        for _ in range(int(seconds / TICK)):
            watchdog._status_store.count(f"pulse/{1 - dist.get_rank()}", 1)  # as the other rank's watchdog would
            found[doing].add(watchdog._find_stall())

    def slowly(function, doing):
        def slow(*arguments, **more):
            pass_time(doing, 15)
            return function(*arguments, **more)

        return slow

    def plodding(loop, *arguments):
        loop.model.get_decoder().layers[0].register_forward_pre_hook(lambda *_: pass_time("computing", 1))
        return call(loop, *arguments)

    call = Loop._call
    with (
        mock.patch.object(Watchdog, "_watch", lambda watchdog: watchdogs.append(watchdog)),
        mock.patch("longspan.train.setup.load_data", slowly(load_data, "tokenising")),
        mock.patch.object(Saver, "save", slowly(Saver.save, "saving")),
        mock.patch.object(Loop, "_call", plodding),
    ):
        longspan.sft(**options)
    return found


@pytest.mark.ranks
def test_a_rank_that_tokenises_saves_or_works_slowly_has_not_stalled(options):
    write_jsonl(options["dataset"], [{"input_ids": list(range(96))}] * 2)
    leader, _ = on_ranks(2, slow_but_well, options | {"max_steps": 1})
    assert leader == {"tokenising": {None}, "saving": {None}, "computing": {None}}


def with_own_clock(options):
    """Use fake clocks: rank 0's advances only inside a layer, and rank 1's only in collectives, and far faster."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a GPU's waits are timed by its stream
    clock, leads = SimpleNamespace(now=0.0), os.environ["RANK"] == "0"
    clock.perf_counter = lambda: clock.now
    collective, call = Heartbeat.collective, Loop._call

    @contextmanager
    def waiting(heartbeat):
        with collective(heartbeat):
            yield
            clock.now += 0 if leads else 100

    def working(*arguments):
        clock.now += 1 if leads else 0
        return call(*arguments)

    with (
        mock.patch("longspan.train.loop.time", clock),
        mock.patch("longspan.launch.heartbeat.time", clock),
        mock.patch.object(Heartbeat, "collective", waiting),
        mock.patch.object(Loop, "_call", working),
    ):
        return longspan.sft(**options)


@pytest.mark.ranks
def test_comm_share_is_the_mean_of_each_ranks_share_of_its_own_time(options):
    result, _ = on_ranks(2, with_own_clock, options | {"sequence_parallel_size": 2, "max_steps": 2})
    assert [line["comm_share"] for line in read_log(result.output_dir)] == [0.5, 0.5]


def overflowing(options):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with pytest.raises(Failed, match=r"loss of step 1 is not finite"):
        longspan.sft(**options | {"model": options["model"].with_name("broken"), "add_version": True})
    options |= {"torch_dtype": "float16", "add_version": True}
    return [longspan.sft(**options, sequence_parallel_size=size) for size in (1, 2)]  # at first one rank has no row


@pytest.mark.ranks
def test_ranks_agree_on_what_is_not_finite(options, tmp_path):
    write_jsonl(options["dataset"], [{"input_ids": [3, 4]}])
    options |= {"model": shutil.copytree(options["model"], tmp_path / "model"), "max_steps": 2}
    broken = shutil.copytree(options["model"], tmp_path / "broken")
    tensors = weights(broken)
    tensors["model.norm.weight"][0] = float("nan")
    save_file(tensors, broken / "model.safetensors", {"format": "pt"})
    for result in on_ranks(2, overflowing, options)[0]:
        first, second = read_log(result.output_dir)
        assert second["loss"] < first["loss"] - 0.02


def dies_while_saving(options):
    # Seconds to wait for a rank that is silent while saving.
    mock.patch("longspan.launch.status_store.GRACE", 1).start()
    if os.environ["RANK"] == "0":
        mock.patch("longspan.train.checkpoints.checkpoint.seal", lambda *_: FAULTS["is killed"]()).start()
    os._exit(main(flags(options)))


@pytest.mark.faults
def test_another_rank_saves_when_the_leader_dies_at_it(options):
    with started(2, dies_while_saving, options) as (processes, _):
        processes[1].join(60)
        assert processes[1].exitcode == 1
    assert not find_damage(options["output_dir"] / "checkpoint-4")
    longspan.sft(resume_from_checkpoint=options["output_dir"] / "checkpoint-4", max_steps=5)
    assert not list(options["output_dir"].glob(".partial*"))
