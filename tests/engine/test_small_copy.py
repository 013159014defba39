"""The self-check shrinks the user's own config to a tiny model, and must keep that config valid."""

from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import longspan
from longspan.engine.hf.structure import layers_of
from longspan.engine.selfcheck import sizes
from longspan.engine.selfcheck.depth import shallower
from longspan.engine.selfcheck.parity import find_fault
from longspan.engine.selfcheck.small_copy import small_config
from longspan.engine.selfcheck.tiny_config import text_size, weightless

# Values that a real checkpoint's config.json has, but transformers' default config lacks.
SUPPLIED = {
    "deepseek_v2": {"num_experts_per_tok": 6},
    "hunyuan_v1_dense": {"head_dim": 128},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "falcon_h1": {},
}


def full_width(family, **changes):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **{"num_hidden_layers": 2} | changes))


@pytest.mark.parametrize("family", SUPPLIED)
def test_a_family_whose_sizes_depend_on_each_other_is_shrunk_and_accepted(family):
    model = full_width(family, **SUPPLIED[family])
    assert text_size(weightless(type(model), small_config(type(model), model.config))) < 10**6
    assert longspan.prepare(model) is model


def test_a_width_that_may_not_be_lowered_is_kept_and_a_window_is_still_lowered():
    model = full_width("ministral", hidden_size=64, num_attention_heads=4, num_key_value_heads=2, head_dim=16)
    mlp = type(layers_of(model)[0].mlp)
    stock = mlp.forward

    def demanding(self, x):
        assert self.intermediate_size == model.config.intermediate_size > sizes.VOCABULARY
        return stock(self, x)

    with mock.patch.object(mlp, "forward", demanding):
        small = small_config(type(model), model.config)
        assert find_fault(type(model), small) is None
    assert small.sliding_window < 10 < model.config.sliding_window


def test_an_indexer_gets_enough_heads_that_its_scores_do_not_tie():
    indexer = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_compress_ratio": 4}
    model = full_width("qwen4_exp_text", num_hidden_layers=4, indexer_budget=2048, **indexer)
    assert small_config(type(model), model.config).indexer_n_heads == 16


def test_a_shallower_copy_has_a_layer_of_each_kind():
    model = full_width("lfm2", num_hidden_layers=12, full_attn_idxs=[4, 9])
    assert shallower(model).config.layer_types == [*["conv"] * 4, "full_attention", "conv"]
