"""Checks the figures that `plan` prints, by planning again with them or by comparing them with a real call."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import longspan
from longspan.engine.offload.disk import DiskTier
from longspan.engine.planner.meter import Meter
from longspan.ui.values import to_flags
from tests.engine.test_offload import written  # noqa: F401
from tests.families import FEATURES, bare_model
from tests.helpers import byte_tokenizer, chat, random_ids, read_log, tiled, tiny_config, tiny_model, write_jsonl
from tools.defaults import FILLED

pytestmark = pytest.mark.slow
# A model that is cheap to trace, but has so many layers that a row of 32,768 tokens stores 4 GiB of activations.
DEEP = {"hidden_size": 1024, "head_dim": 256, "num_hidden_layers": 32, "max_position_embeddings": 32768}
ON_GPU = "--device cuda --tile_size 1024 --target_modules q_proj"


@pytest.mark.parametrize("is_enough", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_the_least_memory_is_enough_and_a_little_less_is_not(plan, is_enough):
    flags = f"{ON_GPU} --host_memory 64GiB --device_memory"
    roomy = plan(f"{flags} 3GiB")
    least, budget = roomy.result["least_device_gib"], roomy.result["least_device_memory_gib"]
    assert least < roomy.result["device_gib"] / 2
    assert re.search(rf"\ndevice +{least:.2f} +{roomy.result['device_gib']:.2f}  total, of ", roomy.shown)
    assert budget <= float(re.search(r"--device_memory ([\d.]+)GiB", roomy.line("least"))[1]) < budget + 0.1
    assert roomy.line("planned").startswith(f"uses {roomy.result['device_gib'] - least:.2f} GiB more, to run faster: ")
    assert "GiB less is offloaded" in roomy.line("planned")
    tight = plan(f"{flags} {budget + (0.001 if is_enough else -0.01):.4f}GiB").result
    assert (tight["fits"], "a larger GPU" in tight["verdict"]) == (is_enough, not is_enough)
    assert tight["device_gib"] == pytest.approx(least, rel=0.01)


@pytest.mark.exhaustive
@pytest.mark.parametrize("has_room", [True, False])
def test_the_least_memory_has_small_tiles_and_holds_what_the_host_and_disk_cannot(plan, monkeypatch, has_room):
    monkeypatch.setattr("longspan.sizing.machine.free_space", lambda _: 2**36 if has_room else 2**28)
    flags = "--device cuda --target_modules q_proj --keep_inputs 32 --host_memory 5GiB --offload_dir . --device_memory"
    roomy = plan(f"{flags} 24GiB")
    assert ("tiles of 2048; activations are" in roomy.line("least")) == has_room
    budget = roomy.result["least_device_memory_gib"]
    assert [plan(f"{flags} {budget + x:.4f}GiB").status for x in (0.001, -0.03)] == [0, 1]


def test_nothing_is_said_to_fit_a_resource_that_is_not_checked(plan):
    blind = plan(f"{ON_GPU} --device_memory 2GiB --keep_inputs 32")
    assert (blind.status, blind.result["unchecked"]) == (0, ["host", "disk"])
    assert "It fits" not in blind.shown
    needed = re.search(r"needs a machine with ([\d.]+) GiB of host memory, which was not checked", blind.shown)[1]
    assert blind.result["max_length_that_fits"] < blind.result["max_length"]
    assert blind.result["longest_limited_by"] == "device"

    told = plan(f"{ON_GPU} --device_memory 2GiB --keep_inputs 32 --host_memory {needed}GiB")
    assert told.result["verdict"].startswith("It fits.")
    assert (told.result["host_gib"], told.result["disk_gib"]) == (blind.result["host_gib"], 0)
    assert (told.result["max_length_that_fits"], told.result["longest_limited_by"]) == (32768, "model")
    assert re.search(r"made for memory would hold [\d,]+ tokens, limited by the host's", told.line("longest row"))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("flags", "limit", "unchecked"),
    [
        ("--offload none", "device", ["host", "disk"]),
        ("--host_memory 8GiB", "host", ["disk"]),
        ("--host_memory 8GiB --offload_dir .", "disk", []),
    ],
)
def test_the_longest_row_fits_and_a_longer_one_lacks_what_is_named(plan, monkeypatch, flags, limit, unchecked):
    monkeypatch.setattr("longspan.sizing.machine.free_space", lambda _: 2**32)
    flags = f"{ON_GPU} --device_memory 3GiB {flags} --rope_scaling yarn --max_length"
    config = tiny_config(**DEEP | {"max_position_embeddings": 512})
    longer = plan(f"{flags} 1024", config)
    longest = longer.result["max_length_that_fits"]
    assert (longer.result["longest_limited_by"], longer.result["unchecked"]) == (limit, unchecked)
    assert longer.line("longest row").startswith(f"{longest:,} tokens, limited by the {limit}")
    verdicts = [plan(f"{flags} {x}", config).result["verdict"] for x in (longest, int(1.02 * longest))]
    assert [x.startswith("It fits.") for x in verdicts] == [True, False]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        ("--max_length 2000", 512),
        ("--rope_scaling yarn --max_model_len 1000", 1000),
        ('--rope_scaling {"rope_type":"linear","factor":3}', 1536),
    ],
)
def test_the_longest_row_is_no_more_than_the_model_is_made_for(plan, flags, limit):
    found = plan(f"{ON_GPU} {flags}", tiny_config())
    assert (found.result["max_length_that_fits"], found.result["longest_limited_by"]) == (limit, "model")
    assert found.result["unchecked"] == ["device", "host", "disk"]
    assert "needs a GPU of 80 GiB, which was not checked: set --device_memory" in found.result["verdict"]


def test_a_length_that_sft_refuses_is_not_planned(plan):
    found = plan("--max_length 2000", tiny_config("gpt2"))
    assert found.status == 2
    assert "cannot be extended. To shorten the rows instead, set --max_length 512" in found.shown


@pytest.mark.exhaustive
def test_the_longest_pair_has_room_for_its_rejected_reply(plan):
    flags = f"{ON_GPU} --device_memory 2GiB --offload none --keep_inputs 32 --rlhf_type orpo --max_length"
    longest = plan(f"{flags} 4096").result["max_length_that_fits"]
    assert [plan(f"{flags} {x}").status for x in (longest, int(1.02 * longest))] == [0, 1]


def test_a_short_host_gets_advice_about_the_host_and_decimal_sizes_a_note(plan):
    flags = f"{ON_GPU} --max_length 64 --offload_weights true --device_memory 24GB --host_memory"
    short = plan(f"{flags} 4.4GiB")
    verdict = short.result["verdict"]
    assert (short.status, short.result["longest_limited_by"]) == (1, "host")
    assert "--offload_weights false" in short.result["remedies"]
    assert "4 GiB for the process" in verdict
    assert not re.search("larger (GPU|device)|It would fit", verdict)  # the disk is not checked
    assert "note: --device_memory 24GB is 22.35 GiB, which is 1.65 GiB less than 24GiB" in short.shown
    assert "usable: 22.35 less 0.75 GiB for CUDA and 8% of headroom" in short.shown
    assert "--host_memory" not in " ".join(short.result["notices"])
    needed = re.search(r"a machine with ([\d.]+) GiB of host memory", verdict)[1]
    assert 0 <= 0.92 * float(needed) - 4 - short.result["host_gib"] < 0.1


def test_a_plan_gives_each_devices_share_beside_the_tile_and_the_rows_of_a_step(plan):
    found = plan(f"{ON_GPU} --gpus 4 --sequence_parallel_size 2 --max_length 501", tiny_config())
    assert (found.result["shard_len"], found.result["settings"]["tile_size"]) == (251, 1024)
    assert found.line("length").startswith("seq_len=501 → shard_len=251 ")
    assert found.line("tile size").startswith("1024 ")
    assert "for a batch of 1 row, " in found.line("time")
    assert "for a step of 16 rows over 2 data-parallel groups" in found.line("time")
    assert found.result["step_seconds"] == pytest.approx(8 * found.result["call_seconds"], rel=1e-3)


@pytest.mark.exhaustive
def test_a_step_has_no_more_rows_than_the_data(plan, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": [x] * 100} for x in range(3)])
    found = plan(f"{ON_GPU} --dataset {rows} --gradient_accumulation_steps 16", tiny_config())
    assert (found.result["shard_len"], found.result["rows_per_step"]) == (100, 3)
    assert found.result["step_seconds"] == pytest.approx(3 * found.result["call_seconds"])


def test_sft_says_the_same_of_shares_and_sizes(options, capsys):
    longspan.sft(**options | {"max_steps": 1, "device_memory": "24GB"})
    shown = " ".join(capsys.readouterr().out.split())
    assert "seq_len=137 → shard_len=137 " in shown
    assert "tile size 32 " in shown
    assert "24GB is 22.35 GiB" in shown


@pytest.mark.filterwarnings("error:Cannot trace")
@pytest.mark.parametrize(
    ("family", "tuner"),
    [
        pytest.param(family, tuner, marks=[] if (family, tuner) == ("qwen2", "full") else [pytest.mark.exhaustive])
        for family in FEATURES
        for tuner in ("lora", "qlora", "full")
    ],
)
def test_every_family_is_traced_for_every_tuner(plan, family, tuner):
    config = bare_model(family, pad_token_id=0).config
    found = plan(f"--device cuda --tuner_type {tuner} --max_length 64 --tile_size 16", config)
    assert (found.status, found.result["memory_basis"]) == (0, "traced")
    assert "upper bound" not in found.shown


@pytest.mark.exhaustive
@pytest.mark.parametrize(("family", "is_in_pieces"), [("qwen3_moe", True), ("gpt_oss", False)])
def test_on_a_cpu_experts_that_are_stacked_as_they_load_count_twice(plan, family, is_in_pieces):
    model = bare_model(family)
    experts = sum(x.nbytes for name, x in model.named_parameters() if ".experts." in name)
    parts = plan("--max_length 16 --keep_layers 0", model.config).result["device_parts_gib"]
    assert parts.get("file", 0) * 2**30 == experts * is_in_pieces


UNTRACED = {
    "jetmoe": {"kv_channels": 8, "num_local_experts": 8, "num_experts_per_tok": 4, "intermediate_size": 2048},
    "dbrx": {
        "d_model": 32,
        "attn_config": FILLED["dbrx"]["attn_config"] | {"kv_n_heads": 2},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 2048, "moe_num_experts": 8, "moe_top_k": 4},
    },
}


@pytest.mark.filterwarnings("ignore:Cannot trace")
@pytest.mark.parametrize("family", ["jetmoe", pytest.param("dbrx", marks=pytest.mark.exhaustive)])
def test_a_model_that_cannot_be_traced_gets_a_bound_that_is_called_one_and_holds(plan, family):
    """These models cannot be traced, because their experts read the router's actual values.

    Their wide experts take most of the memory, so the upper bound holds only if it counts the experts.
    """
    model, ids = tiny_model(family, **UNTRACED[family]), random_ids(1, 500)
    found = plan("--tuner_type full --max_length 500 --tile_size 256 --keep_layers 0", model.config)
    assert (found.status, found.result["memory_basis"]) == (0, "bound")
    assert "traced" not in found.shown.replace("cannot be traced", "")
    assert "upper bound" in found.line("tile") and "upper bound" in found.line("stock model")
    prepared = tiled(model, 256)
    prepared(input_ids=ids[:, :9], labels=ids[:, :9]).loss.backward()
    with Meter() as meter:
        prepared(input_ids=ids, labels=ids).loss.backward()
    parts = found.result["device_parts_gib"]
    assert meter.peak <= 2**30 * sum(parts[name] for name in ("tile", "K/V", "positions", "store"))


def test_rows_from_python_are_a_file_in_the_command(options):
    result = longspan.plan(**options | {"dataset": [chat("How long?", "10 days.")]})
    assert "10 days." in Path(re.search(r"--dataset (\S+)", result["command"])[1]).read_text()


@pytest.mark.exhaustive
def test_on_a_cpu_sft_in_its_own_process_accepts_the_least_memory_of_a_plan(options, tmp_path):
    def run(name, **more):
        subprocess.run([sys.executable, "-m", "longspan", name, *to_flags(options | more)], check=True)

    run("plan", json=tmp_path / "plan.json")
    least = json.loads((tmp_path / "plan.json").read_text())["least_device_memory_gib"]
    run("sft", device_memory=f"{least:.3f}GiB")
    assert (options["output_dir"] / "checkpoint-4").exists()


@pytest.mark.parametrize(("shard", "has_heap"), [("none", True), ("full", False)])
def test_sharded_ranks_on_a_cpu_keep_no_heap(plan, shard, has_heap):
    found = plan(f"--max_length 16 --sequence_parallel_size 2 --device_memory 64GiB --shard {shard}", tiny_config())
    assert ("heap" in found.result["device_parts_gib"]) == has_heap


@pytest.mark.simulated
@pytest.mark.parametrize("steps", [1, 2])
def test_full_tuning_is_planned_for_the_steps_that_it_has(options, tmp_path, card, steps):
    """The optimizer's state is as large as the activations here, and the first step never holds both at once."""
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 6, "max_position_embeddings": 2048}
    tiny_model(**sizes).save_pretrained(tmp_path / "m")
    byte_tokenizer().save_pretrained(tmp_path / "m")
    write_jsonl(options["dataset"], [{"input_ids": [(at + x) % 90 for x in range(1600)]} for at in range(2)])
    options |= {"model": tmp_path / "m", "tuner_type": "full", "tile_size": 1500, "max_steps": steps}
    options |= {"torch_dtype": "bfloat16"}
    planned = longspan.plan(**options)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated() / 2**30
    peak = read_log(longspan.sft(**options).output_dir)[-1]["memory_allocated"] - before
    assert planned["device_gib"] == pytest.approx(peak, rel=0.15)
    assert ("one_step" in planned["device_parts_gib"]) == (steps == 1)


