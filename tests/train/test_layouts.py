"""`sft` with sharding and tensor parallelism, compared with the stock model in one process."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import longspan
from longspan import Failed, Refused
from longspan.models import saving, stored
from longspan.options.resolve import check_values
from longspan.parallel import shards, tensor
from longspan.train.loop import Loop
from longspan.train.optim.optimizer import Optimizer
from longspan.train.setup import set_up
from tests.families import family_model
from tests.helpers import (
    assert_match,
    byte_tokenizer,
    chat,
    random_ids,
    read_log,
    reference,
    relative_error,
    rows_of,
    stock_model,
    tiny_model,
    with_notices,
    write_jsonl,
)
from tests.ranks import on_ranks

DATA_2, SEQUENCE_2, RERUNNING = {"gradient_accumulation_steps": 2}, {"sequence_parallel_size": 2}, {"keep_inputs": 1}


@pytest.fixture
def options(options):
    """Options for one step of four unequal rows, one of them without labels.

    With two data-parallel groups, one group makes more model calls than the other.
    """
    idle = {"input_ids": [3, 4, 5], "labels": [-100] * 3}
    write_jsonl(options["dataset"], [chat("Clause. " * 9, "Yes."), idle, {"input_ids": [7, 8]}, chat("a", "b")])
    return options | {"gradient_accumulation_steps": 4, "lora_dropout": 0, "tile_size": 16, "max_steps": 2}


def saved_model(folder, family="qwen2", **changes):
    tiny_model(family, **{"vocab_size": 261, "initializer_range": 0.15} | changes).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def with_gradients(runs):
    """Return each run's last checkpoint, and the unsharded, unclipped gradients of its last step."""
    step, found, results = Optimizer.step, {}, []

    def recording(self, number):
        for name, master in self.masters.items():
            found[name] = self.shard_spec.whole(name, master.grad, self.device).cpu().clone()
        return step(self, number)

    for run in runs:
        with mock.patch.object(Optimizer, "step", recording):
            results.append((longspan.sft(**run).checkpoint, {name: x.numpy() for name, x in found.items()}))
        found.clear()
    return results


def check_against_stock(ranks, runs, tmp_path):
    """Compare the second step's gradients with those of stock transformers and PEFT at the first checkpoint."""
    runs = [run | {"output_dir": tmp_path / f"run-{index}", "save_steps": 1} for index, run in enumerate(runs)]
    for run, (checkpoint, found) in zip(runs, on_ranks(ranks, with_gradients, runs)[0], strict=True):
        before = checkpoint.with_name("checkpoint-1")
        if run["tuner_type"] == "full":
            model = stock_model(before)
        else:
            model = PeftModel.from_pretrained(stock_model(run["model"]), before, is_trainable=True)
        alone = {name: run[name] for name in ("model", "dataset", "output_dir")}
        wanted, line = reference(model, rows_of(alone)), read_log(checkpoint.parent)[-1]
        assert_match((line["loss"], {name: torch.from_numpy(x) for name, x in found.items()}), wanted)
        norm = torch.cat([x.flatten() for x in wanted[1].values()]).norm().item()
        assert line["grad_norm"] == pytest.approx(norm, rel=1e-4)
        assert norm > run.get("max_grad_norm", 1)  # so the first step was clipped


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (2, [{"sequence_parallel_size": 2, "shard": "optimizer"}, {"sequence_parallel_size": 2, "shard": "full"}]),
        (4, [SEQUENCE_2 | {"shard": "full"} | DATA_2 | RERUNNING, SEQUENCE_2 | {"tp_size": 2} | RERUNNING]),
        pytest.param(
            8,
            [{"sequence_parallel_size": 2, "tp_size": 2, "shard": shard} | DATA_2 for shard in ("none", "full")],
            marks=pytest.mark.exhaustive,
        ),
    ],
)
@pytest.mark.ranks
def test_gradients_match_one_stock_process(options, tmp_path, ranks, layouts):
    untied = saved_model(tmp_path / "untied", "llama", attention_bias=True, mlp_bias=True, num_hidden_layers=3)
    tied = saved_model(tmp_path / "tied", "qwen3", tie_word_embeddings=True)
    runs = []
    for layout, models in zip(layouts, [(untied, tied), (tied, untied)], strict=True):
        for model, tuner in zip(models, ("lora", "full"), strict=True):
            runs.append(options | layout | {"model": model, "tuner_type": tuner, "lora_rank": 3, "tile_size": 24})
    check_against_stock(ranks, runs, tmp_path)


