"""Layers that are not recomputed (`keep_layers`) must match the stock model. Also tests how many the planner keeps."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import is_fake

from longspan import Refused
from longspan.engine.planner.choose import Planner
from longspan.engine.planner.footprint import TraceSpec
from longspan.engine.planner.memory import MemoryBudget
from longspan.engine.planner.meter import Meter
from longspan.engine.prepare import attach, engine_of
from longspan.engine.settings import EngineConfig
from longspan.engine.tiled.layer import TiledLayer
from longspan.engine.tiled.stock_layer import StockLayer
from tests.engine.test_exactness import VARIANTS
from tests.families import family_model
from tests.helpers import assert_match, batch_of, random_ids, reference, step, tiled, tiny_model
from tests.ranks import in_group

pytestmark = pytest.mark.filterwarnings("ignore:A soft-cap")
# Windows, sinks and experts, shared K/V with per-layer inputs, and a recurrent state.
MECHANISMS = ["mistral", "gpt_oss", "gemma4_text", "qwen3_5_text"]


def rows_on(device):
    rows = [(ids := random_ids(length, seed=length, device=device), ids.clone()) for length in (19, 8)]
    rows[0][1][:9] = -100  # so that the last layer has a tile without labels
    return rows


@pytest.mark.parametrize("family", MECHANISMS)
@pytest.mark.slow
def test_any_share_of_the_graphs_gives_the_stock_gradients(device, family):
    model, rows = family_model(family, lora=family == "mistral", device=device), rows_on(device)
    wanted = reference(model, rows)
    for kept, settings in ((0.4, {}), (1.6, {"keep_attention": False, "offload": "disk"}), (9, {})):
        assert_match(step(tiled(model, 6, keep_layers=kept, **settings), **batch_of(rows, "packed")), wanted)


@pytest.mark.parametrize("variant", ["only the first MLP", "DoRA", "hook on mlp", "modules_to_save"])
@pytest.mark.slow
def test_with_other_trained_parts_and_everything_offloaded(device, variant):
    model, rows = VARIANTS[variant]().to(device), rows_on(device)
    prepared = tiled(model, 6, keep_layers=1.5, offload="cpu", stream_kv=True, offload_weights=True)
    assert_match(step(prepared, **batch_of(rows, "right")), reference(model, rows))


@pytest.mark.parametrize(("kept", "recomputed"), [(0, 8), (0.5, 6), (1, 4), (1.3, 3), (2, 0)])
@pytest.mark.slow
def test_a_kept_tile_runs_once_and_dropout_draws_the_same_masks(kept, recomputed):
    model, ids, results = tiny_model(lora={"lora_dropout": 0.2}), random_ids(1, 32), []
    for each in (0, kept):
        torch.manual_seed(0)
        with mock.patch.object(StockLayer, "_call", autospec=True, side_effect=StockLayer._call) as run:
            results.append(step(tiled(model, 8, keep_layers=each), input_ids=ids, labels=ids))
    # Calls on fake tensors come from the planner's trace.
    runs = sum(not is_fake(call.args[2]) for call in run.call_args_list)
    assert runs == 8 + 2 * recomputed  # a recomputed tile runs twice more: once up to its K/V, and once in full
    assert_match(*results)


def test_a_call_whose_graphs_plainly_fit_is_not_traced():
    planner, spec, config = Planner(), TraceSpec(tiny_model(), "cpu"), EngineConfig(tile_size=8, keep_layers=1.5)
    with mock.patch.object(Planner, "_traced", side_effect=AssertionError):
        rough = planner.choose(spec, 30, config, MemoryBudget(math.inf))
    assert rough.plan.keep_layers == 1.5
    assert rough.memory.graphs >= planner.choose(spec, 30, config, MemoryBudget(math.inf), exact=True).memory.graphs


def with_unequal_room(device):
    model, rows = family_model("qwen3_5_text", device=device), rows_on(device)
    with mock.patch("longspan.engine.planner.choose.tile_sizes", lambda *_: [4]):
        engine = engine_of(prepared := tiled(model, "auto", group=dist.group.WORLD))
        spec = engine.spec(prepared)
        need = engine.planner.choose(spec, 27, EngineConfig(), MemoryBudget(math.inf, spare=math.inf)).memory
        budget = MemoryBudget(math.inf, spare=need.device - dist.get_rank() * need.graphs / 2)
        attach(prepared, replace(engine, budget=budget))
        with mock.patch.object(TiledLayer, "_recompute", autospec=True, side_effect=TiledLayer._recompute) as again:
            assert_match(step(prepared, **batch_of(rows, "packed")), reference(model, rows))
    return again.call_count


@pytest.mark.ranks
@pytest.mark.exhaustive
def test_ranks_keep_what_the_one_with_least_room_can():
    first, second = in_group(2, with_unequal_room)
    assert 0 < first == second < 3 * 4


@pytest.mark.slow
def test_spare_memory_buys_larger_tiles_and_then_graphs(monkeypatch):
    # Use the tile sizes of a wide model.
    monkeypatch.setattr("longspan.engine.planner.choose.tile_sizes", lambda *_: [4096, 2048])
    planner, spec = Planner(), TraceSpec(tiny_model(num_hidden_layers=8), "cuda")

    def chosen(spare, **wishes):
        settings, need, _ = planner.choose(
            spec, 100_000, EngineConfig(**wishes), MemoryBudget(math.inf, math.inf, spare=spare)
        )
        return settings.tile_size, round(settings.keep_layers, 1), need

    least, (*most, whole) = chosen(1)[2], chosen(math.inf)
    assert most == [16384, 8]
    assert chosen(whole.device - whole.graphs * 5.5 / 8)[:2] == (16384, 2.5)
    assert chosen(whole.device - whole.graphs - 1)[0] == 8192
    assert chosen(least.device)[:2] == (4096, 0)
    for wish in ({"tile_size": 4096}, {"offload": "cpu"}, {"keep_attention": False}, {"offload_weights": True}):
        assert chosen(math.inf, **wish)[:2] == (4096, 0)
    assert chosen(math.inf, keep_layers=0)[:2] == (16384, 0)


@pytest.mark.parametrize("kept", [1.5, 4])
@pytest.mark.slow
def test_the_plan_bounds_what_kept_graphs_take(kept):
    model = tiled(
        tiny_model(lora={"lora_dropout": 0.1}, num_hidden_layers=4, intermediate_size=400), 64, keep_layers=kept
    )
    engine, ids = engine_of(model), random_ids(1, 512)
    model(input_ids=ids[:, :9], labels=ids[:, :9]).loss.backward()  # gradients exist, and the kernel has been checked
    with Meter() as meter:
        model(input_ids=ids, labels=ids).loss.backward()
    need = engine.planner.choose(
        engine.spec(model.get_base_model()), 512, engine.config, MemoryBudget(math.inf), True
    ).memory
    assert meter.peak <= need.device <= 1.3 * meter.peak


@pytest.mark.parametrize("kept", [-1, "all", True, math.nan])
def test_a_value_that_is_no_number_of_layers_is_refused(kept):
    with pytest.raises(Refused, match="keep_layers"):
        tiled(tiny_model(), 4, keep_layers=kept)


def test_a_balance_loss_reaches_kept_and_recomputed_routers():
    model, ids = family_model("qwen3_moe", router_aux_loss_coef=0.5), random_ids(1, 20)
    batch = {"input_ids": ids, "labels": ids, "output_router_logits": True}
    assert_match(step(tiled(model, 6, keep_layers=1.4), **batch), step(model, **batch))


def test_a_kept_layer_is_planned_with_the_offloaded_weights_that_its_graph_holds():
    planner, spec = Planner(), TraceSpec(tiny_model(lora={}).get_base_model(), "cuda")
    wishes = [EngineConfig(16, keep_layers=1, offload_weights=offloads) for offloads in (False, True)]
    without, with_weights = (
        planner.choose(spec, 64, x, MemoryBudget(math.inf, math.inf)).memory.graphs for x in wishes
    )
    frozen = (x.nbytes for x in spec.model.model.layers[1].parameters() if not x.requires_grad)
    assert with_weights - without == sum(frozen)