def test_the_trade_and_the_writes_to_disk_are_shown(plan, tmp_path):
    flags = f"{ON_GPU} --device_memory 2GiB --host_memory 5.5GiB"
    recomputing, writing = plan(flags), plan(f"{flags} --offload_dir {tmp_path} --gradient_accumulation_steps 3")
    assert (recomputing.result["disk_gib"], recomputing.result["step_written_gib"]) == (0, 0)
    held = recomputing.result["settings"]["keep_inputs"]
    assert f"the inputs of at most {held} of 32 layers are held" in recomputing.line("settings")
    assert recomputing.result["arithmetic"] > writing.result["arithmetic"] > 1
    assert recomputing.line("arithmetic").startswith(f"{recomputing.result['arithmetic']:.2f} times")
    sizes, costs = zip(*((x["saved_gib"], x["arithmetic"]) for x in recomputing.result["trade"]), strict=True)
    assert sizes[0] > sizes[1] > sizes[2] == pytest.approx(9 * 32768 * 2048 / 2**30, rel=0.05)
    assert costs[0] < costs[1] < costs[2]
    assert writing.result["step_written_gib"] > 3 * writing.result["disk_gib"] > 0
    assert f"{writing.result['step_written_gib']:.1f} GiB in each step" in writing.line("disk writes")


@pytest.mark.parametrize("count", ["auto", 2])
@pytest.mark.exhaustive
def test_the_writes_of_a_whole_run_are_those_of_the_real_run(options, written, count):  # noqa: F811
    tiny_model(vocab_size=261, num_hidden_layers=6).save_pretrained(options["model"])
    write_jsonl(options["dataset"], [{"input_ids": [start, *range(199)]} for start in range(4)])
    options |= {"offload": "disk", "keep_inputs": count, "tile_size": 32, "num_train_epochs": 2}
    planned = longspan.plan(**options)["run_written_gib"] * 2**30
    longspan.sft(**options)
    assert written[DiskTier] == pytest.approx(planned, rel=0.05)
