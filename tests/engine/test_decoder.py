"""Tiled prefill and the paged cache, against stock `generate`."""

import copy
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper

from longspan.attention import blockwise
from longspan.engine.generation import cached_attention
from longspan.engine.generation.decoder import Decoder
from longspan.engine.generation.sampling import Sampler, sample_many
from longspan.engine.hf.embed_and_head import steady_length
from longspan.engine.offload.copy_stream import copier_for
from longspan.engine.offload.tiers import TierLimits
from longspan.engine.offload.weights import offload_layers
from longspan.engine.settings import CallPlan
from longspan.parallel.ranks import Ranks
from tests.copier import DelayedCopier
from tests.families import FEATURES, LONGROPE, family_model
from tests.helpers import Shapes, random_ids
from tests.ranks import in_group

pytestmark = pytest.mark.filterwarnings("ignore:A soft-cap")
KINDS = ["llama", "gemma3_text", "qwen3_5_text"]  # dense, windows beside full attention, hybrid


@pytest.fixture(autouse=True)
def small_pages():
    with mock.patch.object(cached_attention, "CACHE_PAGE", 8):
        yield


def decoder_for(model, tile, limits=TierLimits(), copier=None, ranks=None, **plan):  # noqa: B008
    settings, steady = CallPlan(tile, False, limits=limits, **plan), steady_length(model.config.get_text_config())
    return Decoder(model.eval(), settings, copier or copier_for(model.device), ranks, steady_length=steady)


def assert_as_stock(model, decoder, ids, count=6):
    """Assert that `decoder` replies as stock `generate` does, and return the prompt followed by the reply."""
    prompt = torch.tensor([ids], device=model.device)
    stock = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=count,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = []
    with decoder.running():
        for wanted in stock.logits:
            logits = decoder.step(tokens[-1]) if tokens else decoder.read(ids)
            assert (logits - wanted[0]).norm() <= 1e-4 * wanted.norm()
            tokens.append(int(logits.argmax()))
    assert ids + tokens == stock.sequences[0].tolist()
    return ids + tokens


@pytest.mark.parametrize("family", FEATURES)
def test_every_family_replies_as_stock(device, family):
    # With a sliding window of 1 the stock cache wrongly keeps every token, so use 2.
    model = family_model(family, device=device, **{"sliding_window": 2} if family == "qwen3" else {})
    tiles = (1, 5, 64) if family in KINDS else (7,)
    for tile in tiles:
        assert_as_stock(model, decoder := decoder_for(model, tile), random_ids(43).tolist())
    assert assert_forks_as_stock(model, decoder) == 1


def assert_forks_as_stock(model, decoder, length=43, count=9):
    """Questions of several lengths on one document. A reply ends at a token that is a multiple of 11."""
    document, seen = random_ids(length).tolist(), []
    prompts = [[*document, *tail] for tail in ([5, 6, 7], [5], [9, 8, 7, 6, 5, 4], [5])]
    sampler = Sampler(lambda *x: seen.append(x) or x[1], lambda whole, _: whole[:, -1] % 11 == 0, False)
    with decoder.running(), mock.patch.object(decoder, "read", side_effect=decoder.read) as read:
        replies = sample_many(decoder, prompts, sampler, torch.zeros(len(prompts), count))
    scores = {tuple(ids.tolist()): row for whole, logits in seen for ids, row in zip(whole, logits, strict=True)}
    for prompt, reply in zip(prompts[:3], replies, strict=False):
        ids = torch.tensor([prompt], device=model.device)
        stock = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            do_sample=False,
            eos_token_id=list(range(0, 97, 11)),
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
        assert prompt + reply == stock.sequences[0].tolist()
        for at, wanted in enumerate(stock.logits):
            assert (scores[(*prompt, *reply[:at])] - wanted[0]).norm() <= 1e-4 * wanted.norm()
    assert replies[3] == replies[1]
    return read.call_count


def test_sampled_forks_follow_the_stock_distribution_whatever_their_batch(device):
    model, prompt = family_model("llama", device=device), random_ids(20).tolist()
    top = LogitsProcessorList([TemperatureLogitsWarper(0.7), TopKLogitsWarper(4)])
    sampler, decoder = Sampler(top, lambda whole, _: whole[:, -1] < 0, True), decoder_for(model, 7)
    draws = torch.rand(800, 2, generator=torch.Generator().manual_seed(0), device="cpu")
    with decoder.running():
        replies = sample_many(decoder, [prompt] * len(draws), sampler, draws)
        assert sample_many(decoder, [prompt], sampler, draws[5:6]) == replies[5:6]

    def chances(ids):
        ids = torch.tensor([ids], device=device)
        found = top(ids, model(ids).logits[:, -1]).softmax(-1)[0].tolist()
        return {token: chance for token, chance in enumerate(found) if chance}

    wanted = {(x, y): 800 * p * q for x, p in chances(prompt).items() for y, q in chances([*prompt, x]).items()}
    counts = Counter(map(tuple, replies))
    assert counts.keys() <= wanted.keys()
    assert sum((counts[pair] - x) ** 2 / x for pair, x in wanted.items()) < 37.7  # chi-squared, 15 degrees, p = 0.001


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("tier", ["host", "disk", "all"])
@pytest.mark.slow
def test_the_cache_can_be_offloaded_to_every_tier(device, family, tier, tmp_path):
    model = family_model(family, device=device)
    limits = {"host": TierLimits(0, 1e9), "disk": TierLimits(0, 0, tmp_path), "all": TierLimits(2100, 2100, tmp_path)}[
        tier
    ]
    decoder = decoder_for(model, 6, limits, DelayedCopier(device) if device.type == "cpu" else None)
    ids = assert_as_stock(model, decoder, random_ids(70).tolist(), 12)
    store = decoder._attention._store
    assert any(not torch.is_tensor(entry) for entry in store._entries.values())
    assert bool(store._disk) == (tier != "host")
    assert_as_stock(model, decoder, [*ids[:67], 1, 2, 3])
    assert decoder.reused > 60
    assert_forks_as_stock(model, decoder, 70)