@pytest.mark.ranks
@pytest.mark.exhaustive
def test_every_listed_family_splits_and_adapters_of_every_kind_shard(options, tmp_path):
    runs = [
        {"model": saved_model(tmp_path / family, family), "tp_size": 2, "tuner_type": "full"}
        for family in tensor.FAMILIES
    ]
    apart = saved_model(tmp_path / "apart", "llama")  # its config says that two matrices are tied, but they differ
    config = json.loads((apart / "config.json").read_text())
    (apart / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    wide = {"target_modules": ["all-linear", "embed_tokens"], "modules_to_save": ["lm_head", "input_layernorm"]}
    adapted = {"model": runs[0]["model"], "tuner_type": "lora"}
    runs += [
        adapted | {"model": apart, "shard": "full"} | DATA_2,
        adapted | wide | {"tp_size": 2},
        adapted | wide | {"shard": "full", "use_dora": True} | DATA_2,
        adapted | {"shard": "full", "offload_optimizer": True, "lora_rank": 1} | DATA_2,
    ]
    check_against_stock(2, [options | run | {"max_grad_norm": 0.01, "tile_size": 64} for run in runs], tmp_path)


def train_each(runs):
    return [longspan.sft(**run).checkpoint for run in runs]


def weights(checkpoint):
    return {name: x for path in checkpoint.glob("*.safetensors") for name, x in load_file(path).items()}


@pytest.mark.skipif(torch.__version__ < "2.12", reason="FSDP2 shards 4-bit weights from torch 2.12 on")
@pytest.mark.ranks
@pytest.mark.exhaustive
def test_sharded_runs_end_with_the_weights_of_one_rank(options, tmp_path):
    """This also shows that sharding changes neither an adapter's initial values nor the 4-bit weights."""
    pytest.importorskip("bitsandbytes")
    model = saved_model(tmp_path / "wide", hidden_size=64, intermediate_size=128, head_dim=16)
    options |= {
        "model": model,
        "optim": "sgd",
        "learning_rate": 0.1,
        "val_dataset": options["dataset"],
        "eval_steps": 1,
        "tile_size": 64,
    }
    packed = shutil.copytree(model, tmp_path / "packed", ignore=shutil.ignore_patterns("*.safetensors"))
    stock_model(model, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True}).save_pretrained(
        packed
    )
    cases = [
        ({"tuner_type": "qlora"}, "full", 1e-5),
        ({"tuner_type": "qlora"}, "optimizer", 1e-5),
        ({"model": packed}, "full", 1e-5),
        ({"use_dora": True}, "full", 1e-5),
        ({"torch_dtype": "bfloat16"}, "full", 1e-3),
        ({"torch_dtype": "float16", "tuner_type": "full"}, "optimizer", 1e-3),
    ]
    runs = [options | case | {"output_dir": tmp_path / str(index)} for index, (case, *_) in enumerate(cases)]
    shared = [run | DATA_2 | {"shard": shard} for run, (_, shard, _) in zip(runs, cases, strict=True)]
    for run, checkpoint, (*_, limit) in zip(runs, on_ranks(2, train_each, shared)[0], cases, strict=True):
        alone = longspan.sft(**run | {"output_dir": f"{run['output_dir']}-alone"})
        assert relative_error(weights(checkpoint), weights(alone.checkpoint)) < limit
        losses = [[x["eval_loss"] for x in read_log(run, "eval_loss")] for run in (checkpoint.parent, alone.output_dir)]
        assert losses[0] == pytest.approx(losses[1], rel=10 * limit)


