"""A run trains the model that was meant, can be saved, and leaves nothing private behind."""

import json
import os
import shutil
import time
from unittest import mock

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

import longspan
from longspan import Refused
from longspan.train.setup import set_up
from tests.families import family_model
from tests.helpers import (
    assert_match,
    chat,
    random_ids,
    read_log,
    rounded_to_4_bits,
    rows_of,
    stock_model,
    tiny_model,
    with_lora,
    write_jsonl,
)
from tests.helpers import reference as row_by_row

PAIRS = [{"prompt": f"Clause {x}?", "chosen": "Yes.", "rejected": "No."} for x in range(3)]
JUDGED = [{"prompt": "Clause?", "completion": reply, "label": reply == "Yes."} for reply in ("Yes.", "No.")]
DESCENT = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "weight_decay": 0, "max_steps": 1}


@pytest.fixture
def own_base(options, tmp_path):
    options["model"] = shutil.copytree(options["model"], tmp_path / "model")
    return options["model"]


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def edit_last_embeddings(folder):
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][256:258] += 1
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(("kind", "rows"), [("dpo", PAIRS), ("kto", JUDGED)])
def test_the_reference_is_the_model_that_a_run_starts_as(options, tmp_path, kind, rows):
    flags = {"adapters": longspan.sft(**options).output_dir, "dataset": rows, "rlhf_type": kind, "max_steps": 1}
    for name, more in (("start", {"resume_from_checkpoint": "auto"}), ("base", {"ref_model": options["model"]})):
        (line,) = read_log(longspan.rlhf(**flags, **more, output_dir=tmp_path / name).output_dir)
        assert (abs(line["rewards/chosen"]) < 1e-5) == (name == "start")


CHANGES = {
    "embeddings": (edit_last_embeddings, "The weights of .* differ"),
    "config": (lambda x: edit_config(x, rope_parameters={"rope_type": "default", "rope_theta": 5.0}), "rope_theta was"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_base_that_has_changed_is_refused_unless_it_is_named(options, own_base, tmp_path, change):
    checkpoint, (edit, said) = longspan.rlhf(**options | {"dataset": PAIRS, "max_steps": 1}).checkpoint, CHANGES[change]
    edit(own_base)
    further = {"adapters": checkpoint, "dataset": options["dataset"], "max_steps": 1, "output_dir": tmp_path / "more"}
    for command in (
        lambda: longspan.rlhf(resume_from_checkpoint=checkpoint, max_steps=2),
        lambda: longspan.sft(**further),
        lambda: longspan.export(adapters=checkpoint),
    ):
        with pytest.raises(Refused, match=said):
            command()
    assert longspan.sft(**further, model=own_base).checkpoint.exists()


def test_so_are_changed_weights_in_pytorchs_own_format(options, own_base):
    weights = load_file(own_base / "model.safetensors")
    (own_base / "model.safetensors").unlink()
    torch.save(weights, own_base / "pytorch_model.bin")
    checkpoint = longspan.sft(**options | {"max_steps": 1}).checkpoint
    torch.save({name: 2 * x for name, x in weights.items()}, own_base / "pytorch_model.bin")
    with pytest.raises(Refused, match=r"The weights of .* differ"):
        longspan.sft(resume_from_checkpoint=checkpoint, max_steps=2)


def test_a_base_that_is_only_saved_otherwise_is_the_same(options, own_base):
    checkpoint, model = longspan.sft(**options | {"max_steps": 1}).checkpoint, stock_model(own_base)
    model.save_pretrained(own_base.with_name("shards"), max_shard_size="20KB")
    (own_base / "model.safetensors").unlink()
    shutil.copytree(own_base.with_name("shards"), own_base, dirs_exist_ok=True)
    edit_config(own_base, attention_dropout=0.0001, use_cache=False, rope_parameters=None, rope_theta=10000.0)
    assert longspan.sft(resume_from_checkpoint=checkpoint, max_steps=2).checkpoint.name == "checkpoint-2"


def test_deepspeeds_keys_become_flags_or_are_refused(options):
    del options["learning_rate"], options["gradient_accumulation_steps"], options["torch_dtype"]
    adam = {"type": "AdamW", "params": {"lr": 2e-5, "betas": [0.8, 0.9], "eps": "auto"}}
    config = {"zero_optimization": {"stage": 2}, "gradient_clipping": 0.3, "optimizer": adam, "bf16": {"enabled": True}}
    config |= {
        "gradient_accumulation_steps": 3,
        "train_batch_size": "auto",
        "fp16": {"enabled": False, "loss_scale": 0},
    }
    config |= {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}}}
    found = set_up(options | {"deepspeed": json.dumps(config), "learning_rate": "2e-5"}).options
    assert (found.max_grad_norm, found.adam_beta1, found.rows_per_step, found.torch_dtype) == (0.3, 0.8, 3, "bfloat16")
    assert set_up(options | {"deepspeed": json.dumps(config)}).options.learning_rate == 2e-5
    for change in (
        {"train_batch_size": 64},
        {"optimizer": {"type": "Lamb"}},
        {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9}}},
        {"progressive_layer_drop": {"enabled": True}},
    ):
        with pytest.raises(Refused, match=f"sets {next(iter(change))}.*would change the result"):
            set_up(options | {"deepspeed": json.dumps(config | change)})
    with pytest.raises(Refused, match="set to both"):
        set_up(options | {"deepspeed": json.dumps(config), "max_grad_norm": 1})


