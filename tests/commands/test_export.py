import json
from unittest import mock

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoTokenizer, BitsAndBytesConfig

from longspan import Failed, Refused, evaluate, export
from longspan.commands.cli import main
from tests.families import family_model
from tests.helpers import (
    CHATML,
    byte_tokenizer,
    random_ids,
    relative_error,
    rounded_to_4_bits,
    stock_model,
    write_jsonl,
)

IDS = random_ids(1, 40)


def assert_same(merged, wanted, base):
    found, wanted, base = (model.eval()(input_ids=IDS).logits.detach() for model in (merged, wanted, base))
    assert (found - wanted).norm() < 1e-4 * wanted.norm() < 0.1 * (base - wanted).norm()


@pytest.mark.filterwarnings("ignore:.*tie", "ignore:Setting `save_embedding")
@pytest.mark.parametrize(
    ("options", "stays_tied"),
    [
        ({}, True),
        ({"use_dora": True}, True),
        ({"modules_to_save": ["lm_head", "norm"]}, False),
        ({"modules_to_save": ["embed_tokens"]}, False),
        ({"target_modules": ["lm_head", "embed_tokens", "q_proj"]}, False),
    ],
)
def test_the_merged_model_is_the_adapted_one(model_folder, train, tmp_path, options, stays_tied):
    checkpoint = train(**options)
    assert main(["export", "--adapters", str(checkpoint), "--merge_lora", "true", "--output_dir", str(tmp_path)]) == 0
    merged = stock_model(tmp_path)
    assert_same(
        merged, PeftModel.from_pretrained(stock_model(model_folder), checkpoint).cpu(), stock_model(model_folder)
    )
    assert merged.config.tie_word_embeddings == stays_tied
    assert merged.generation_config.eos_token_id == [byte_tokenizer().eos_token_id]
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template == CHATML


def test_rope_scaling_is_in_the_config(model_folder, train, tmp_path):
    checkpoint = train(rope_scaling="yarn", max_model_len=2048)
    merged = stock_model(export(adapters=checkpoint, output_dir=tmp_path / "new" / "model"))
    rope = json.loads((checkpoint / "args.json").read_text())["rope_scaling"]
    base = stock_model(model_folder, rope_parameters=rope, max_position_embeddings=2048)
    unscaled = PeftModel.from_pretrained(stock_model(model_folder), checkpoint).cpu()
    assert_same(merged, PeftModel.from_pretrained(base, checkpoint).cpu(), unscaled)
    assert merged.config.max_position_embeddings == 2048


@pytest.mark.parametrize("bits", [4, 8])
def test_qlora_merges_into_the_weights_that_it_was_trained_against(model_folder, train, tmp_path, bits):
    pytest.importorskip("bitsandbytes")
    checkpoint = train(tuner_type="qlora") if bits == 4 else train(quant_bits=8)
    base = rounded_to_4_bits(stock_model(model_folder))
    if bits == 8:
        packed = BitsAndBytesConfig(load_in_8bit=True)
        base = stock_model(model_folder, quantization_config=packed, device_map="cpu").dequantize()
    unquantised = PeftModel.from_pretrained(stock_model(model_folder), checkpoint).cpu()
    merged = stock_model(export(adapters=checkpoint, output_dir=tmp_path))
    assert_same(merged, PeftModel.from_pretrained(base, checkpoint).cpu(), unquantised)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())


def test_a_wider_export_quantises_the_base_as_its_run_did(train, tmp_path):
    pytest.importorskip("bitsandbytes")
    checkpoint = train(tuner_type="qlora", torch_dtype="bfloat16", target_modules=["q_proj"])
    own, wide = (
        load_file(
            export(adapters=checkpoint, output_dir=tmp_path / str(dtype), torch_dtype=dtype) / "model.safetensors"
        )
        for dtype in (None, "float32")
    )
    assert {x.dtype for x in wide.values()} == {torch.float32}
    assert all(torch.equal(x.float(), wide[name]) != ("q_proj" in name) for name, x in own.items())


def test_experts_adapted_with_a_balance_loss_train_as_stock_and_merge(train, tmp_path):
    (base := family_model("qwen3_moe")).save_pretrained(tmp_path / "base")
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": IDS[0, :length].tolist()} for length in (40, 9)])
    options = {"model": tmp_path / "base", "dataset": rows, "lora_dropout": 0, "optim": "sgd", "learning_rate": 0.1}
    options |= {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "gradient_accumulation_steps": 2}
    checkpoints = [
        train(**options, engine=engine, router_aux_loss_coef=weight)
        for engine, weight in (("tiled", 1.0), ("stock", 1.0), ("tiled", 0.0))
    ]
    tiled, stock, without = (load_file(x / "adapter_model.safetensors") for x in checkpoints)
    assert relative_error(tiled, stock) < 1e-5 < 0.1 * relative_error(without, stock)
    adapted = PeftModel.from_pretrained(stock_model(tmp_path / "base"), checkpoints[0]).cpu()
    assert_same(stock_model(export(adapters=checkpoints[0], output_dir=tmp_path / "merged")), adapted, base)


@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
@pytest.mark.slow
def test_a_model_with_a_vision_tower_stays_one(train, tmp_path, family, tuner):
    (base := family_model(family)).save_pretrained(tmp_path / "base")
    (tmp_path / "base" / "preprocessor_config.json").write_text("{}")
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": IDS[0].tolist()}])
    checkpoint = train(model=tmp_path / "base", dataset=rows, tuner_type=tuner, tile_size=16)
    folder = export(adapters=checkpoint) if tuner == "lora" else checkpoint
    found, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert type(found) is type(base) and not report["missing_keys"] and not report["unexpected_keys"]
    changed = [name for name, x in found.state_dict().items() if not torch.equal(x, base.state_dict()[name])]
    assert changed and not any("vis" in name or "projector" in name for name in changed)
    assert (folder / "preprocessor_config.json").exists()


def test_nothing_is_overwritten_or_left_half_written(train, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    with pytest.raises(Refused, match="not empty"):
        export(adapters=train(), output_dir=tmp_path)
    with pytest.raises(Refused, match="nothing to export"):
        export(adapters=train(), merge_lora=False, output_dir=tmp_path / "new")
    full = mock.patch("longspan.models.heritage.copy_companions", side_effect=OSError(28, "No space left on device"))
    with full, pytest.raises(Failed, match="No space"):
        export(adapters=train(), output_dir=tmp_path / "new")
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("family", "tuner"),
    [("qwen2_moe", "lora"), ("qwen3_next", "lora"), ("deepseek_v3", "lora"), ("gpt2", "qlora"), ("gemma3", "qlora")],
)
@pytest.mark.slow
def test_other_families_go_from_training_to_a_merged_model(train, tmp_path, family, tuner):
    if tuner == "qlora":
        pytest.importorskip("bitsandbytes")
    (base := family_model(family)).save_pretrained(tmp_path / "base")
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": IDS[0].tolist()}])
    checkpoint = train(model=tmp_path / "base", dataset=rows, tuner_type=tuner, max_steps=1)
    merged = type(base).from_pretrained(export(adapters=checkpoint)).eval()
    wanted = evaluate(adapters=checkpoint, val_dataset=rows, torch_dtype="float32", output_dir=tmp_path / "scores")
    assert merged(input_ids=IDS, labels=IDS).loss.item() == pytest.approx(wanted["loss"], abs=1e-4)
    changed = [name for name, x in merged.state_dict().items() if not torch.equal(x, base.state_dict()[name])]
    assert changed and not any(".experts." in name or "vision" in name for name in changed)