@pytest.mark.ranks
def test_experts_mixers_and_towers_are_divided_as_the_stock_model_trains(options, tmp_path):
    """The two-token row leaves some experts unused on its rank."""
    write_jsonl(options["dataset"], [{"input_ids": random_ids(length).tolist()} for length in (2, 30)])
    options |= {"tuner_type": "full", "optim": "sgd", "max_steps": 1, "learning_rate": 1.0}
    sharded = {"shard": "full", "gradient_accumulation_steps": 1}
    cases = [(family, sharded) for family in ("qwen3_moe", "deepseek_v3", "qwen3_5")] + [("gemma3", {"tp_size": 2})]
    runs = []
    for family, layout in cases:
        family_model(family).save_pretrained(tmp_path / family)
        runs.append(options | layout | {"model": tmp_path / family, "output_dir": tmp_path / f"{family}-run"})
    half = runs[1] | {"torch_dtype": "bfloat16", "learning_rate": 1e-9, "output_dir": tmp_path / "half"}
    *checkpoints, in_half = on_ranks(2, train_each, [*runs, half])[0]
    for run, checkpoint in zip(runs, checkpoints, strict=True):
        stock = options | {"model": run["model"], "engine": "stock", "output_dir": f"{run['output_dir']}-stock"}
        before, wanted = weights(run["model"]), weights(longspan.sft(**stock).checkpoint)
        updates = [{name: x - before[name] for name, x in each.items()} for each in (weights(checkpoint), wanted)]
        assert relative_error(*updates) < 1e-4

    loaded, saved = (AutoModelForCausalLM.from_pretrained(x, dtype=torch.bfloat16) for x in (half["model"], in_half))
    assert any(x.dtype == torch.float32 for x in loaded.state_dict().values())
    torch.testing.assert_close(saved.state_dict(), loaded.state_dict(), rtol=1e-6, atol=1e-7)


def count_work(options):
    gathers, read, largest = [], [], []
    watched, load, step = shards._Watched.__call__, stored.StoredWeights.read, Optimizer.sum_gradients

    def gathering(self, output_tensor, input_tensor, group, op=None, **_):
        gathers.append((op is None, input_tensor.dtype, bool((input_tensor != input_tensor.bfloat16()).any())))
        watched(self, output_tensor, input_tensor, group, op)

    def reading(self, *arguments):
        read.append((part := load(self, *arguments)).numel())
        return part

    def summing(self):
        largest.append(sum(x.numel() for x in self.masters.values()))
        step(self)

    with (
        mock.patch.object(shards._Watched, "__call__", gathering),
        mock.patch.object(stored.StoredWeights, "read", reading),
        mock.patch.object(Optimizer, "sum_gradients", summing),
        mock.patch.object(saving, "_MOST_FILE", 1000),
    ):
        checkpoint = longspan.sft(**options).checkpoint
    return gathers, sum(read), largest[0], checkpoint


@pytest.mark.ranks
def test_a_rank_reads_its_share_and_gathers_a_layer_once_a_pass(options):
    write_jsonl(options["dataset"], [{"input_ids": list(range(200))}])
    options |= {"sequence_parallel_size": 2, "shard": "full", "tuner_type": "full", "torch_dtype": "bfloat16"}
    total = stock_model(options["model"]).num_parameters()
    for gathers, read, held, checkpoint in on_ranks(2, count_work, options | {"max_steps": 1}):
        assert read == held == total // 2
        assert sum(is_gather for is_gather, *_ in gathers) == 3 + (1 + 2 + 2)  # at the start, then for 7 tiles
        assert [facts for is_gather, *facts in gathers if not is_gather] == [[torch.float32, True]] * 3
        assert len(list(checkpoint.glob("model-*.safetensors"))) > 1
    assert stock_model(checkpoint).num_parameters() == total