@pytest.mark.parametrize("engine", ["tiled", "stock"])
def test_4_bit_rows_that_are_not_whole_blocks_are_read_well(options, tmp_path, engine):
    """On a CPU with AVX-512, bitsandbytes misreads a 4-bit matrix whose rows are not whole blocks of 64."""
    pytest.importorskip("bitsandbytes")
    tiny_model("llama", vocab_size=260, hidden_size=96, initializer_range=0.1).save_pretrained(tmp_path / "model")
    write_jsonl(options["dataset"], [{"input_ids": random_ids(40).tolist()}])
    options |= {"model": tmp_path / "model", "tuner_type": "qlora", "max_steps": 1, "engine": engine}
    wanted, _ = row_by_row(rounded_to_4_bits(stock_model(tmp_path / "model")), rows_of(options))
    assert read_log(longspan.sft(**options).output_dir)[0]["loss"] == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("order", ["before", "after", "there and back"])
def test_a_cast_leaves_the_rotary_frequencies_exact(order, device):
    model, ids = tiny_model("llama", device=device), random_ids(1, 30, device=device)
    wanted = model.model.rotary_emb.inv_freq.clone()
    model = longspan.prepare(model.bfloat16()) if order == "before" else longspan.prepare(model).bfloat16()
    model = model.float() if order == "there and back" else model
    model(input_ids=ids, labels=ids)
    assert torch.equal(model.model.rotary_emb.inv_freq, wanted)


def test_frequencies_of_the_users_own_that_were_cast_are_refused():
    model = tiny_model("llama")
    for buffer in model.model.rotary_emb.buffers():
        buffer /= 3
    with pytest.raises(Refused, match="Load the model with dtype="):
        longspan.prepare(model.bfloat16())


