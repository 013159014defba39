"""Rows with images and videos, against the stock model."""

import copy
import math
from collections import Counter
from contextlib import nullcontext
from itertools import product
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForImageTextToText, AutoProcessor, SuppressTokensLogitsProcessor

import longspan
from longspan.engine import prepare
from longspan.engine.engine import Engine
from longspan.engine.generation.sampling import Sampler, sample_many, sample_one
from longspan.engine.hf import support, vision
from longspan.engine.offload.tiers import TierLimits
from longspan.engine.planner.choose import Planner
from longspan.engine.planner.footprint import TraceSpec
from longspan.engine.planner.memory import MemoryBudget
from longspan.engine.planner.meter import Meter
from longspan.engine.planner.tower import VisualSizes, tower_memory
from longspan.engine.selfcheck import images
from longspan.engine.settings import EngineConfig
from longspan.engine.tiled.heads import CrossEntropy
from longspan.engine.tiled.rank_sync import Parallelism
from longspan.engine.token_batch import TokenBatch
from longspan.models.runner import StockRunner
from longspan.options.schema import SftOptions
from longspan.parallel.ranks import Ranks
from tests import pictures
from tests.engine.test_decoder import decoder_for
from tests.helpers import assert_match, gradients, relative_error, step, tiled, tiny_model, with_lora
from tests.ranks import in_group
from tests.visuals import (
    CONFIGS,
    IMAGE,
    QWEN,
    VIDEO,
    Example,
    Picture,
    batch_for,
    example,
    processed,
    row_of,
    stock_reply,
    stock_step,
    vision_model,
)

A, B, C, FILM = Picture(1, 4, 3), Picture(2, 2, 3), Picture(3, 4, 3), Picture(4, 2, 2, frames=5)
KINDS = "smolvlm", "qwen3_vl", "gemma3"  # plain features; a grid and added features; attention both ways
FAMILIES = [x if x in KINDS else pytest.param(x, marks=pytest.mark.exhaustive) for x in CONFIGS]


def mixed_rows(family):
    """Two questions on the same pages, the same tokens with other pixels, text alone, and an image at the end."""
    pages = [3, A, 2, B, 1, A, *([2, FILM] if family in QWEN or family == "gemma4" else [])]
    asked = [example(family, *pages, 9, seed=1), example(family, *pages, 6, seed=2)]
    return [*asked, example(family, *pages[:5], C, 9, seed=1), example(family, 14), example(family, 2, B)]


def rows_step(model, examples, loads=None):
    """(loss, gradients) of a prepared model, called as the commands call it."""
    rows = [row_of(x, loads) for x in examples]
    head = CrossEntropy(sum(row.trained for row in rows))
    (loss := prepare.run(model, TokenBatch.from_rows(rows, [0] * len(rows)), head).value).backward()
    return loss.item(), gradients(model)


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_are_stock_with_a_trained_tower(device, family):
    model, examples = vision_model(family, device=device), mixed_rows(family)
    found = step(tiled(model, 23), **batch_for(family, examples, "left", device))
    assert_match(found, stock_step(family, model, examples))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "trains"),
    [x for x in product(CONFIGS, ["all", "decoder", "aligner", "tower"]) if x != ("gemma4_unified", "tower")],
)
def test_gradients_are_stock_whatever_trains_and_however_it_is_tiled(device, family, trains):
    model, examples = vision_model(family, trains, device), mixed_rows(family)
    wanted = stock_step(family, model, examples)
    assert_match(rows_step(tiled(model, 7, keep_attention=False, offload="disk"), examples), wanted)
    assert_match(rows_step(tiled(model, 29, keep_layers=1.5, stream_kv=True, offload="cpu"), examples), wanted)
    assert_match(rows_step(tiled(model, 19, keep_inputs=2), examples), wanted)
    assert_match(step(tiled(model, 16, share_prefix=False), **batch_for(family, examples, device=device)), wanted)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "gemma4_unified"])
def test_bf16_is_about_as_near_to_fp32_as_the_stock_models(device, family):
    """On a GPU this takes the flash kernel, which handles a sliding window by itself."""
    model, examples = vision_model(family, device=device).bfloat16(), mixed_rows(family)
    exact, stock = (stock_step(family, x, examples)[1] for x in (copy.deepcopy(model).float(), model))
    assert relative_error(rows_step(tiled(model, 29), examples)[1], exact) <= 1.5 * relative_error(stock, exact)


