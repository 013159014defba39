"""Which modules `all-linear` adapts, where a model's names or classes would mislead PEFT."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from longspan.models.lora import add_lora
from longspan.options.schema import BuildOptions
from longspan.utils.errors import Refused
from tests.families import family_model


def adapted_in(model):
    return {name.rpartition(".")[2] for name, module in model.named_modules() if hasattr(module, "lora_A")}


def test_a_router_that_is_a_linear_layer_by_its_class_is_passed_over():
    model, ids = add_lora(family_model("llama4_text"), BuildOptions()), torch.arange(2, 12)[None]
    assert adapted_in(model) == {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
    assert model(ids, labels=ids).loss.isfinite()


def test_naming_such_a_router_is_refused():
    with pytest.raises(Refused, match="router, which also chooses the experts"):
        add_lora(family_model("llama4_text"), BuildOptions(target_modules=["router"]))


def test_a_linear_layer_whose_name_is_a_number_is_not_taken_for_a_decoder_layer():
    config = AutoConfig.for_model("ctrl", n_layer=3, n_embd=16, n_head=2, dff=16, vocab_size=32)
    model = add_lora(AutoModelForCausalLM.from_config(config), BuildOptions())
    assert adapted_in(model) == {"Wq", "Wk", "Wv", "dense", "0", "2"}
