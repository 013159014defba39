"""The real `sft` command, on a tiny model."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, get_scheduler

import longspan
from longspan import Failed, Refused
from longspan.commands.cli import main
from longspan.options.schema import SftOptions
from longspan.train.setup import set_up
from tests.helpers import (
    byte_tokenizer,
    chat,
    flags,
    read_log,
    reference,
    relative_error,
    rows_of,
    stock_model,
    tiny_model,
    write_jsonl,
)


@pytest.mark.parametrize(
    "changes",
    [
        {"optim": "sgd", "max_grad_norm": 0},
        {"optim": "sgd", "per_device_train_batch_size": 2, "gradient_accumulation_steps": 1},
        {"optim": "sgd", "engine": "stock"},
        {"optim": "sgd", "lr_scheduler_type": "polynomial"},
        {"optim": "adamw", "warmup_ratio": 0.25},
    ],
    ids=str,
)
def test_full_tuning_follows_a_loop_written_with_the_stock_model(options, changes):
    options |= {"tuner_type": "full", "dataset_shuffle": False, "max_steps": 5} | changes
    result, rows = longspan.sft(**options), rows_of(options)

    model = stock_model(options["model"])
    start = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    groups = [{"params": [p], "weight_decay": 0.1 if p.ndim > 1 else 0} for p in model.parameters()]
    sgd = options["optim"] == "sgd"
    optimizer = torch.optim.SGD(groups, 0.01) if sgd else torch.optim.AdamW(groups, 0.01, (0.9, 0.95))
    schedule = get_scheduler(options.get("lr_scheduler_type", "cosine"), optimizer, 0 if sgd else 2, 5)
    for line, first in zip(read_log(result.output_dir), [0, 2, 4, 0, 2], strict=True):
        loss, gradients = reference(model, rows[first : first + 2])
        for name, parameter in model.named_parameters():
            parameter.grad = gradients[name]
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), options.get("max_grad_norm", 1) or torch.inf)
        assert norm > 1
        expected = [loss, norm.item(), schedule.get_last_lr()[0]]
        assert [line["loss"], line["grad_norm"], line["learning_rate"]] == pytest.approx(expected, rel=1e-4)
        optimizer.step()
        schedule.step()
        model.zero_grad()

    def update(each):
        return {name: parameter.detach() - start[name] for name, parameter in each.named_parameters()}

    assert relative_error(update(stock_model(result.checkpoint)), update(model)) < 1e-3


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"use_dora": True, "use_rslora": True, "target_modules": ["q_proj", "down_proj"]},
        {"modules_to_save": ["lm_head", "norm"]},
        {"modules_to_save": ["embed_tokens"], "target_modules": ["all-linear", "lm_head"]},
    ],
    ids=str,
)
@pytest.mark.slow
def test_stock_peft_loads_the_adapter_and_gets_the_logged_validation_loss(options, changes):
    options |= {"val_dataset": options["dataset"], "eval_on_start": True, "per_device_eval_batch_size": 3} | changes
    result, rows = longspan.sft(**options), rows_of(options)
    before, after = (line["eval_loss"] for line in read_log(result.output_dir, "eval_loss"))
    base = stock_model(options["model"])
    assert reference(base, rows)[0] == pytest.approx(before, abs=1e-4)
    tuned = PeftModel.from_pretrained(base, result.checkpoint, is_trainable=True).eval()
    assert reference(tuned, rows)[0] == pytest.approx(after, abs=1e-4)
    assert after < before - 0.1


@pytest.mark.slow
def test_bf16_full_tuning_keeps_updates_that_bf16_cannot_hold(options, tmp_path):
    """Each step moves a norm weight near 1 by 2e-4, a twentieth of the gap to the next bf16 number."""
    stock_model(options["model"]).bfloat16().save_pretrained(tmp_path / "rounded")
    options |= {"model": tmp_path / "rounded", "tuner_type": "full", "learning_rate": 2e-4, "max_steps": 60}
    options |= {"lr_scheduler_type": "constant", "add_version": True, "tile_size": 64}
    write_jsonl(options["dataset"], [{"input_ids": list(range(40))}])
    start, updates = load_file(tmp_path / "rounded/model.safetensors"), []
    for dtype in ("bfloat16", "float32"):
        weights = load_file(longspan.sft(**options | {"torch_dtype": dtype}).checkpoint / "model.safetensors")
        updates.append({name: weights[name].float() - start[name].float() for name in start if "norm" in name})
    assert relative_error(*updates) < 0.3  # allows for the final rounding; if updates were lost, the error is 1


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.slow
def test_half_precision_lora_learns_and_is_saved_in_fp32(options, dtype):
    options |= {"torch_dtype": dtype, "max_steps": 12, "gradient_accumulation_steps": 5, "tile_size": 256}
    result = longspan.sft(**options)
    log = read_log(result.output_dir)
    assert log[-1]["loss"] < log[0]["loss"] - 0.5
    assert 0.1 < log[-1]["grad_norm"] < 100
    for weight in load_file(result.checkpoint / "adapter_model.safetensors").values():
        assert not torch.equal(weight, weight.to(getattr(torch, dtype)).float())


def test_a_step_that_overflows_fp16_is_repeated_and_not_lost(options, capsys):
    write_jsonl(options["dataset"], [{"input_ids": [3, 4]}])
    options |= {"max_steps": 2, "add_version": True, "lora_dropout": 0, "optim": "sgd"}
    half, single = (read_log(longspan.sft(**options | {"torch_dtype": x}).output_dir) for x in ("fp16", "fp32"))
    assert "Step 1 overflowed" in capsys.readouterr().out
    assert half[1]["loss"] < half[0]["loss"] - 0.02
    assert half[0]["loss"] == pytest.approx(single[0]["loss"], abs=0.01)


@pytest.mark.parametrize("kind", ["linear", "dynamic", "yarn"])
def test_rope_scaling_is_applied_and_saved(options, kind):
    write_jsonl(options["dataset"], [{"input_ids": [index * 7 % 250 for index in range(700)]}])
    options |= {"rope_scaling": kind, "max_length": 1024, "tuner_type": "full", "learning_rate": 0, "max_steps": 1}
    result = longspan.sft(**options | {"tile_size": 256})
    saved, rows, (line,) = stock_model(result.checkpoint), rows_of(options), read_log(result.output_dir)
    assert {"rope_type": kind, "factor": 2.0}.items() <= saved.config.rope_parameters.items()
    assert line["loss"] == pytest.approx(reference(saved, rows)[0], abs=1e-5)
    assert line["loss"] != pytest.approx(reference(stock_model(options["model"]), rows)[0], abs=1e-4)


@pytest.mark.parametrize("kind", ["linear", "dynamic", "yarn"])
def test_an_adapters_rope_scaling_is_restored_from_its_arguments(options, kind):
    write_jsonl(options["dataset"], [{"input_ids": [index * 7 % 250 for index in range(700)]}])
    options |= {"rope_scaling": kind, "max_length": 1024, "max_steps": 1, "val_dataset": options["dataset"]}
    result = longspan.sft(**options | {"tile_size": 256})
    saved = json.loads((result.checkpoint / "args.json").read_text())
    base = stock_model(saved["model"], rope_parameters=saved["rope_scaling"])
    tuned = PeftModel.from_pretrained(base, result.checkpoint, is_trainable=True).eval()
    (line,) = read_log(result.output_dir, "eval_loss")
    assert line["eval_loss"] == pytest.approx(reference(tuned, rows_of(options))[0], abs=1e-5)


def test_what_a_run_shows_and_writes(options, capsys):
    write_jsonl(options["dataset"], [chat("[bold]\x1b[2J" + "x" * 200, "90 days.")] * 5)
    options |= {"split_dataset_ratio": 0.2, "eval_steps": 2, "logging_steps": 3, "report_to": "tensorboard"}
    assert main([*flags(options), "--add_version", "true", "--padding_free", "true"]) == 0
    shown, (folder,) = capsys.readouterr().out, options["output_dir"].glob("v0-*")
    for part in ("float32 (set by", "32 (set by", "seq_len=239 → shard_len=239", "4 rows of 239", "--padding_free has"):
        assert part in shown
    assert "[bold]\\x1b[2J" in shown
    assert "assistant\\n⟦90 days.<|im_end|>⟧" in shown
    assert shown.splitlines()[-1].endswith(str(folder / "checkpoint-4"))

    log = read_log(folder)
    assert [(line["global_step"], line["epoch"]) for line in log] == [(1, 0.5), (3, 1.5), (4, 2)]
    assert log[0].keys() >= {"grad_norm", "learning_rate", "token_acc", "step_time", "memory_allocated"}
    assert log[0]["tokens_per_second"] * log[0]["step_time"] == pytest.approx(2 * 239)
    assert [(line["global_step"], "loss" in line) for line in read_log(folder, "eval_loss")] == [(2, False), (4, False)]
    status_store = EventAccumulator(str(folder / "runs")).Reload()
    assert [event.value for event in status_store.Scalars("train/loss")] == pytest.approx(
        [line["loss"] for line in log]
    )
    assert [event.step for event in status_store.Scalars("eval/loss")] == [2, 4]

    arguments = json.loads((folder / "args.json").read_text())
    assert arguments.keys() > SftOptions.model_fields.keys()
    assert (arguments["format_version"], arguments["max_length"]) == (1, 512)
    assert arguments == json.loads((folder / "checkpoint-4/args.json").read_text())
    assert AutoTokenizer.from_pretrained(folder / "checkpoint-4").chat_template == byte_tokenizer().chat_template


def test_progress_moves_inside_a_step(options, capsys, monkeypatch):
    monkeypatch.setattr("longspan.train.display._PLAIN_INTERVAL", -1)
    longspan.sft(**options | {"max_steps": 1, "gradient_accumulation_steps": 1})
    lines = [line for line in capsys.readouterr().out.splitlines() if line.endswith(" left")]
    shares = [int(re.match(r"working on step 1 of 1 \((\d+)% of this step\)", line)[1]) for line in lines]
    assert (len(set(shares)) > 5, shares) == (True, sorted(shares))
    assert all("tokens/s" in line and "GiB" in line for line in lines)


def test_a_step_without_labels_changes_nothing(options):
    good, idle = {"input_ids": [3, 4, 5]}, {"input_ids": [3, 4, 5], "labels": [-100] * 3}
    write_jsonl(options["dataset"], [good, idle])
    options |= {"gradient_accumulation_steps": 1, "dataset_shuffle": False, "max_steps": 2, "save_steps": 1}
    run = longspan.sft(**options).output_dir
    first, second = ((run / f"checkpoint-{step}/adapter_model.safetensors").read_bytes() for step in (1, 2))
    assert first == second


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": None}, "Add --model"),
        ({"dataset": None}, "Add --dataset"),
        ({"model": "./absent"}, "does not exist"),
        ({"model": "."}, "no config.json"),
        ({"model": "bloom"}, "bloom model.*--engine stock"),
        ({"model": "bare"}, "no tokenizer"),
        ({"model": "damaged"}, "Cannot read the configuration"),
        ({"dataset": "absent.jsonl"}, "absent.jsonl does not exist"),
        pytest.param({"dataset": "x" * 300}, "Cannot use a path", id="name too long"),
        ({"dataset": "*.parquet"}, "does not exist"),
        ({"packing": True, "engine": "stock"}, "keeps packed rows apart"),
        ({"packing": True, "rope_scaling": "dynamic", "max_length": 1024}, "Leave out --packing"),
        ({"val_dataset": "broken.jsonl"}, "broken.jsonl line 1 is not valid JSON"),
        ({"val_dataset": "train.jsonl", "split_dataset_ratio": 0.1}, "Keep one"),
        ({"dataset": "idle.jsonl"}, "no labels at all"),
        ({"max_length": 60}, "over max_length 60.*--truncation_strategy delete"),
        ({"target_modules": ["q_proj", "v_porj"]}, "Did you mean 'v_proj'"),
        ({"target_modules": ["mlp"]}, "PEFT refused"),
        ({"modules_to_save": ["head"]}, "Did you mean 'lm_head'"),
        ({"chat_template": "absent.jinja"}, "Cannot read --chat_template"),
        ({"rope_scaling": "yarn"}, "above the model's 512"),
        ({"rope_scaling": {"factor": 2}}, "needs a rope_type"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "not valid"),
        ({"quant_bits": 4, "tuner_type": "full"}, "Quantised weights cannot train"),
        ({"quant_bits": 4, "modules_to_save": ["up_proj"], "target_modules": ["q_proj"]}, "quantised matrix"),
        ({"quant_bits": 8, "offload_weights": True}, "cannot move 8-bit"),
        ({"use_galore": True}, "Add --tuner_type full"),
        ({"stream_kv": True, "offload": "none"}, "Leave out --offload none"),
        ({"offload_dir": "train.jsonl/scratch"}, "Cannot offload"),
        ({"device_memory": "100MiB"}, "does not fit: it needs .* GiB of device memory"),
        ({"max_model_len": 1000}, "Add --rope_scaling"),
        ({"attn_impl": "cudnn"}, "Use attn_impl auto"),
        ({"output_dir": "train.jsonl/run"}, "not a writable folder"),
        ({"resume_from_checkpoint": "absent"}, "no such folder"),
    ],
    ids=str,
)
def test_bad_input_is_refused_before_weights_load(options, tmp_path, monkeypatch, changes, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("weights were loaded"))
    tiny_model("bloom").config.save_pretrained("bloom")
    tiny_model().config.save_pretrained("bare")
    (tmp_path / "damaged").mkdir()
    (tmp_path / "damaged/config.json").write_text("{")
    (tmp_path / "broken.jsonl").write_text("{")
    write_jsonl(tmp_path / "idle.jsonl", [{"input_ids": [1, 2], "labels": [-100, -100]}])
    with pytest.raises(Refused, match=message):
        longspan.sft(**options | changes)
    assert not options["output_dir"].exists()


def with_weights(options, tmp_path, change):
    options["model"] = shutil.copytree(options["model"], tmp_path / "changed")
    weights = load_file(options["model"] / "model.safetensors")
    change(weights)
    save_file(weights, options["model"] / "model.safetensors", {"format": "pt"})


def test_missing_weights_are_refused_and_not_made_up(options, tmp_path):
    with_weights(options, tmp_path, lambda weights: weights.pop("model.norm.weight"))
    with pytest.raises(Refused, match=r"model\.norm\.weight"):
        longspan.sft(**options)


def test_generation_settings_are_saved_as_they_came(options, tmp_path):
    options["model"], settings = (
        shutil.copytree(options["model"], tmp_path / "copy"),
        {"temperature": 0.6, "eos_token_id": [2, 3]},
    )
    (options["model"] / "generation_config.json").write_text(json.dumps(settings))
    checkpoint = longspan.sft(**options | {"tuner_type": "full", "max_steps": 1}).checkpoint
    assert settings.items() <= stock_model(checkpoint).generation_config.to_dict().items()


def test_a_loss_that_is_not_finite_stops_the_run_and_names_the_rows(options, tmp_path):
    with_weights(options, tmp_path, lambda weights: weights["model.norm.weight"].fill_(torch.nan))
    with pytest.raises(Failed, match=r"loss of step 1 is not finite.*train.jsonl line"):
        longspan.sft(**options)
    assert not list(options["output_dir"].glob("checkpoint-*"))


def test_out_of_memory_names_the_setting_to_change(options, capsys, monkeypatch):
    monkeypatch.setattr("longspan.engine.tiled.heads.run_head", lambda _, hidden: hidden.new_empty(2**58))
    assert main(flags(options)) == 1
    assert "lower --tile_size from 32 to 16" in capsys.readouterr().err.splitlines()[-1]


def test_the_stock_engine_trains_a_family_that_tiles_refuse(options, tmp_path):
    tiny_model("bloom", vocab_size=260).save_pretrained(tmp_path / "bloom")
    byte_tokenizer().save_pretrained(tmp_path / "bloom")
    options |= {"model": tmp_path / "bloom", "gradient_accumulation_steps": 5}
    with pytest.raises(Refused, match=r"cannot yet run this bloom model.*--engine stock"):
        longspan.sft(**options)
    log = read_log(longspan.sft(**options, engine="stock").output_dir)
    assert log[-1]["loss"] < log[0]["loss"]


@pytest.mark.slow
def test_the_command_in_its_own_process_from_a_yaml_file(options, tmp_path):
    (tmp_path / "run.yaml").write_text("".join(f"{name}: {value}\n" for name, value in options.items()))
    command = [sys.executable, "-m", "longspan", "sft", "run.yaml", "--max_steps", "2"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    assert (options["output_dir"] / "checkpoint-2/adapter_model.safetensors").exists()


def test_rows_beyond_learnt_positions_are_refused(options, tmp_path):
    GPT2Config(n_positions=16, n_layer=1).save_pretrained(tmp_path / "gpt2")
    write_jsonl(options["dataset"], [{"input_ids": list(range(20))}])
    with pytest.raises(Refused, match=r"cannot be extended.*set --max_length 16"):
        set_up(options | {"model": tmp_path / "gpt2", "max_length": 20})
