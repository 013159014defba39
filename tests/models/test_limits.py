"""A model's length limit, and the tokens that its frozen head cannot learn."""

import json
import re
import shlex

import pytest
import torch
from transformers import AutoTokenizer

import longspan
from longspan import Refused
from longspan.commands.cli import main
from longspan.models.untrained import count_alike
from tests.helpers import SMOLLM, byte_tokenizer, chat, stock_model, tiny_model, write_jsonl

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def saved(folder, family="qwen2", **written):
    tiny_model(family, vocab_size=260, max_position_embeddings=64).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | written))
    return folder


def test_yarn_that_was_added_to_config_json_raises_the_limit(train, tmp_path):
    base = saved(tmp_path / "base", rope_scaling=YARN, rope_parameters=None)
    checkpoint = train(model=base, dataset=write_jsonl(tmp_path / "rows.jsonl", [chat("a" * 170, "b")]), max_steps=1)
    assert longspan.infer(adapters=checkpoint, prompt="a" * 170, max_new_tokens=1)["prompt_tokens"] > 170
    merged = longspan.export(adapters=checkpoint)
    assert AutoTokenizer.from_pretrained(merged).model_max_length == 256
    ours, theirs = (stock_model(folder).model.rotary_emb for folder in (merged, base))
    assert torch.equal(ours.inv_freq, theirs.inv_freq) and ours.attention_scaling == theirs.attention_scaling > 1
    assert ours.config.max_position_embeddings == 256
    with pytest.raises(Refused, match="over the model's 256"):
        longspan.infer(model=base, prompt="a", max_model_len=257)


@pytest.mark.parametrize(
    ("written", "flags"),
    [
        ({}, ""),
        ({}, "--max_length 32"),
        ({}, "--rope_scaling linear --max_model_len 128"),
        ({}, "--rope_scaling none --max_model_len 128"),
        ({"max_position_embeddings": 512}, "--max_length 32"),
        ({"max_position_embeddings": 512}, "--max_model_len 32"),
        ({"rope_scaling": YARN}, ""),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, ""),
    ],
    ids=str,
)
def test_the_remedy_for_a_long_prompt_works(tmp_path, capsys, written, flags):
    words = ["infer", "--model", str(saved(tmp_path, **written)), "--prompt", "a" * 300, "--max_new_tokens", "1"]
    words += ["--engine", "stock", *flags.split()]
    assert main(words) == 2
    assert main([*words, *shlex.split(re.search(r"or set (.*)\.\n", capsys.readouterr().err)[1])]) == 0


def test_no_flag_is_offered_where_positions_are_learned(tmp_path):
    with pytest.raises(Refused, match="cannot be extended") as refusal:
        longspan.infer(model=saved(tmp_path, "gpt2"), prompt="a" * 300)
    assert "--" not in str(refusal.value)


@pytest.mark.parametrize("is_tied", [True, False])
def test_an_untrained_end_of_turn_token_is_refused_with_a_remedy(train, tmp_path, is_tied):
    model, tokenizer = tiny_model("llama", vocab_size=322, tie_word_embeddings=is_tied), byte_tokenizer()
    for ends in (model.get_input_embeddings(), model.get_output_embeddings()):
        ends.weight.data[258:] = ends.weight.data.mean(0) + 1e-3 * torch.randn(64, 32)
    tokenizer.eos_token = "<s>"
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    remedies = "--modules_to_save embed_tokens lm_head, or use --chat_template plain"
    with pytest.raises(Refused, match=rf"<\|im_end\|>.* 63 other tokens.*{remedies}"):
        train(model=tmp_path)
    assert train(model=tmp_path, max_steps=1, modules_to_save=["embed_tokens", "lm_head"])
    assert train(model=tmp_path, max_steps=1, chat_template="plain")


def test_a_row_that_tuning_has_moved_a_little_counts_as_trained():
    head = torch.randn(500, 64, generator=torch.Generator().manual_seed(0))
    head[400:] *= 1e-3
    head[400] += 0.02
    assert count_alike(head, [0, 400, 401]) == {401: 99}


@pytest.mark.hub
@pytest.mark.exhaustive
def test_a_real_instruct_model_has_learnt_its_end_of_turn_token_and_its_base_has_not():
    heads = (stock_model(name).lm_head.weight.detach() for name in (SMOLLM, SMOLLM.removesuffix("-Instruct")))
    assert [list(count_alike(head, [0, 2])) for head in heads] == [[], [2]]
