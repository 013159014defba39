"""Rows with images and videos, against the stock model."""

from itertools import product

import pytest
import torch
from transformers import SuppressTokensLogitsProcessor

from longspan.engine import prepare
from longspan.engine.generation.sampling import Sampler, sample_many, sample_one
from longspan.engine.tiled.heads import CrossEntropy
from longspan.engine.token_batch import TokenBatch
from tests.engine.test_decoder import decoder_for
from tests.helpers import assert_match, gradients, step, tiled
from tests.visuals import (
    CONFIGS,
    IMAGE,
    QWEN,
    VIDEO,
    Picture,
    batch_for,
    example,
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
    wanted = stock_step(family, model, examples)
    assert_match(step(tiled(model, 23), **batch_for(family, examples, "left", device)), wanted)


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
    assert_match(step(tiled(model, 16, share_prefix=False), **batch_for(family, examples, device=device)), wanted)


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