def assert_replies_as_stock(family, model, decoder, examples):
    """Ask each prompt in turn, with whatever the last one has left in the cache. Return the tokens reused by each."""
    reused, suppress = [], SuppressTokensLogitsProcessor([IMAGE, VIDEO], model.device)
    wanted, seen = [stock_reply(family, model, x, 4) for x in examples], []
    sampler = Sampler(lambda ids, x: seen.append(x) or suppress(ids, x), lambda ids, _: ids[:, -1] < 0, False)
    prompts, visuals = [x.ids.tolist() for x in examples], [row_of(x).visuals for x in examples]
    with decoder.running():
        for prompt, own, (reply, logits) in zip(prompts, visuals, wanted, strict=True):
            assert sample_one(decoder, prompt, sampler, draws=torch.zeros(4), visuals=own) == reply
            assert (torch.cat(seen[-4:]) - logits).norm() <= 1e-4 * logits.norm()
            reused.append(decoder.reused)
        seen.clear()
        replies = sample_many(decoder, prompts, sampler, torch.zeros(len(prompts), 4), visuals=visuals)
    assert replies == [reply for reply, _ in wanted]
    found = torch.cat(seen)
    assert all(((found - x).norm(dim=1) <= 1e-4 * x.norm()).any() for _, logits in wanted for x in logits)
    assert max(map(len, seen)) == 2  # the questions on the same pages were one batch
    return reused


@pytest.mark.parametrize("family", FAMILIES)
def test_replies_are_stock_and_reuse_only_the_same_pixels(device, family):
    model, examples = vision_model(family, device=device).eval(), mixed_rows(family)[:-1]
    reused = assert_replies_as_stock(family, model, decoder_for(model, 17), examples)
    assert reused[1] > 0 and reused[2] <= examples[2].visuals[-1][1].start


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", pictures.FAMILIES)
def test_a_real_processors_output_is_taken_as_it_is(vision_folder, family):
    model = AutoModelForImageTextToText.from_pretrained(vision_folder(family), attn_implementation="eager").train()
    processor = AutoProcessor.from_pretrained(vision_folder(family))
    wide, narrow = ({"type": "image", "image": pictures.noise(x, x)} for x in (16, 8))
    film = {"type": "video", "video": np.stack([pictures.noise(seed) for seed in range(6)])}
    contents = [[wide, narrow, wide, *[film] * (family in QWEN)], [narrow]]
    rows = [[{"role": "user", "content": [*x, {"type": "text", "text": "Who signed?"}]}] for x in contents]
    settings = {"padding": True} | ({"do_sample_frames": False} if family in QWEN else {})
    batch = processor.apply_chat_template(
        rows, tokenize=True, return_dict=True, return_tensors="pt", processor_kwargs=settings
    )
    is_text = (batch["input_ids"] < 256) & batch["attention_mask"].bool()
    batch["labels"] = batch["input_ids"].where(is_text, -100)
    assert_match(step(tiled(model, 37), **batch), step(model, **batch))


def test_a_prompt_that_is_cancelled_inside_an_image_goes_on_from_there():
    model, each = vision_model("qwen3_vl").eval(), example("qwen3_vl", 3, A, 2, B, 5)
    decoder, prompt = decoder_for(model, 8), {"ids": each.ids.tolist(), "visuals": row_of(each).visuals}
    wanted = stock_reply("qwen3_vl", model, each, 1)[1][0]
    with decoder.running():
        with pytest.raises(KeyboardInterrupt):
            decoder.read(**prompt, on_progress=mock.Mock(side_effect=KeyboardInterrupt))
        assert (decoder.read(**prompt) - wanted).norm() <= 1e-4 * wanted.norm()
    assert decoder.reused == 8


def test_the_kv_cache_leaves_the_tower_its_memory():
    model, each = vision_model("qwen3_vl").eval(), example("qwen3_vl", 20, A, 5)
    ids, visuals = each.ids.tolist(), row_of(each).visuals
    with torch.no_grad():
        peak = int(tower_memory(model, VisualSizes.of(visuals)).peak)
    decoder, wanted = decoder_for(model, 8, TierLimits(peak)), stock_reply("qwen3_vl", model, each, 1)[1][0]
    with decoder.running():
        decoder.read(ids[:20])
        assert decoder._store.reserve(1)
        assert (decoder.read(ids, visuals=visuals) - wanted).norm() <= 1e-4 * wanted.norm()
        assert not decoder._store.reserve(1)


