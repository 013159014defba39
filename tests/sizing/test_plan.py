"""Compares the planner's predictions with the real engine, and tests the `plan` command."""

import errno
import json
import math
import shlex
from pathlib import Path
from unittest import mock

import pytest
import torch

import longspan
from longspan import Failed, Refused, plan
from longspan.commands.cli import main
from longspan.engine.offload.disk import DiskTier
from longspan.engine.offload.store import Store
from longspan.engine.planner.bound import rough_footprint
from longspan.engine.planner.choose import Planner
from longspan.engine.planner.footprint import TraceSpec
from longspan.engine.planner.memory import MemoryBudget
from longspan.engine.planner.meter import Meter
from longspan.engine.planner.trace import footprint
from longspan.engine.prepare import engine_of
from longspan.engine.settings import EngineConfig
from longspan.options.read import read_command_line
from longspan.options.resolve import check_values
from longspan.parallel.grid import Grid
from longspan.runs.manifest import find_damage
from longspan.train.loop import Loop
from tests.engine.test_exactness import VARIANTS
from tests.families import family_model
from tests.helpers import assert_match, random_ids, read_log, reference, tiled, tiny_model, write_jsonl

QWEN = Path(__file__).parents[2] / "benchmarks/shapes/qwen2.5-7b"
SEVEN_B = {"model": QWEN, "device": "cuda", "lora_rank": 64}


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)


