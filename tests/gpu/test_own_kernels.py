"""How longspan uses its kernels for sparse attention and experts. The tests in `tests/engine/` run their code."""

import copy
import itertools
import re
from unittest import mock

import pytest
import torch

from longspan.attention import sparse_fused
from longspan.engine.fused import checking
from longspan.engine.fused.experts import experts_forward, is_stacked, own_experts
from longspan.engine.fused.experts_check import choose_experts
from longspan.engine.fused.routes import FusedRoutes
from longspan.engine.fused.sparse_check import choose_sparse
from longspan.engine.planner.meter import Meter
from longspan.engine.planner.trace import trace
from longspan.engine.prepare import engine_of
from longspan.engine.settings import CallPlan
from longspan.models.hub_code import import_bitsandbytes
from longspan.options.schema import SftOptions
from tests.engine.test_decoder import assert_as_stock, decoder_for
from tests.engine.test_experts import ON_EXPERTS, model_of
from tests.engine.test_families import some_rows
from tests.families import family_model
from tests.gpu.test_commands import losses
from tests.helpers import assert_match, batch_of, byte_tokenizer, random_ids, reference, step, tiled, with_lora
from tests.ranks import in_group

pytestmark = pytest.mark.simulated
SPARSE = {"mark_pairs", "list_partners", "attend_by_query", "add_query_gradients", "add_key_gradients"}
EXPERTS = {"multiply_slots", "sum_outer_products"}


@pytest.fixture(autouse=True)
def rtx4090(card, monkeypatch):
    """The kernels also take fp32 here, so that results can be compared to tight tolerances."""
    card.reset("rtx4090")
    monkeypatch.setattr(checking, "_HALVES", (torch.float32, torch.bfloat16))


def kernels_used(card, model, **settings):
    """Compare a packed batch's gradients with the stock model's."""
    rows, prepared = some_rows(model.device, (21, 6)), tiled(model, 12, **settings)
    prepared(rows[1][0][None], labels=rows[1][0][None])  # the checks call the kernels too
    card.calls.clear()
    assert_match(step(prepared, **batch_of(rows, "packed")), reference(model, rows))
    return card.calls.keys() & (SPARSE | EXPERTS)


@pytest.mark.parametrize("family", ["qwen4_moe_text", "deepseek_v32"])
def test_gradients_match_with_streamed_pages_in_parts(card, family):
    model = model_of(family, "cuda:1")  # which is not the current device
    with mock.patch("longspan.engine.settings.PAGE", 12), mock.patch.object(sparse_fused, "_PAIRS", 200):
        assert kernels_used(card, model, stream_kv=True, offload="cpu") == SPARSE | EXPERTS


def test_replies_and_shared_prefixes_match(card):
    model, ids = model_of("qwen4_moe_text", "cuda"), random_ids(2, 17, device="cuda")
    ids[1, :11] = ids[0, :11]
    assert_match(step(tiled(model, 9), input_ids=ids, labels=ids), reference(model, [(x, x) for x in ids]))
    card.calls.clear()
    assert_as_stock(model, decoder_for(model, 12, experts=True), random_ids(20).tolist(), 2)
    assert card.calls["attend_by_query"] and card.calls["multiply_slots"]


@pytest.mark.parametrize("family", ["gpt_oss", "nemotron_h"], ids=["biased and transposed", "without a gate"])
@pytest.mark.exhaustive
def test_other_forms_of_experts_match(card, family):
    assert kernels_used(card, model_of(family, "cuda")) == EXPERTS


@pytest.mark.exhaustive
def test_frozen_experts_get_no_weight_gradient_and_adapted_ones_match(card):
    import_bitsandbytes(SftOptions())  # or PEFT's import of it would try the hub
    model = model_of("qwen3_moe", "cuda")
    assert kernels_used(card, with_lora(copy.deepcopy(model), target_modules=["q_proj"])) == {"multiply_slots"}
    assert kernels_used(card, with_lora(model, **ON_EXPERTS)) == EXPERTS


def test_a_user_can_ask_for_plain_pytorch(card):
    model = model_of("deepseek_v32", "cuda")
    model.set_experts_implementation("grouped_mm")
    assert not kernels_used(card, model, attn_impl="eager")


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v32"])
def test_a_call_does_not_wait_for_the_gpu(card, family):
    model, ids = tiled(model_of(family, "cuda").bfloat16(), 12), random_ids(1, 30)
    batch = {"input_ids": ids.cuda(), "labels": ids}
    model(**batch).loss.backward()
    before = card.waits
    model(**batch).loss.backward()
    assert card.waits == before


def test_a_tiles_experts_take_at_most_20_launches_forward_and_backward_together(card):
    experts = next(filter(is_stacked, model_of("qwen3_moe", "cuda").bfloat16().requires_grad_(False).modules()))
    x, grad = torch.randn(2, 50, 32, device="cuda", dtype=torch.bfloat16)
    shares, chosen = x[:, :4].topk(2)
    inputs, before = [x.requires_grad_(), shares.requires_grad_()], card.waits
    with Meter() as meter:
        torch.autograd.grad(experts_forward(experts, x, chosen, shares, FusedRoutes), inputs, grad)
    assert card.waits == before and card.calls["multiply_slots"] == 4
    assert meter.work[None].launches + card.calls.total() <= 20