def test_each_distinct_image_passes_the_tower_once_and_each_shared_token_the_decoder():
    model, examples, loads = vision_model("qwen3_vl", "decoder"), mixed_rows("qwen3_vl"), []
    wanted, prepared, tokens = stock_step("qwen3_vl", model, examples), tiled(model, 16), []
    prepared.get_decoder().rotary_emb.register_forward_hook(lambda _, args, __: tokens.append(args[0].shape[1]))
    with mock.patch.object(prepared.model.visual, "forward", side_effect=prepared.model.visual.forward) as tower:
        assert_match(rows_step(prepared, examples, loads), wanted)
        assert Counter(loads) == Counter([A, B, C, FILM])
        assert [len(call.args[0]) for call in tower.call_args_list].count(4 * 12) == 2
        assert tower.call_count == 3 + 3  # the video is read two frames at a time
        assert_match(step(prepared, **batch_for("qwen3_vl", examples)), wanted)
        assert tower.call_count == 12
    shared = len(examples[1].ids) - 6
    assert sum(x for x in tokens if x > 1) == 2 * 2 * (sum(len(x.ids) for x in examples) - shared)  # calls, passes


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_documents_with_images_do_not_see_each_other(family):
    model, examples = vision_model(family), [example(family, 2, A, 5), example(family, 6), example(family, 1, B, 3)]
    wanted, packed = (
        stock_step(family, model, examples),
        Example(*map(torch.cat, list(zip(*examples, strict=True))[:2]), []),
    )
    batch = batch_for(family, [packed._replace(visuals=[x for each in examples for x in each.visuals])])
    positions = torch.cat([torch.arange(len(x.ids)) for x in examples])[None]
    batch |= {"attention_mask": None, "position_ids": positions, "labels": batch["labels"].where(positions > 0, -100)}
    if family in QWEN:  # as in transformers, the text's positions come before those in the grid
        grids = [model.model.get_rope_index(**batch_for(family, [x]))[0] for x in examples]
        batch["position_ids"] = torch.cat([positions[None], torch.cat(grids, 2)])
    assert_match(step(tiled(model, 11), **batch), wanted)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_stock_runner_and_the_backbone_take_the_same_rows(family):
    model, examples = vision_model(family), mixed_rows(family)
    wanted, rows = stock_step(family, model, examples), list(map(row_of, examples))
    head = CrossEntropy(sum(row.trained for row in rows))
    (loss := StockRunner(SftOptions(dataset="unread")).run(model, rows, head).value).backward()
    assert_match((loss.item(), gradients(model)), wanted)
    batch, prepared = batch_for(family, examples), tiled(model, 13)
    labels, hidden = batch.pop("labels"), prepared.model(**batch, use_cache=False).last_hidden_state
    stock, real = model.model(**batch).last_hidden_state, batch["attention_mask"].bool()
    assert (hidden - stock)[real].norm() <= 1e-4 * stock[real].norm()
    (loss := -longspan.token_logprobs(prepared, labels=labels, **batch).sum() / head.divisor).backward()
    assert_match((loss.item(), gradients(prepared)), wanted)


def test_a_text_row_keeps_its_positions_when_it_shares_a_padded_prefix_with_an_image_row():
    family, model = "qwen3_vl", vision_model("qwen3_vl")
    examples = [example(family, 40, B, 4), example(family, 40, 10), example(family, 2, 60)]
    assert_match(step(tiled(model, 64), **batch_for(family, examples, "left")), stock_step(family, model, examples))


def test_an_adapter_on_the_tower_trains_as_under_a_trainer(device):
    """Trainer switches on checkpointing, and a hook that makes the frozen embeddings need a gradient."""
    examples = mixed_rows("smolvlm")[:2]
    for targets in (["q_proj", "fc1"], r".*text_model.*q_proj"):
        model = with_lora(vision_model("smolvlm"), target_modules=targets).to(device)
        prepared = tiled(model, 16)
        prepared.gradient_checkpointing_enable({"use_reentrant": True})
        prepared.enable_input_require_grads()
        batch = batch_for("smolvlm", examples, device=device)
        assert_match(step(prepared, **batch), stock_step("smolvlm", model, examples))


