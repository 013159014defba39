"""Compares the FLOPs and memory that traces and plans count with closed formulas and with real calls."""

import math
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from longspan.engine.hf.structure import layers_of
from longspan.engine.offload.copy_stream import Copier
from longspan.engine.offload.store import Store
from longspan.engine.offload.tiers import TierLimits
from longspan.engine.offload.weights import offload_layers
from longspan.engine.planner.choose import Planner
from longspan.engine.planner.footprint import TraceSpec
from longspan.engine.planner.memory import MemoryBudget
from longspan.engine.planner.meter import Meter
from longspan.engine.planner.trace import footprint
from longspan.engine.prepare import engine_of
from longspan.engine.settings import EngineConfig, tile_sizes
from longspan.options.schema import SftOptions
from longspan.parallel.grid import Grid
from longspan.sizing.weights import weigh
from tests.families import family_model
from tests.helpers import random_ids, tiled, tiny_model, with_lora

pytestmark = pytest.mark.slow
SHAPES = Path(__file__).parents[2] / "benchmarks/shapes"


def on_meta(shape, **changes):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(SHAPES / shape, **changes), dtype="bfloat16")


@pytest.mark.parametrize("rank", [None, 64])
def test_traced_flops_follow_the_closed_formula(rank):
    """A matrix product with n weights takes 2n FLOPs per token.

    A layer runs forward, is recomputed, and runs backward. The keys and values are computed a third
    time. The recomputation skips the last product, because no gradient needs its result.
    """
    model = on_meta("qwen2.5-7b", num_hidden_layers=2, layer_types=["full_attention"] * 2)
    linears = {name: x.weight for name, x in layers_of(model)[0].named_modules() if isinstance(x, torch.nn.Linear)}
    runs = {name: 3 if name[-6] in "kv" else 1 if "down" in name else 2 for name in linears}
    layer = sum(2 * x.numel() * (runs[name] + (1 if rank else 2)) for name, x in linears.items())
    layer += sum(2 * (rank or 0) * sum(x.shape) * (runs[name] + 2) for name, x in linears.items())
    head = 2 * model.lm_head.weight.numel() * (2 if rank else 3)
    if rank:
        model = with_lora(model, r=rank).get_base_model().bfloat16()
    traced = footprint(TraceSpec(model, "cuda"), 1024)
    assert (traced.layer.flops, traced.ends.flops) == pytest.approx((layer, head), rel=0.02)
    assert traced.layer.moved > 10 * 2 * model.config.intermediate_size


@pytest.mark.parametrize("fla", [False, True])
def test_a_trace_of_a_hybrid_has_as_many_ops_for_any_tile_and_says_nothing(caplog, monkeypatch, fla):
    monkeypatch.setattr("longspan.engine.planner.trace.loss_chunk_size", lambda *_: 2**20)
    spec, counts = TraceSpec(family_model("qwen3_5_text").bfloat16(), "cuda", Grid(2), fla=fla), []
    for tile in (64, 64, 4096):  # the first trace also measures the plain PyTorch delta rule
        with mock.patch.object(Meter, "__torch_dispatch__", autospec=True, side_effect=Meter.__torch_dispatch__) as op:
            footprint(spec, tile)
        counts.append(op.call_count)
    assert counts[1] == counts[2]
    assert "falling back" not in caplog.text


@pytest.mark.parametrize("tile", [200, 512, 1500])
def test_the_stand_in_for_the_plain_rule_predicts_a_real_call(tile):
    wide = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "max_position_embeddings": 8192}
    model, ids = tiled(family_model("qwen3_5_text", **wide), tile, offload="disk"), random_ids(1, 2 * tile)
    engine = engine_of(model)
    model(input_ids=ids[:, :9], labels=ids[:, :9]).loss.backward()
    with Meter() as meter:
        model(input_ids=ids, labels=ids).loss.backward()
    need = engine.planner.choose(engine.spec(model), 2 * tile, engine.config, MemoryBudget(math.inf), exact=True)
    assert 0.97 * meter.peak <= need.memory.device <= 1.15 * meter.peak


def test_one_trace_serves_a_steps_first_call_and_its_later_ones():
    model = tiled(tiny_model(hidden_size=256, intermediate_size=1024), 16, offload="disk")
    ids, beats, spec = random_ids(1, 32), [], TraceSpec(model, "cpu")
    planner, gradients = Planner(lambda: beats.append(1)), sum(x.nbytes for x in model.parameters())
    model(input_ids=ids, labels=ids).loss.backward()
    model.zero_grad()
    for accumulates in (False, True):
        with Meter() as meter:
            model(input_ids=ids, labels=ids).loss.backward()
        asked = spec._replace(accumulates=accumulates), 32, engine_of(model).config, MemoryBudget(math.inf)
        planned = planner.choose(*asked, exact=True).memory.device + gradients * (not accumulates)
        assert planned == pytest.approx(meter.peak, rel=0.05)
    assert len(beats) == 1


def test_many_experts_get_larger_tiles_and_can_still_have_small_ones():
    assert tile_sizes(on_meta("qwen3-30b-a3b", num_hidden_layers=1), "cuda") == [8192, 4096, 2048, 1024]
    sparser = on_meta("qwen3-30b-a3b", num_hidden_layers=1, num_experts=256)
    assert tile_sizes(sparser, "cuda") == [16384, 8192, 4096, 2048, 1024]
    assert tile_sizes(sparser, "cpu")[0] == 1024


class Pinning(Copier):
    """A copier that adds up the memory that PyTorch would pin, without allocating any."""

    has_host, pinned = True, 0

    def host_buffer(self, size):
        self.pinned += 2 ** math.ceil(math.log2(size))
        return torch.empty(size, dtype=torch.uint8, device="meta")


@pytest.mark.parametrize("shape", ["qwen2.5-7b", "qwen2.5-72b", "qwen3-30b-a3b", "gpt-oss-20b", "qwen3.5-9b"])
def test_offloaded_weights_pin_what_is_planned_and_little_more_than_they_weigh(shape):
    model, copier = on_meta(shape).requires_grad_(False), Pinning(torch.device("meta"))
    planned = weigh(model, model.config, SftOptions(offload_weights=True), has_host=True)
    offload_layers(layers_of(model), copier)
    assert planned.host == pytest.approx(copier.pinned, rel=0.02)
    assert copier.pinned < 1.1 * sum(x.nbytes for x in layers_of(model).parameters())


@pytest.mark.parametrize(("shape", "tile"), [("qwen2.5-7b", 16384), ("qwen2.5-72b", 4096)])
def test_offloaded_activations_pin_what_is_planned(shape, tile):
    model, copier, tiles = on_meta(shape), Pinning(torch.device("meta")), 5
    asked = EngineConfig(tile, "cpu", keep_attention=False), MemoryBudget(2**36, math.inf)
    planned = Planner().choose(TraceSpec(model, "cuda"), tiles * tile, *asked, exact=True)
    store = Store(TierLimits(0, math.inf), copier)
    for key in range(tiles * (model.config.num_hidden_layers + 1)):
        store.put(key, torch.empty(tile, model.config.hidden_size, dtype=torch.bfloat16, device="meta"))
    assert planned.memory.host == pytest.approx(copier.pinned, rel=0.02)