def test_with_lora_on_the_experts_each_pass_takes_at_most_20_launches(card):
    import_bitsandbytes(SftOptions())
    model = with_lora(model_of("qwen3_moe", "cuda").bfloat16(), **ON_EXPERTS, r=3)
    layer, (x, grad) = model.get_decoder().layers[0], torch.randn(2, 50, 32, device="cuda", dtype=torch.bfloat16)
    shares, chosen = x[:, :4].topk(2)
    adapter = [each for each in layer.mlp.experts.parameters() if each.requires_grad]
    inputs, before = [x.requires_grad_(), shares.requires_grad_(), *adapter], card.waits
    with own_experts(layer, model.config, fused=True), Meter() as forward:
        out = layer.mlp.experts(x, chosen, shares)
    kernels = card.calls.total()
    with Meter() as backward:
        torch.autograd.grad(out, inputs, grad)
    assert card.waits == before and [each.dtype for each in adapter] == [torch.float32] * 4
    assert forward.work[None].launches + kernels <= 20
    assert backward.work[None].launches + card.calls.total() - kernels <= 20


def choices(model):
    where = model.device, model.dtype
    return choose_sparse(model.config, "auto", *where), choose_experts(model, *where)


@pytest.mark.parametrize(
    ("name", "result"),
    [
        ("attend_by_query", "out"),
        ("add_query_gradients", "dq"),
        ("add_key_gradients", "dv"),
        ("multiply_slots", "out"),
        ("sum_outer_products", "out"),
    ],
)
@pytest.mark.parametrize("fault", ["wrong", "crash", "slow"])
def test_a_kernel_that_is_faulty_or_loses_the_race_is_not_used(card, monkeypatch, recwarn, name, result, fault):
    from tests.simulated_gpu.liger import KERNELS

    def faulty(given, kernel=KERNELS[name]):
        if fault == "crash":
            raise RuntimeError("Failed to find C compiler")
        kernel(given)
        getattr(given, result).mul_(1.05 if fault == "wrong" else 1)
        card.milliseconds += 1

    monkeypatch.setitem(KERNELS, name, faulty)
    found = choices(model_of("deepseek_v32", "cuda").bfloat16())
    assert [x.is_on for x in found] == [name in EXPERTS, name in SPARSE]
    said = {"wrong": "differs from plain PyTorch", "crash": "C compiler", "slow": "ms against plain PyTorch's 0.0 ms"}
    assert said[fault] in found[name in EXPERTS].reason
    assert any("so plain PyTorch is used" in str(x.message) for x in recwarn) == (fault != "slow")


def test_training_goes_on_in_plain_pytorch_when_the_kernels_do_not_compile(card):
    failing = mock.Mock(side_effect=RuntimeError("Failed to find C compiler"))
    faults = mock.patch.dict("tests.simulated_gpu.liger.KERNELS", mark_pairs=failing, multiply_slots=failing)
    with faults, pytest.warns(UserWarning, match="so plain PyTorch is used"):
        assert not kernels_used(card, model_of("deepseek_v32", "cuda"))


def test_a_card_before_ampere_is_not_asked(card):
    card.reset("t4")
    assert all("Ampere" in x.reason and not x.is_on for x in choices(model_of("deepseek_v32", "cuda")))
    assert not card.calls


def on_a_rank(device):
    from tests.simulated_gpu.card import card

    checking._HALVES, found = (torch.float32,), []
    for family, mode in itertools.product(("qwen4_moe_text", "deepseek_v32"), ("auto", "gather")):
        model = model_of(family, device)
        found.append(kernels_used(card, model, group=torch.distributed.group.WORLD, sequence_parallel_mode=mode))
    return found


@pytest.mark.ranks
@pytest.mark.exhaustive
def test_gradients_match_on_two_ranks():
    assert in_group(2, on_a_rank) == [[SPARSE | EXPERTS] * 4] * 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("adapted", [[], ON_EXPERTS["target_parameters"]], ids=["frozen", "lora"])
def test_qlora_trains_as_in_plain_pytorch_and_the_summary_names_the_kernels(card, options, tmp_path, capsys, adapted):
    model = family_model("qwen3_moe", vocab_size=260, initializer_range=0.05, hidden_size=64, moe_intermediate_size=64)
    model.save_pretrained(folder := tmp_path / "model")
    byte_tokenizer().save_pretrained(folder)
    options |= {"model": folder, "tuner_type": "qlora", "lora_dropout": 0, "offload_weights": True}
    options |= {"target_parameters": adapted, "torch_dtype": "float32"}
    found = losses(options, keep_layers=1)
    assert re.search(r"experts +fused kernels \(they matched", capsys.readouterr().out)
    card.reset("t4")
    assert found == pytest.approx(losses(options), abs=1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("on_experts", [False, True])
@pytest.mark.parametrize("name", ["rtx4090", "t4"])
def test_a_trace_finds_the_memory_that_the_experts_take(card, name, on_experts):
    card.reset(name)
    import_bitsandbytes(SftOptions())
    model = model_of("qwen3_moe", "cuda", num_experts=16, num_experts_per_tok=8, moe_intermediate_size=128)
    model = with_lora(model, **ON_EXPERTS if on_experts else {"target_modules": ["q_proj"]})
    model, ids = tiled(model, 256, keep_layers=0, keep_attention=True, offload="none"), random_ids(1, 512)
    for _ in range(2):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        model(input_ids=ids.cuda(), labels=ids).loss.backward()
    taken, spec = torch.cuda.max_memory_allocated() - before, engine_of(model).spec(model.get_base_model())
    assert spec.experts == (name == "rtx4090")
    assert trace(spec, CallPlan(256, keep_attention=True), 512).peak == pytest.approx(taken, rel=0.1)