def test_a_tower_with_dropout_is_recomputed_with_the_same_masks():
    model, batch = vision_model("smolvlm"), batch_for("smolvlm", [example("smolvlm", 2, B, 6)])
    model.model.vision_model.encoder.layers[0].mlp.register_forward_hook(lambda _, __, x: torch.dropout(x, 0.5, True))
    found = [(torch.manual_seed(0), step(each, **batch))[1] for each in (tiled(model, 7), model)]
    assert_match(*found)


def test_what_would_be_wrong_is_refused():
    gemma, qwen = tiled(vision_model("gemma3"), 8), tiled(vision_model("qwen3_vl", "decoder"), 8)
    batch, grid = (
        batch_for("gemma3", [example("gemma3", 2, A, 1, B, 3)]),
        batch_for("qwen3_vl", [example("qwen3_vl", 2, A, 3)]),
    )
    cut = {name: x[:, :9] if x.shape == grid["input_ids"].shape else x for name, x in grid.items()}
    hidden = {
        "attention_mask": torch.arange(24)[None] > 4,
        "labels": batch["labels"].where(torch.arange(24) > 12, -100),
    }
    for model, given, message in [
        (gemma, batch | {"token_type_ids": None}, "needs `token_type_ids`"),
        (gemma, batch | hidden, "hidden by attention_mask"),
        (gemma, batch | {"pixel_values": batch["pixel_values"][:1]}, "cannot read the image that has 18"),
        (gemma, batch | {"pixel_values": batch["pixel_values"].repeat(2, 1, 1, 1)}, "do not fit the 4 images"),
        (gemma, batch | {"pixel_values": batch["pixel_values"].clone().requires_grad_()}, "gets no gradient"),
        (gemma, batch_for("gemma3", [example("gemma3", 2, A, B, 3)]), "no token between them"),
        (qwen, cut, "do not fit the grids"),
        (tiled(tiny_model(), 8), grid, "cannot take `"),
    ]:
        with pytest.raises(longspan.Refused, match=message):
            model(**given)
    loss = gemma(**batch).loss
    batch["pixel_values"].mul_(2)
    with pytest.raises(longspan.Refused, match="pixels changed"):
        loss.backward()
    scale = torch.ones((), requires_grad=True)
    qwen.model.visual.merger.register_forward_hook(lambda _, __, x: x * scale)
    with pytest.raises(longspan.Refused, match="would get no gradient"):
        qwen(**grid)
    with pytest.raises(longspan.Refused, match="takes no images"):
        rows_step(tiled(tiny_model(), 8), [example("gemma3", 2, A, 3)])


