"""Runs the commands, with default adapters, on models with sparse attention, Mamba-2 or a vision tower."""

import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

import longspan
from longspan.commands.cli import main
from tests.families import family_model
from tests.helpers import byte_tokenizer, read_log, rows_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:Cannot trace")]
OTHERS = "deepseek_v32 glm_moe_dsa falcon_h1 llama4_text qwen4 qwen3_vl qwen2_5_vl mistral3 gemma4_unified"
RARELY = [pytest.param(family, marks=pytest.mark.exhaustive) for family in OTHERS.split()]


@pytest.mark.parametrize("family", ["qwen4_moe", "nemotron_h", *RARELY])
def test_it_trains_from_the_stock_loss_and_its_merge_loads_as_its_own_class(options, tmp_path, family):
    (base := family_model(family, vocab_size=260, initializer_range=0.1)).save_pretrained(folder := tmp_path / "model")
    byte_tokenizer().save_pretrained(folder)
    options |= {"model": folder, "max_steps": 1, "gradient_accumulation_steps": 5, "tile_size": 64}
    result, rows = longspan.sft(**options), rows_of(options)
    count = sum(int((labels[1:] != -100).sum()) for _, labels in rows)

    def loss(model):
        with torch.no_grad():
            return sum(model(ids[None], labels=x[None], num_items_in_batch=count).loss.item() for ids, x in rows)

    assert read_log(result.output_dir)[0]["loss"] == pytest.approx(loss(base), abs=1e-4)
    assert not any("indexer" in name for name in load_file(result.checkpoint / "adapter_model.safetensors"))
    merged = tmp_path / "merged"
    assert (
        main(["export", "--adapters", str(result.checkpoint), "--merge_lora", "true", "--output_dir", str(merged)]) == 0
    )
    assert json.loads((merged / "config.json").read_text())["architectures"] == [type(base).__name__]
    wanted = loss(PeftModel.from_pretrained(base, result.checkpoint))
    assert loss(type(base).from_pretrained(merged, attn_implementation="eager")) == pytest.approx(wanted, abs=1e-4)