def follow_ups(model, decoder):
    ids = assert_as_stock(model, decoder, random_ids(61).tolist())
    for prompt, least in (([*ids, 5, 6, 7, 8, 9], 66), ([*ids[:69], 3], 66), (ids[:67], 56), ([*ids[:20], 4], 0)):
        assert_as_stock(model, decoder, prompt)
        assert decoder.reused >= least
    assert_as_stock(model, decoder, [7])


@pytest.mark.parametrize("family", [*KINDS, "llama4_text"])
def test_a_prompt_that_begins_like_the_last_is_not_read_again(family):
    model = family_model(family)
    follow_ups(model, decoder_for(model, 4))


def on_ranks(device):
    ranks = Ranks(dist.group.WORLD)
    with mock.patch.object(cached_attention, "CACHE_PAGE", 8):
        others = ["gpt_oss", "gemma4_text", "llama4_text", "glm_moe_dsa", "falcon_h1"]
        for family in [*KINDS, "qwen4_moe_text"] if ranks.size == 2 else others:
            model = family_model(family, device=device)
            follow_ups(model, decoder := decoder_for(model, 2, ranks=ranks))
            assert_forks_as_stock(model, decoder, 21)
        decoder = decoder_for(model := family_model("llama", device=device), 16, TierLimits(0, 0), ranks=ranks)
        assert_as_stock(model, decoder, random_ids(55).tolist())
    return {cache.length for cache, _ in decoder._attention._layers.values()}


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.exhaustive)])
@pytest.mark.ranks
def test_ranks_share_the_prompt_and_the_cache(ranks):
    assert in_group(ranks, on_ranks) == [{60 // ranks}] * ranks


@pytest.mark.parametrize("rope", [LONGROPE, {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}])
def test_frequencies_that_follow_the_length(rope):
    is_long = rope is LONGROPE
    limit = {"original_max_position_embeddings" if is_long else "max_position_embeddings": 16}
    model = family_model("phi3" if is_long else "llama", rope_parameters=dict(rope), sliding_window=None, **limit)
    decoder, ids = decoder_for(model, 5), random_ids(50).tolist()
    for length in (8, 30, 50):
        assert_as_stock(model, decoder, ids[:length])
    assert decoder.reused == (30 if is_long else 0)
    longer = assert_as_stock(model, decoder, [*ids, *ids[:9]])
    greedy = Sampler(lambda _, logits: logits, lambda whole, _: whole[:, -1] < 0, False)
    with decoder.running():
        assert (
            sample_many(decoder, [longer[:57], *[longer[:59]] * 2], greedy, torch.zeros(3, 6))[1:] == [longer[59:]] * 2
        )
    if is_long:  # past its threshold, LongRoPE uses the long frequencies for the whole prompt
        with decoder.running():
            decoder.read(ids[:16])
            found = decoder.step(ids[16])
        torch.testing.assert_close(found, model(torch.tensor([ids[:17]])).logits[0, -1], atol=1e-4, rtol=1e-4)


def test_nothing_grows_with_the_prompt_and_a_window_forgets():
    decoder, ids = decoder_for(family_model("mistral"), 4), random_ids(200).tolist()
    with decoder.running():  # run the kernel's self-check now, so that its shapes are not recorded
        decoder.read(ids[:4])
    decoder.forget()
    with decoder.running(), Shapes() as shapes:
        decoder.read(ids)
    assert max(size for shape in shapes.seen for size in shape if size != 97) <= 48  # the MLP's width
    assert {shape.numel() for shape in shapes.seen if 97 in shape} == {97}
    assert len(decoder._attention._store._entries) <= 2 * 3


@pytest.mark.parametrize(("room", "calls"), [(1e9, 2), (10 * 1024, 15)], ids=["fits", "spills"])
def test_a_new_token_meets_all_keys_on_the_device_in_one_call(device, room, calls):
    model = family_model("llama", device=device)
    decoder = decoder_for(model, 6, TierLimits(room, 1e9))
    ids = assert_as_stock(model, decoder, random_ids(70).tolist())
    with decoder.running(), mock.patch.object(blockwise, "_few_tokens", side_effect=blockwise._few_tokens) as kernel:
        decoder.step(ids[-1])
    assert kernel.call_count == calls  # kernel calls for two layers of ten pages each
    for length in (60, 30, 5):  # rewind into the pages, and then into the cache's front tensor
        assert_as_stock(model, decoder, [*ids[:length], *random_ids(25, seed=length).tolist()])
        assert decoder.reused >= length


@pytest.mark.parametrize("layers", [1, 2, 3])
def test_parked_weights_go_back_when_the_last_layer_is_left_early(device, layers):
    model, copier = family_model("llama", device=device, num_hidden_layers=layers), copier_for(device)
    offloaded = copy.deepcopy(model).eval()
    offload_layers(layers := list(offloaded.requires_grad_(False).model.layers), copier)
    homes = [x.data_ptr() for x in offloaded.parameters()]
    decoder = Decoder(offloaded, CallPlan(5, False), copier, offloaded=layers)
    assert_as_stock(model.eval(), decoder, random_ids(23).tolist())
    with decoder.running():
        decoder.read(random_ids(23, seed=1).tolist())
        assert [x.data_ptr() for x in offloaded.parameters()] == homes
