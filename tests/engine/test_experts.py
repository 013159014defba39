"""Stacked experts in tiles, on longspan's own `experts_forward` with plain PyTorch's grouped matmul."""

from types import MethodType
from unittest import mock

import pytest
import torch
from peft import LoraConfig
from torch.utils._python_dispatch import TorchDispatchMode

from longspan.engine.fused import experts
from longspan.engine.fused.routes import Routes
from tests.engine.test_decoder import assert_as_stock, decoder_for
from tests.engine.test_families import some_rows
from tests.families import family_model
from tests.helpers import Shapes, assert_match, batch_of, random_ids, reference, step, tiled, with_lora

ON_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def model_of(family, device="cpu", **changes):
    model = family_model(family, device=device, **changes)
    model.set_experts_implementation("auto")
    return model


def routings(model, **settings):
    """Compare a packed batch's gradients with the stock model's, and count the calls of longspan's experts."""
    rows = some_rows(model.device, (14, 6))
    with mock.patch.object(experts, "Routes", side_effect=Routes) as made:
        found = step(tiled(model, 12, keep_layers=0, **settings), **batch_of(rows, "packed"))
    assert_match(found, reference(model, rows))
    return made.call_count


@pytest.mark.parametrize("family", sorted({*experts._END_IN_A_SUM, "nemotron_h"}))
@pytest.mark.slow
def test_gradients_match_also_where_the_last_product_is_not_recomputed(family):
    assert routings(model_of(family))


@pytest.mark.parametrize(("family", "rank"), [("qwen3_moe", 3), ("qwen3_moe", 8), ("gpt_oss", 8)])
def test_lora_on_experts_matches_and_makes_nothing_of_the_weights_size(device, family, rank):
    model = with_lora(model_of(family, device), **ON_EXPERTS, r=rank)
    assert routings(model)
    prepared, ids = tiled(model, 12), random_ids(1, 20, device=device)
    with Shapes() as shapes:
        prepared(ids, labels=ids).loss.backward()
    stack = next(filter(experts.is_stacked, model.modules())).gate_up_proj
    assert shapes.seen and not {stack.shape, stack.mT.shape} & set(shapes.seen)
    assert_as_stock(model, decoder_for(model.get_base_model(), 12), ids[0].tolist(), 2)


def test_two_active_adapters_and_none_match():
    model = with_lora(model_of("qwen3_moe"), **ON_EXPERTS)
    model.add_adapter("other", LoraConfig(**ON_EXPERTS, init_lora_weights=False))
    model.base_model.set_adapter(["default", "other"])
    assert routings(model)
    prepared, ids = tiled(model, 12), random_ids(1, 20)
    with model.disable_adapter(), prepared.disable_adapter():
        torch.testing.assert_close(prepared(ids, labels=ids).loss, model(ids, labels=ids).loss)


class GroupedProducts(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten._grouped_mm.default
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("hooked", [None, "mlp", "mlp.experts"])
def test_the_last_product_is_recomputed_only_for_a_hook(hooked):
    model, ids = with_lora(model_of("qwen3_moe", num_hidden_layers=1), target_modules=["q_proj"]), random_ids(1, 9)
    if hooked:
        model.get_decoder().layers[0].get_submodule(hooked).register_forward_hook(lambda _, __, out: out.tanh())
    assert routings(model)
    with GroupedProducts() as products:
        tiled(model, 12, keep_layers=0)(ids, labels=ids).loss.backward()
    assert products.count == (6 if hooked else 5)


def test_experts_with_a_switch_that_is_not_known_keep_transformers_code(monkeypatch):
    monkeypatch.setitem(experts._UNKNOWN, "has_gate", False)
    assert not routings(model_of("qwen3_moe"))


@pytest.mark.parametrize("patched", ["module", "class"])
def test_experts_that_were_patched_keep_their_lora(monkeypatch, patched):
    model = with_lora(model_of("qwen3_moe"), **ON_EXPERTS)
    module = next(filter(experts.is_stacked, model.modules()))
    loop = type(module).forward.__wrapped__
    if patched == "class":
        monkeypatch.setattr(type(module), "forward", loop)
    else:
        for each in filter(experts.is_stacked, model.modules()):
            each.forward = MethodType(loop, each)
    assert not routings(model)