@pytest.mark.parametrize(
    ("lora", "wishes"),
    [
        ({"lora_dropout": 0.1}, {"offload": "none", "keep_attention": True}),
        pytest.param(None, {"offload": "none", "keep_attention": False}, marks=pytest.mark.exhaustive),
        pytest.param({}, {"offload": "disk"}, marks=pytest.mark.exhaustive),
        (None, {"offload": "disk", "stream_kv": True}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_two_traced_tiles_predict_the_tensors_of_a_real_long_call(monkeypatch, lora, wishes):
    for module in ("settings", "planner.memory"):
        monkeypatch.setattr(f"longspan.engine.{module}.PAGE", 128)
    monkeypatch.setattr("longspan.attention.kernel.Kernel.block_size", 128)
    model = tiled(tiny_model(lora=lora, num_hidden_layers=4, intermediate_size=400), 64, **wishes)
    engine, ids = engine_of(model), random_ids(1, 1000)
    model(input_ids=ids[:, :9], labels=ids[:, :9]).loss.backward()  # gradients exist, and the kernel has been checked
    with Meter() as meter:
        model(input_ids=ids, labels=ids).loss.backward()
    spec = engine.spec(model if lora is None else model.get_base_model())
    need = engine.planner.choose(spec, 1000, engine.config, MemoryBudget(math.inf), exact=True).memory
    assert meter.peak <= need.device <= 1.2 * meter.peak


@pytest.mark.parametrize(("length", "tile"), [(280, 256), (690, 256)])
@pytest.mark.slow
def test_sparse_attention_is_planned_for_the_keys_that_a_short_rows_tiles_meet(monkeypatch, length, tile):
    monkeypatch.setattr("longspan.attention.sparse.SparseKernel.workspace", lambda *_: 2**26)  # as on a GPU
    model = tiled(family_model("deepseek_v32", index_topk=64), tile, offload="disk", keep_layers=0)
    engine, ids = engine_of(model), random_ids(1, length)
    model(input_ids=ids[:, :9], labels=ids[:, :9]).loss.backward()
    with Meter() as meter:
        model(input_ids=ids, labels=ids).loss.backward()
    need = engine.planner.choose(engine.spec(model), length, engine.config, MemoryBudget(math.inf), exact=True).memory
    assert need.device == pytest.approx(meter.peak, rel=0.15)


@pytest.mark.parametrize("variant", ["DoRA", "modules_to_save", "hook on mlp", "dynamic RoPE", "only the head"])
@pytest.mark.slow
def test_a_trace_leaves_the_model_as_it_was_and_the_rough_bound_is_above_it(variant):
    model, ids = VARIANTS[variant](), random_ids(9)
    want, state = reference(model, [(ids, ids)]), torch.get_rng_state()
    spec = TraceSpec(getattr(model, "get_base_model", lambda: model)(), "cpu", Grid(2, 2))
    with torch.inference_mode():
        traced, rough = footprint(spec, 16), rough_footprint(spec, 16)
    assert all(x <= y for x, y in zip(traced[:6], rough[:6], strict=True))
    assert torch.equal(state, torch.get_rng_state())
    assert_match(reference(model, [(ids, ids)]), want)


def test_auto_gives_up_speed_step_by_step_as_room_shrinks(monkeypatch):
    monkeypatch.setattr(
        "longspan.engine.planner.choose.tile_sizes", lambda *_: [4096, 2048, 1024, 512]
    )  # the tile sizes of a wide model
    planner, spec, tokens = Planner(), TraceSpec(tiny_model(num_hidden_layers=8), "cuda"), 400_000
    whole = planner.choose(spec, tokens, EngineConfig(), MemoryBudget(math.inf), exact=True).memory
    bare = whole.device - whole.stored

    def chosen(device, host):
        settings, need, _ = planner.choose(spec, tokens, EngineConfig(), budget := MemoryBudget(device, host))
        assert need.fits(budget)
        return settings.tile_size, settings.keep_attention, settings.stream_kv, need.host > 0, need.disk > 0

    assert chosen(whole.device + 1, math.inf) == (4096, True, False, False, False)
    assert chosen(bare * 1.1, math.inf) == (4096, True, False, True, False)
    assert chosen(bare, 0.7 * whole.stored) == (4096, False, False, True, False)
    assert chosen(bare, 0.05 * whole.stored) == (4096, True, False, True, True)
    assert chosen(bare * 0.9, math.inf) == (4096, True, True, True, False)
    streamed = planner.choose(spec, tokens, EngineConfig(stream_kv=True), MemoryBudget(0, math.inf)).memory
    least = whole.positions + streamed.kv + whole.tile * 0.7
    assert chosen(least, math.inf)[:3] == (2048, True, True)


@pytest.mark.slow
def test_sft_chooses_for_each_step(options, monkeypatch):
    """Only the long row is offloaded to the disk, and the losses equal those of a run that offloads nothing."""
    write_jsonl(options["dataset"], [{"input_ids": [index % 250 for index in range(x)]} for x in (20, 500, 30)])
    options |= {"gradient_accumulation_steps": 1, "max_steps": 3, "dataset_shuffle": False, "add_version": True}
    options["offload_dir"] = options["dataset"].parent
    want, init, folders = read_log(longspan.sft(**options).output_dir), Store.__init__, []
    monkeypatch.setattr("longspan.sizing.machine._RUNTIME", 0)
    monkeypatch.setattr("longspan.commands.plan._SFT_CHECKS", 0)
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: mock.Mock(rss=2**20))
    parts = plan(**options, keep_attention=False)["device_parts_gib"]
    budget = f"{(sum(parts.values()) - parts['store'] / 2) / 0.92:.9f}GiB"

    def recorded(store, limits, *more):
        if type(store) is Store:
            folders.append(limits.folder is not None)
        init(store, limits, *more)

    monkeypatch.setattr(Store, "__init__", recorded)
    got = read_log(longspan.sft(**options, device_memory=budget).output_dir)
    assert folders == [False, True, False]
    assert [line["loss"] for line in got] == [line["loss"] for line in want]


def test_a_full_disk_ends_the_run_with_its_checkpoints_intact(options, monkeypatch):
    call = Loop._call

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def filling(loop, *arguments):
        if loop.step == 3:
            monkeypatch.setattr(DiskTier, "_write", full)
        return call(loop, *arguments)

    monkeypatch.setattr(Loop, "_call", filling)
    with pytest.raises(Failed, match=r"Cannot offload to .*No space left on device.*--offload_dir"):
        longspan.sft(**options, offload="disk", save_steps=2)
    assert [find_damage(options["output_dir"] / f"checkpoint-{step}") for step in (2, 3)] == [None, None]


@pytest.mark.slow
def test_too_small_a_disk_is_refused_at_once(options, monkeypatch):
    monkeypatch.setattr("longspan.sizing.machine.free_space", lambda _: 1000)
    with pytest.raises(Refused, match="GiB of disk"):
        longspan.sft(**options, offload="disk")


@pytest.mark.slow
def test_a_million_tokens_from_a_config_alone(tmp_path, capsys):
    words = ["--model", str(QWEN), "--train_type", "qlora", "--lora_rank", "64", "--max_length", "1048576"]
    words += ["--device_memory", "24GiB", "--host_memory", "512GiB", "--system", "it's $HOME", "--rope_scaling", "yarn"]
    assert main(["plan", *words, "--device", "cuda", "--json", str(tmp_path / "plan.json")]) == 0
    result, shown = json.loads((tmp_path / "plan.json").read_text()), capsys.readouterr().out
    assert result["fits"]
    assert result["device_gib"] < 24 < 200 < result["host_gib"] < result["baseline_device_gib"]
    assert (result["disk_gib"], result["settings"]["offload"]) == (0, "cpu")
    assert (result["max_length_that_fits"] > 2**20, result["longest_limited_by"]) == (True, "host")
    for part in ("weights", "optimizer", "K/V", "tile", "stock model", "host", "disk", "time", "longest row"):
        assert f"\n{part}  " in shown
    _, _, *flags = shlex.split(shown.splitlines()[-1])
    assert check_values(read_command_line(flags)) == check_values(
        read_command_line([*words, "--dataset", "train.jsonl"])
    )


@pytest.mark.slow
@pytest.mark.exhaustive
def test_what_a_plan_says_would_fit_does(capsys, tmp_path):
    asked = SEVEN_B | {"max_length": 65536, "device_memory": "40GiB", "offload": "none", "tile_size": 4096}
    asked |= {"keep_attention": True, "host_memory": "128GiB", "offload_dir": tmp_path, "rope_scaling": "yarn"}
    trades = {x["keep_inputs"]: x["saved_gib"] for x in plan(**asked)["trade"]}
    assert trades[28] - trades[14] == pytest.approx(14 * 65536 * 3584 * 2 / 2**30)  # attention's outputs stay
    result = plan(**(asked := asked | {"keep_inputs": 28}))
    assert not result["fits"]
    assert "It would fit with: --offload auto; or " in capsys.readouterr().out
    assert {"--quant_bits 4", "--sequence_parallel_size 2"} < set(result["remedies"])
    shared = plan(**asked | {"sequence_parallel_size": 2})
    assert shared["fits"]
    assert shared["sent_gib"] > 0
    longest = result["max_length_that_fits"]
    assert [plan(**asked | {"max_length": x})["fits"] for x in (longest, int(longest * 1.02))] == [True, False]


@pytest.mark.slow
def test_a_plan_that_does_not_fit_exits_1_and_bad_input_2(options, capsys):
    words = ["plan", "--model", str(options["model"])]
    assert main([*words, "--device_memory", "10MiB"]) == 1
    assert "none fits" in capsys.readouterr().out
    assert [main([*words, *x]) for x in (["--device", "tpu"], ["--dataset", "absent.jsonl"], ["--jsno", "x"])] == [
        2
    ] * 3
    assert main(["plan", "--help"]) == 0
    assert "--device auto|cpu|cuda" in capsys.readouterr().out


def test_a_job_scripts_auto_resume_is_planned_as_a_fresh_run(options, capsys):
    assert plan(**options, resume_from_checkpoint="auto")["fits"]
    assert "for a fresh run" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_plan_with_data_is_for_its_longest_rows(options):
    result = plan(**options)
    assert result["max_length"] == 137
    assert not options["output_dir"].exists()
    assert plan(**options, engine="stock")["device_gib"] == pytest.approx(result["baseline_device_gib"], rel=0.02)


@pytest.mark.parametrize(
    ("flags", "layout"),
    [
        pytest.param(
            "--gpus 8 --max_length 4096", {"sequence_parallel_size": 1, "shard": "none"}, marks=pytest.mark.exhaustive
        ),
        pytest.param(
            "--gpus 8 --max_length 8192 --tuner_type full",
            {"tp_size": 1, "shard": "optimizer"},
            marks=pytest.mark.exhaustive,
        ),
        ("examples/one-24gb-card.yaml --device cuda --device_memory 24GB", {}),
        pytest.param(
            "examples/eight-gpus.yaml --gpus 8",
            {"sequence_parallel_size": 8, "shard": "full"},
            marks=pytest.mark.exhaustive,
        ),
    ],
)
@pytest.mark.slow
def test_layouts_that_are_recommended_or_given_as_examples_fit(tmp_path, capsys, flags, layout):
    model = Path(__file__).parents[2] / "benchmarks/shapes/qwen2.5-7b"
    words = flags.split()
    if words[0].endswith(".yaml"):  # without its data
        (tmp_path / "run.yaml").write_text((model.parents[2] / words[0]).read_text().replace("dataset: [", "# "))
        words[0] = str(tmp_path / "run.yaml")
    assert main(["plan", *words, "--model", str(model), "--json", str(tmp_path / "plan.json")]) == 0
    result = json.loads((tmp_path / "plan.json").read_text())
    assert layout.items() <= result["settings"].items()
    assert ("NPROC_PER_NODE=8" in result["command"]) == ("--gpus" in flags)


@pytest.mark.parametrize(
    ("changes", "has_heap"), [({}, True), ({"offload": "none"}, False), ({"engine": "stock"}, False)]
)
@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_cpu_run_keeps_its_heap_exactly_when_its_plan_counts_one(options, changes, has_heap):
    options |= {"device_memory": "64GiB", "max_steps": 1} | changes
    assert ("heap" in plan(**options)["device_parts_gib"]) == has_heap
    with mock.patch("longspan.train.job.unfragmented") as allocator:
        longspan.sft(**options)
    assert allocator.call_args.kwargs == {"frugal": not has_heap}
