"""The advice that `plan` gives works when it is followed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import longspan
from longspan.utils.cards import CARDS, find_card
from tests.families import bare_model
from tests.helpers import read_log, tiny_config, write_jsonl
from tests.sizing.test_report import DEEP, ON_GPU

pytestmark = pytest.mark.slow
SEVEN_B = Path(__file__).parents[2] / "benchmarks/shapes/qwen2.5-7b"


def rows_of_lengths(path, *lengths):
    return write_jsonl(path, [{"input_ids": [(at + x) % 90 for x in range(n)]} for at, n in enumerate(lengths)])


@pytest.mark.parametrize(
    ("name", "key"),
    [
        *((key, key) for key in CARDS),
        *[("NVIDIA H100 80GB HBM3", "h100"), ("NVIDIA H100 PCIe", "h100-pcie"), ("NVIDIA A100-SXM4-80GB", "a100")],
        *[("NVIDIA A100-SXM4-40GB", "a100-40gb"), ("Tesla T4", "t4"), ("RTX 4090", "rtx4090"), ("4090", "rtx4090")],
        *[("NVIDIA GeForce RTX 4090 Laptop GPU", None), ("NVIDIA L40", None), ("NVIDIA RTX A1000", None)],
    ],
)
def test_a_card_is_found_by_any_of_its_names(name, key):
    assert find_card(name) == key


def test_a_card_brings_its_memory_dtype_and_rates(plan):
    old, new = (plan(f"{ON_GPU} --gpu {name}").result for name in ("T4", "h100"))
    assert (old["device_capacity_gib"], old["settings"]["torch_dtype"]) == (14.5, "float16")
    assert (new["device_capacity_gib"], new["settings"]["torch_dtype"]) == (pytest.approx(79.1), "bfloat16")
    assert "device" not in new["unchecked"] and "--gpu " not in new["command"]
    assert old["step_seconds"] > 3 * new["step_seconds"]
    unknown = plan("--gpu v100")
    assert unknown.status == 2 and "rtx4090" in unknown.shown


def test_eight_ranks_leave_room_for_nccl_also_in_the_least_memory(plan):
    flags = f"{ON_GPU} --host_memory 512GiB --sequence_parallel_size 8 --max_length 4096 --device_memory"
    found = plan(f"{flags} 80GiB", tiny_config(**DEEP | {"num_hidden_layers": 2}))
    assert found.result["nccl_gib"] >= 4
    assert float(re.search(r"of ([\d.]+) usable", found.line(r"device +[\d.]+"))[1]) <= 0.92 * (80 - 0.75 - 4)
    assert found.result["least_device_memory_gib"] > found.result["least_device_gib"] + 4.75


@pytest.mark.exhaustive
def test_the_layout_for_a_million_tokens_is_the_fastest():
    asked = {"model": SEVEN_B, "max_length": 2**20, "gpus": 8, "host_memory": "512GiB"}
    best = longspan.plan(**asked)["step_seconds"]
    others = [longspan.plan(**asked, sequence_parallel_size=x)["step_seconds"] for x in (1, 8)]
    assert best <= 1.02 * min(others) < max(others)


def test_rows_too_few_for_the_gpus_are_shared_and_the_runs_time_follows_their_lengths(plan, tmp_path):
    config = tiny_config(**DEEP | {"num_hidden_layers": 2})
    one = rows_of_lengths(tmp_path / "one.jsonl", 32000)
    assert plan(f"{ON_GPU} --gpus 2 --dataset {one} --gpu t4", config).result["layout"]["sequence_parallel_size"] == 2

    flags = f"{ON_GPU} --gradient_accumulation_steps 2 --num_train_epochs 3 --dataset"
    equal = plan(f"{flags} {rows_of_lengths(tmp_path / 'equal.jsonl', *[8000] * 4)}", config)
    assert equal.result["steps"] == 6 and " for 6 steps: estimated" in equal.line("whole run")
    assert equal.result["run_seconds"] == pytest.approx(6 * equal.result["step_seconds"])
    unequal = plan(f"{flags} {rows_of_lengths(tmp_path / 'unequal.jsonl', 8000, *[1000] * 3)}", config).result
    assert 0.25 < unequal["run_seconds"] / equal.result["run_seconds"] < 0.4


@pytest.mark.exhaustive
def test_sparse_attention_is_not_priced_as_dense(plan):
    config = bare_model("deepseek_v32", max_position_embeddings=2**20, pad_token_id=0).config
    flags = "--device cuda --tile_size 4096 --max_length 65536"
    few = plan(flags, config).result["call_seconds"]
    config.index_topk = 2048
    assert plan(flags, config).result["call_seconds"] > 1.05 * few


@pytest.mark.exhaustive
def test_the_command_runs_as_it_is_printed_with_the_rope_scaling_that_it_needs(options):
    rows_of_lengths(options["dataset"], 600)
    command = longspan.plan(**options | {"max_length": 1024, "max_steps": 1, "tile_size": 256}, device="cpu")["command"]
    assert command.startswith("CUDA_VISIBLE_DEVICES= longspan sft ")
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(command, shell=True, env=variables, check=True, capture_output=True)
    assert len(read_log(options["output_dir"])) == 1
    assert json.loads((options["output_dir"] / "args.json").read_text())["rope_scaling"]["factor"] == 2


def test_the_command_has_the_ranks_that_were_planned_for_and_no_yarn_that_sft_would_refuse(plan, monkeypatch):
    scaled = tiny_config(rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0})
    monkeypatch.setenv("NPROC_PER_NODE", "4")
    assert re.fullmatch(
        "NPROC_PER_NODE=4 longspan sft .* 600 --rope_scaling none",
        plan(f"{ON_GPU} --max_length 600", scaled).result["command"],
    )
    many = plan(f"{ON_GPU} --gpus 16 --sequence_parallel_size 2 --tp_size 1", tiny_config()).result["command"]
    assert many.startswith("NNODES=2 NODE_RANK=$NODE_RANK MASTER_ADDR=$MASTER_ADDR NPROC_PER_NODE=8 longspan")


@pytest.mark.parametrize(("lengths", "said"), [((30000, 100), "delete, which drops 1 of 2 rows"), ((30000,), "split.")])
def test_no_remedy_drops_every_row(plan, tmp_path, lengths, said):
    rows = rows_of_lengths(tmp_path / "rows.jsonl", *lengths)
    verdict = plan(f"{ON_GPU} --device_memory 2GiB --offload none --keep_inputs 32 --dataset {rows}").result["verdict"]
    assert f"--truncation_strategy {said}" in verdict
    assert ("delete" in verdict) == (len(lengths) > 1)


def test_a_remedy_keeps_to_the_given_number_of_gpus(plan, monkeypatch):
    monkeypatch.setenv("NPROC_PER_NODE", "3")
    found = plan(f"{ON_GPU} --device_memory 4.6GiB --offload none --keep_attention true").result
    assert [x for x in found["remedies"] if "sequence" in x] == ["--sequence_parallel_size 3"]