@pytest.mark.filterwarnings("ignore:attention_dropout")
@pytest.mark.parametrize("shape", [(1, 20), (2, 9)])
def test_gpt2s_backbone_gives_the_stock_hidden_states(shape):
    model, ids = family_model("gpt2").eval(), random_ids(*shape)
    wanted = model.base_model(input_ids=ids, use_cache=False).last_hidden_state
    for tile_size in (8, "auto"):
        found = longspan.prepare(model, tile_size).base_model(input_ids=ids, use_cache=False).last_hidden_state
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_rows_beyond_the_models_limit_need_a_choice_that_lasts(options, tuner):
    write_jsonl(options["dataset"], [chat("Clause. " * 70, "Yes.")])
    options |= {"max_length": 1000, "max_steps": 1, "tuner_type": tuner}
    with pytest.raises(Refused, match=r"made for 512.*--rope_scaling yarn.*--rope_scaling none"):
        longspan.sft(**options)
    options["rope_scaling"] = "none"
    wanted, _ = row_by_row(stock_model(options["model"]), rows_of(options))
    run = longspan.sft(**options)
    assert read_log(run.output_dir)[0]["loss"] == pytest.approx(wanted, abs=1e-4)
    for flags in ({"adapters": run.checkpoint}, {"model": longspan.export(adapters=run.checkpoint)}):
        assert longspan.infer(**flags, prompt="Clause. " * 70, max_new_tokens=1)["prompt_tokens"] > 512


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_with_tied_embeddings_trains_as_one_and_saves(options, tmp_path):
    torch.manual_seed(0)
    policy = with_lora(
        stock_model(options["model"]), target_modules=["embed_tokens", "q_proj"], ensure_weight_tying=True
    )
    policy.save_pretrained(tmp_path / "adapter")
    options |= DESCENT | {"gradient_accumulation_steps": 5}
    loss, wanted = row_by_row(policy, rows_of(options))
    for table, head in (("A", "B"), ("B", "A")):
        own = f"base_model.model.model.embed_tokens.lora_embedding_{table}.default"
        tied = f"base_model.model.lm_head.lora_{head}.default.weight"
        wanted[own] += wanted[tied].t()
        wanted[tied] = wanted[own].t()
    run = longspan.sft(**options, adapters=tmp_path / "adapter")
    after = PeftModel.from_pretrained(stock_model(options["model"]), run.checkpoint)
    step = {name: (policy.get_parameter(name) - after.get_parameter(name)).detach() for name in wanted}
    assert_match((read_log(run.output_dir)[0]["loss"], step), (loss, wanted))
    assert longspan.sft(resume_from_checkpoint=run.checkpoint, max_steps=2).checkpoint.exists()


def test_a_run_that_could_not_be_saved_is_refused_before_its_first_step(options):
    failing = mock.patch("longspan.train.checkpoints.state.save_file", side_effect=RuntimeError("No such view."))
    with failing, pytest.raises(Refused, match=r"could not be saved \(No such view"):
        longspan.sft(**options)
    assert longspan.sft(**options).checkpoint.exists()


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize(
    "settings",
    [{"lora_bias": True}, {"alora_invocation_tokens": [5]}, {"layer_replication": [[0, 2], [1, 2]]}],
    ids=str,
)
def test_an_adapter_that_cannot_be_merged_is_refused(model_folder, tmp_path, settings):
    with_lora(stock_model(model_folder), **settings).save_pretrained(tmp_path / "adapter")
    with pytest.raises(Refused, match="cannot be merged"):
        longspan.export(adapters=tmp_path / "adapter")
    assert [path.name for path in tmp_path.iterdir()] == ["adapter"]


def test_rows_and_scores_expire_from_the_cache_and_their_run_still_resumes(options, tmp_path):
    cache, start = tmp_path / "cache", longspan.sft(**options | {"output_dir": tmp_path / "start"}).output_dir
    run = longspan.rlhf(**options | {"dataset": PAIRS, "adapters": start, "dataset_cache_dir": cache, "max_steps": 2})
    (mine := cache / "rows/mine.jsonl").touch()
    for path in [*cache.glob("rows/*"), *cache.glob("references/*")]:
        os.utime(path, (0, time.time() - 31 * 86400))
    longspan.data(model=options["model"], dataset=options["dataset"], dataset_cache_dir=cache)
    assert [*cache.glob("rows/*"), *cache.glob("references/*")] == [mine]
    shutil.rmtree(start)
    assert longspan.rlhf(resume_from_checkpoint=run.checkpoint, max_steps=3).checkpoint.name == "checkpoint-3"
