"""Two ranks on NCCL."""

import os
from unittest import mock

import pytest
import torch

import longspan
from longspan.launch.heartbeat import Heartbeat
from longspan.train import job
from longspan.train.loop import Loop
from tests.gpu.test_commands import losses
from tests.helpers import read_log
from tests.ranks import on_ranks
from tests.train.test_layouts import check_against_stock, saved_model

pytestmark = pytest.mark.cuda(2)


@pytest.mark.ranks
def test_every_layout_gives_the_stock_gradients(options, tmp_path):
    options |= {
        "model": saved_model(tmp_path / "model", num_hidden_layers=3),
        "torch_dtype": "float32",
        "lora_dropout": 0,
        "max_steps": 2,
    }
    options |= {"gradient_accumulation_steps": 5, "tile_size": 48, "tuner_type": "lora", "max_grad_norm": 0.1}
    layouts = [
        {"sequence_parallel_size": 2, "keep_layers": 1.5},
        {"sequence_parallel_size": 2, "shard": "full", "tuner_type": "full", "offload_optimizer": True},
        {"shard": "full", "gradient_accumulation_steps": 3, "keep_inputs": 1, "offload": "cpu"},
        {"shard": "full", "gradient_accumulation_steps": 3, "tile_size": "auto"},
        {"tp_size": 2, "tile_size": "auto"},
    ]
    check_against_stock(2, [options | layout for layout in layouts], tmp_path)


@pytest.mark.ranks
def test_the_launcher_runs_zero_3_in_bf16_as_one_rank_does(options, monkeypatch):
    options |= {"lora_dropout": 0, "max_steps": 3, "learning_rate": 0.003}
    wanted = losses(options)
    monkeypatch.setenv("NPROC_PER_NODE", "2")
    found = losses(options, deepspeed="zero3", gradient_accumulation_steps=1)
    assert found == pytest.approx(wanted, abs=0.03)


def with_little_of_everything(options):
    from tests.simulated_gpu.card import card

    os.environ["SIMULATED_NCCL_BYTES"] = str(2**30)
    card.reset("t4")
    card.limit_pinned(0)
    with mock.patch.object(job, "_train", side_effect=job._train) as train:
        log = read_log(longspan.sft(**options).output_dir)
    surveyed = train.call_args.args[0].tiling.estimator.machine.capacity
    return [line["loss"] for line in log], surveyed, card.memory


@pytest.mark.simulated
@pytest.mark.ranks
def test_a_t4_pair_that_cannot_pin_plans_with_what_nccl_has_left(options):
    options |= {"lora_dropout": 0, "max_steps": 2, "learning_rate": 0.003}
    layout = {"sequence_parallel_size": 2, "shard": "full", "offload_optimizer": True}
    wanted = losses(options, torch_dtype="float32")
    for found, surveyed, left in on_ranks(2, with_little_of_everything, options | layout):
        assert left == 13 * 2**30 and surveyed == pytest.approx(left, abs=2**24)
        assert found == pytest.approx(wanted, abs=0.03)


def overflowing_on_rank_1(runs):
    from tests.simulated_gpu.card import card

    card.reset("t4")
    call, counts = Loop._call, []

    def planted(loop, *arguments):
        loss, hits = call(loop, *arguments)
        counts[-1] += 1
        if counts[-1] == 1 and os.environ["RANK"] == "1":
            loss.register_hook(lambda grad: grad * torch.inf)
        return loss, hits

    for run in runs:
        counts.append(0)
        with mock.patch.object(Loop, "_call", planted):
            longspan.sft(**run)
    return counts


@pytest.mark.simulated
@pytest.mark.ranks
def test_ranks_that_make_the_same_calls_give_up_an_overflowed_step_together(options):
    options |= {"max_steps": 1, "add_version": True, "gradient_accumulation_steps": 4}
    options["dataset"].write_text('{"input_ids": [3, 4, 5, 6, 7, 8, 9]}\n' * 80)
    scaled = options | {"per_device_train_batch_size": 10}
    runs = [scaled | layout for layout in ({"sequence_parallel_size": 2}, {"shard": "full"}, {})]
    assert on_ranks(2, overflowing_on_rank_1, runs) == [[5, 5, 8], [5, 5, 5]]


@pytest.mark.simulated
def test_only_the_compute_streams_collectives_count_and_only_once_someone_asks(card):
    def waited(stream):
        with torch.cuda.stream(stream), heartbeat.collective():
            card.milliseconds += 250
        return heartbeat.take_waited()

    heartbeat = Heartbeat()
    heartbeat.gpu = torch.device("cuda", 0)
    assert [waited(x) for x in (None, None, torch.cuda.Stream())] == [0, 0.25, 0]


def with_all_of_the_card(options):
    """What the plan leaves for NCCL, what NCCL took before the first step, and what it took in all."""
    from tests.simulated_gpu.card import card

    os.environ["SIMULATED_NCCL_BYTES"] = str(2**31)
    card.reset("h100")
    seen, train = [], job._train

    def watched(setup, *others):
        seen.extend([setup.tiling.estimator.machine, 80 * 2**30 - card.memory])
        return train(setup, *others)

    with mock.patch.object(job, "_train", watched), mock.patch.object(job, "notify") as notify:
        longspan.sft(**options)
    return *seen, notify.call_args_list[0].args, 80 * 2**30 - card.memory


@pytest.mark.simulated
@pytest.mark.ranks
def test_device_memory_leaves_nccl_what_it_took_and_a_divided_save_connects_nothing(options):
    options |= {"max_steps": 1, "sequence_parallel_size": 2, "shard": "full", "device_memory": "80GiB"}
    for machine, before, notices, after in on_ranks(2, with_all_of_the_card, options):
        assert before == after == 2 * 2**31  # one group serves as the world, the sequence and the replicas
        assert machine.nccl == before and machine.usable == pytest.approx(0.92 * (80 - 0.75 - 4) * 2**30)
        assert not notices