@pytest.mark.parametrize("generates", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_an_unlisted_family_is_checked_with_images(monkeypatch, generates):
    monkeypatch.setattr(support, "IMAGE_FAMILIES", ())
    model = vision_model("qwen3_vl")
    for added, expected in (
        (vision._ADDED, nullcontext()),
        ("unknown", pytest.raises(longspan.Refused, match="differ")),
    ):
        monkeypatch.setattr(images, "_verdicts", {})
        monkeypatch.setattr(vision, "_ADDED", added)  # as if the family had a mechanism that the engine lacks
        with expected:
            if generates:
                images.check_visuals(model, generates=True)
            else:
                step(tiled(model, 8), **batch_for("qwen3_vl", [example("qwen3_vl", 2, A, 3)]))


def test_text_alone_never_touches_the_tower():
    model, batch = tiled(vision_model("qwen3_5"), 8), batch_for("qwen3_5", [example("qwen3_5", 20)])
    found = step(model, **batch)[1]
    assert found and not any("visual" in name for name in found)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", [x for x in CONFIGS if x != "gemma4_unified"])
@pytest.mark.parametrize("trains", ["decoder", "tower"])
def test_the_planner_bounds_the_towers_peak(monkeypatch, family, trains):
    *text, tower, more = CONFIGS[family]
    wider = {"hidden_size": 128, "intermediate_size": 480, "head_dim": 64, "depth": 4, "num_hidden_layers": 4}
    monkeypatch.setitem(CONFIGS, family, (*text, {name: wider.get(name, x) for name, x in tower.items()}, more))
    model, (tokens, inputs) = vision_model(family, trains).bfloat16(), processed(family, Picture(0, 4, 4))
    model.set_attn_implementation("sdpa")
    with vision.tower_apart(model, []), Meter() as meter:
        features = vision.run_tower(model, "image", inputs, count := tokens.count(IMAGE))
    trained = sum(6 * x.numel() for x in vision.vision_parts(model).tower if features.requires_grad)
    assert 0.4 < meter.peak / (tower_memory(model, VisualSizes(1, count, count)).peak - trained) <= 1


def test_a_plan_counts_the_features_and_a_tower_that_needs_more_than_a_tile():
    spec, config = TraceSpec(vision_model("qwen3_vl", "decoder"), "cpu"), EngineConfig(8, keep_layers=0)
    text, small, large = (
        Planner().choose(spec._replace(visuals=sizes), 10000, config, MemoryBudget(math.inf)).memory
        for sizes in (VisualSizes(), VisualSizes(0.5, 4, 4), VisualSizes(0.5, 4000, 4000))
    )
    assert small.stored - text.stored == 5000 * 3 * 32 * 4  # tokens, levels, width, bytes
    assert small.tower == 0 and large.tower == large.device - small.device > 0


def on_two_ranks(device, families):
    ranks = Ranks(dist.group.WORLD)
    for family, (trains, mode) in product(families, [("all", "gather"), ("decoder", "ulysses")]):
        model, examples, loads = vision_model(family, trains, device), mixed_rows(family), []
        prepared = tiled(model, 11, group=dist.group.WORLD, sequence_parallel_mode=mode)
        assert_match(rows_step(prepared, examples, loads), stock_step(family, model, examples))
        ours, theirs = ranks.gather(set(loads))
        assert not ours & theirs and abs(len(ours) - len(theirs)) <= 1
        # One rank runs no tower, and most slices have no image.
        few = [example(family, 30, B, 4)]
        assert_match(step(prepared, **batch_for(family, few, device=device)), stock_step(family, model, few))
    for family in families:
        model = vision_model(family, device=device).eval()
        assert_replies_as_stock(family, model, decoder_for(model, 5, ranks=ranks), mixed_rows(family)[:-1])
    model = tiled(vision_model("gemma3", device=device), 7, group=dist.group.WORLD)
    with pytest.raises(longspan.Refused, match="different batches"):
        model(**batch_for("gemma3", [example("gemma3", 2, Picture(ranks.rank), 4)], device=device))
    batch = batch_for("gemma3", [example("gemma3", 2, A, 1, B, 4)], device=device)
    with pytest.raises(longspan.Refused, match=r"cannot read the image|Rank 0 of the group could not"):
        model(**batch | {"pixel_values": batch["pixel_values"][:1]})

    model, examples = vision_model("qwen3_vl", device=device), [example("qwen3_vl", 4, x, 5) for x in (A, B)]
    wanted = stock_step("qwen3_vl", model, examples)[1]
    for unit in (*model.get_decoder().layers, longspan.prepare(model, tile_size=8)):
        fully_shard(unit, mesh=init_device_mesh(device.type, (2,)))
    model(**batch_for("qwen3_vl", [examples[ranks.rank]], device=device)).loss.backward()
    assert_match((0, {name: x.grad.full_tensor() for name, x in model.named_parameters()}), (0, wanted))

    # As in `longspan sft --shard full`, where one rank's call has no image.
    model, examples = vision_model("qwen3_vl", device=device), [examples[0], example("qwen3_vl", 9)]
    wanted = stock_step("qwen3_vl", model, examples)[1]
    prepare.attach(model, Engine(EngineConfig(8), parallelism=Parallelism(sums=False)))
    for unit in (*model.get_decoder().layers, model):
        fully_shard(unit, mesh=init_device_mesh(device.type, (2,)))
    found = rows_step(model, [examples[ranks.rank]])[1]
    assert_match((0, {name: x.full_tensor() for name, x in found.items()}), (0, wanted))


@pytest.mark.ranks
@pytest.mark.exhaustive
def test_two_ranks_divide_the_tower_by_image_in_every_family():
    in_group(2, on_two_ranks, list(CONFIGS))


@pytest.mark.cuda(2)
@pytest.mark.ranks
@pytest.mark.exhaustive
def test_two_gpus_divide_the_tower_by_image():
    in_group(2, on_two_ranks, ["qwen3_vl", "gemma3"])
