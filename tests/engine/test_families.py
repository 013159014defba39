"""Every tested family must match its stock model, and any other family must pass the self-check."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

import longspan
from longspan import Refused
from longspan.engine.hf import recurrence
from longspan.engine.hf.support import FAMILIES
from longspan.engine.offload.tiers import TierLimits
from longspan.engine.planner.footprint import TraceSpec
from longspan.engine.planner.stock import stock_activations
from longspan.engine.planner.trace import footprint, trace
from longspan.engine.selfcheck.parity import check_generation
from longspan.engine.selfcheck.tiny_config import shrunk, small_model
from longspan.engine.settings import CallPlan
from longspan.engine.tiled.kv_buffer import WindowKVBuffer
from tests.families import FEATURES, LONGROPE, family_model
from tests.helpers import (
    VOCABULARY,
    assert_match,
    batch_of,
    random_ids,
    reference,
    relative_error,
    step,
    tiled,
    with_lora,
)
from tests.ranks import in_group

pytestmark = pytest.mark.filterwarnings("ignore:A soft-cap", "ignore:fan_in_fan_out", "error:Cannot trace")
MECHANISMS = [
    "mistral",
    "llama4_text",
    "gemma2",
    "gpt_oss",
    "deepseek_v3",
    "gemma4_text",
    "qwen3_next",
    "gemma3",
    "gpt2",
    "qwen4_moe_text",
    "glm_moe_dsa",
    "falcon_h1",
]


def some_rows(device="cpu", lengths=(25, 1, 15)):
    """Return random rows. The first ends one token into a tile of 4 or 8, and has no labels in its first tiles."""
    rows = [(ids := random_ids(length, seed=length, device=device), ids.clone()) for length in lengths]
    rows[0][1][:18] = -100
    return rows


def test_every_listed_family_is_tested():
    assert set(FAMILIES) <= FEATURES.keys()


@pytest.mark.parametrize("family", FEATURES)
def test_gradients_match_with_every_feature_turned_up(device, family):
    rows = some_rows(device)
    # Pad these families on the right: left padding shifts learned positions and Llama 4's temperature.
    side = "right" if family in ("gpt2", "llama4_text") else "left"
    for lora, cases in ((True, [(4, "packed", False), (64, side, True)]), (False, [(8, "right", True)])):
        model = family_model(family, lora, device)
        wanted = reference(model, rows)
        for tile, layout, keep in cases:
            assert_match(step(tiled(model, tile, keep_attention=keep), **batch_of(rows, layout)), wanted)
    for change in FEATURES[family][1]:
        without = family_model(family, False, device, **change)
        own = without.state_dict()
        without.load_state_dict(
            {k: x for k, x in model.state_dict().items() if k in own and own[k].shape == x.shape}, False
        )
        found = reference(without, rows)[1]
        alike = [name for name, x in found.items() if name in wanted[1] and x.shape == wanted[1][name].shape]
        assert relative_error(*({name: x[name] for name in alike} for x in (found, wanted[1]))) > 0.01, change


def test_sinks_and_carried_state_are_large_enough_to_miss():
    model, rows = family_model("gpt_oss"), some_rows()
    wanted = reference(model, rows)[1]
    for layer in model.model.layers:
        layer.self_attn.sinks.data.fill_(-1e4)
    assert relative_error(reference(model, rows)[1], wanted) > 0.01
    model = family_model("qwen3_5_text")
    with mock.patch.object(recurrence._Carry, "get_recurrent_state", lambda *_, **__: None):
        found = step(tiled(model, 8), **batch_of(rows, "packed"))[1]
    assert relative_error(found, reference(model, rows)[1]) > 0.01


def balanced(model, prepared, device):
    batch = batch_of(some_rows(device, (25, 14)), "right") | {"output_router_logits": True}
    aux = model(**batch).aux_loss.item()
    assert prepared(**batch).aux_loss.item() == pytest.approx(aux, rel=1e-5)
    wanted = step(model, **batch)
    assert_match(step(prepared, **batch), wanted)
    assert relative_error(step(model, **batch | {"output_router_logits": False})[1], wanted[1]) > 0.01


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "qwen2_moe", "gpt_oss", "qwen3_next", "qwen4_moe_text"])
@pytest.mark.parametrize("tile", [7, 64])
def test_the_balance_loss_is_that_of_the_whole_call(device, family, tile):
    model = family_model(family, tile == 64, device, router_aux_loss_coef=2.0)
    balanced(model, tiled(model, tile), device)


def test_lora_on_stacked_experts(device):
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    model, rows = with_lora(family_model("qwen3_moe"), **targets).to(device), some_rows(device)
    wanted = reference(model, rows)
    assert any("experts" in name for name in wanted[1])
    assert_match(step(tiled(model, 6), **batch_of(rows, "packed")), wanted)


def on_two_ranks(device):
    for index, family in enumerate(MECHANISMS):
        for mode in ("ulysses", "gather"):
            model, rows = family_model(family, (mode == "gather") == index % 2, device), some_rows(device)
            prepared = tiled(
                model, 4, group=dist.group.WORLD, sequence_parallel_mode=mode, keep_attention=index % 2 == 0
            )
            assert_match(step(prepared, **batch_of(rows, "packed")), reference(model, rows))
    model = family_model("qwen3_moe", False, device, router_aux_loss_coef=2.0)
    balanced(model, tiled(model, 4, group=dist.group.WORLD), device)


@pytest.mark.ranks
def test_each_mechanism_packed_on_two_ranks():
    in_group(2, on_two_ranks)


@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5_text", "mistral"])
def test_what_passes_between_tiles_and_layers_can_be_offloaded_to_the_disk(family, tmp_path):
    model, rows = family_model(family), some_rows()
    with mock.patch("longspan.engine.settings.PAGE", 8), mock.patch("longspan.engine.tiled.kv_buffer.PAGE", 8):
        found = step(tiled(model, 4, offload="disk", stream_kv=True, offload_dir=tmp_path), **batch_of(rows, "packed"))
    assert_match(found, reference(model, rows))


def test_a_window_holds_only_the_keys_within_its_reach():
    held, seen_by = [], WindowKVBuffer.seen_by

    def counting(self, *arguments, **keywords):
        held.append(sum(len(page["k"]) for page in self._pages.values()))
        return seen_by(self, *arguments, **keywords)

    ids = random_ids(1, 200)
    with mock.patch.object(WindowKVBuffer, "seen_by", counting):
        step(tiled(family_model("mistral"), 4), input_ids=ids, labels=ids)
    assert max(held) == 16  # a tile, and the three that a window of 11 reaches into


@pytest.mark.parametrize("family", [*MECHANISMS[1:], "nemotron_h"])
@pytest.mark.slow
@pytest.mark.exhaustive
def test_each_mechanism_can_be_traced(family):
    spec = TraceSpec(family_model(family, lora=True).get_base_model(), "cpu")
    each = footprint(spec, 16)
    kept = trace(spec, CallPlan(16, True, limits=TierLimits()), 64).peak
    layers = spec.model.config.get_text_config().num_hidden_layers
    assert kept <= each.working + 64 * (
        each.resident + each.kv + each.kv_gradients + (layers + 1) * (each.hidden + each.attention)
    )
    assert stock_activations(spec, 1, 640) > each.working


@pytest.mark.parametrize("length", [12, 40])
def test_longrope_follows_the_whole_row(length):
    model = family_model("phi3", original_max_position_embeddings=16, rope_parameters=dict(LONGROPE))
    ids = random_ids(length)
    assert_match(step(tiled(model, 5), input_ids=ids[None], labels=ids[None]), reference(model, [(ids, ids)]))


def test_positions_stay_exact_at_a_million_tokens_in_bf16(tmp_path):
    """Attention depends only on distances, so a row at huge positions must give the same result as at position 0."""
    family_model("llama", rope_parameters=None).save_pretrained(tmp_path)
    model, ids = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16), random_ids(1, 40)
    near, far = ({"input_ids": ids, "labels": ids, "position_ids": torch.arange(40)[None] + x} for x in (0, 2**20))
    wanted = step(tiled(model, 8), **near)[1]
    assert relative_error(step(tiled(model, 8), **far)[1], wanted) < 0.1
    assert (
        relative_error(
            step(
                tiled(model, 8),
                **far | {"position_ids": far["position_ids"].bfloat16().long(), "attention_mask": ids >= 0},
            )[1],
            wanted,
        )
        > 0.5
    )
    cast = copy.deepcopy(model).to(torch.bfloat16)  # which rounds the rotary frequencies too
    assert relative_error(step(tiled(cast, 8), **far)[1], wanted) < 0.1


def full_size(family, **changes):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, num_hidden_layers=4, **changes))


def test_another_family_runs_after_a_self_check_that_leaves_no_trace():
    state = torch.get_rng_state()
    with torch.no_grad():
        longspan.prepare(full_size("starcoder2"))
    assert torch.equal(state, torch.get_rng_state())
    check_generation(full_size("starcoder2"))
    forgetful = mock.patch.object(recurrence._Carry, "get_conv_state", return_value=None)
    with forgetful, pytest.raises(Refused, match="logits differ"):
        check_generation(full_size("lfm2", full_attn_idxs=[1]))
    check_generation(full_size("lfm2", full_attn_idxs=[1]))
    model = small_model(type(full_size("lfm2")), shrunk(full_size("lfm2", full_attn_idxs=[1]).config))
    model.resize_token_embeddings(VOCABULARY, mean_resizing=False)
    assert_match(step(tiled(model, 4), **batch_of(some_rows(), "packed")), reference(model, some_rows()))


@pytest.mark.parametrize(("family", "reason"), [("bloom", "does not run in tiles"), ("mamba", "mamba")])
def test_a_family_that_fails_its_self_check_is_refused(family, reason):
    with pytest.raises(Refused, match=reason):
        longspan.prepare(full_size(family))


def test_the_self_check_sees_a_fault_that_would_begin_at_8192_tokens():
    with (
        mock.patch("longspan.engine.tiled.stock_layer.tempered_in", return_value=[]),
        mock.patch.dict("longspan.engine.selfcheck.parity._verdicts", clear=True),
        pytest.raises(Refused, match="gradients differ"),
    ):
        longspan.prepare(full_size("llama4_text"))