def poisoned(options):
    call = Loop._call

    def spoiled(loop, *arguments):
        loss, hits = call(loop, *arguments)
        return loss * (torch.nan if (loop.step, dist.get_rank()) == (1, 1) else 1), hits

    with mock.patch.object(Loop, "_call", spoiled), pytest.raises(Failed) as error:
        longspan.sft(**options)
    return str(error.value)


@pytest.mark.ranks
def test_a_loss_that_is_not_finite_stops_all_shards_and_saves_the_step_before(options):
    for message in on_ranks(2, poisoned, options | {"shard": "full"} | DATA_2):
        assert "step 2 is not finite" in message and "train.jsonl" in message
    assert [path.name for path in options["output_dir"].glob("checkpoint-*")] == ["checkpoint-1"]


def apart(options):
    exists, is_elsewhere = Path.exists, os.environ["RANK"] == "1"
    hidden = mock.patch.object(Path, "exists", lambda x: exists(x) and not (is_elsewhere and ".partial" in x.name))
    with hidden, pytest.raises(Refused, match="Rank 1 does not see"):
        longspan.sft(**options)


@pytest.mark.ranks
def test_shards_need_a_folder_that_all_machines_share(options):
    on_ranks(2, apart, options | {"shard": "full"})


def refusals(options, cases):
    for changes, message in cases:
        with pytest.raises(Refused, match=message), mock.patch("longspan.train.job.load_model", None):
            longspan.sft(**options | changes)


@pytest.mark.ranks
def test_a_combination_that_cannot_work_is_refused_with_one_that_can(options):
    cases = [
        ({"tp_size": 4}, "divide the 2 K/V heads.*--tp_size 2 --sequence_parallel_size 2 --shard full"),
        ({"tp_size": 2, "sequence_parallel_size": 4}, "does not divide the job's 4 ranks. Use --tp_size 2 --seq.* 2"),
        (
            {"tp_size": 2, "tuner_type": "qlora"},
            "quantised weights. Use --tp_size 1 --sequence_parallel_size 2 --shard",
        ),
        ({"tp_size": 2, "use_dora": True}, "DoRA"),
        ({"shard": "full", "quant_bits": 8}, "8-bit weights. Use --quant_bits 4"),
        ({"shard": "optimizer", "optim": "adamw_8bit"}, "Use --optim adamw"),
        ({"shard": "full", "tuner_type": "full", "use_galore": True}, "whole matrices. Use --shard none"),
        ({"shard": "optimizer", "offload_weights": True, "offload_optimizer": True}, "one of them"),
        ({"shard": "full", "offload_weights": True}, "--offload_optimizer true"),
        ({"deepspeed": "zero3", "engine": "stock"}, "--engine tiled"),
    ]
    on_ranks(4, refusals, options, cases)
    assert any("--shard has no effect" in notice for notice in with_notices(set_up, options | {"shard": "full"})[1])


def test_deepspeed_gives_its_stage_and_names_what_it_ignores(tmp_path):
    def read(value):
        options, notices = with_notices(check_values, {"deepspeed": value})
        return options.shard, options.offload_optimizer, " ".join(notices)

    assert read("zero2")[:2] == ("optimizer", False)
    assert read("zero3_offload")[:2] == ("full", True)
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu", "pin_memory": True}, "overlap_comm": True}
    (path := tmp_path / "ds.json").write_text(
        json.dumps({"zero_optimization": zero, "steps_per_print": 5}), "utf-8-sig"
    )
    shard, offloads, said = read(path)
    assert (shard, offloads) == ("full", True)
    assert all(word in said for word in ("FSDP2", "steps_per_print", "overlap_comm", "offload_optimizer.pin_memory"))
    nvme = {"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}
    for value, message in (("zero4", "Cannot read"), ({"zero_optimization": {"stage": 7}}, "stage"), (nvme, "NVMe")):
        with pytest.raises(Refused, match=message):
            read(value)
    with pytest.raises(Refused, match="both"):
        check_values({"deepspeed": "zero3", "shard": "none"})
