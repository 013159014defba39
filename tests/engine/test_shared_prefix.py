"""Rows that share a prefix must give the same results as the stock model run on one row at a time."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from longspan.attention.ancestors import rectangles
from longspan.attention.plain import PlainKernel
from longspan.batch import prefix_tree
from longspan.batch.prefix_tree import branches_of, computed
from longspan.batch.row import Row
from longspan.engine.token_batch import TokenBatch
from longspan.objectives.scoring import row_key
from tests.families import family_model
from tests.helpers import VOCABULARY, assert_match, batch_of, random_ids, reference, step, tiled, tiny_model
from tests.ranks import in_group

pytestmark = pytest.mark.filterwarnings("ignore:A soft-cap", "ignore:fan_in_fan_out", "error:Cannot trace")
# Full attention, a window, chunks, sinks, latent attention, shared K/V, a recurrence, learned positions.
FAMILIES = ["llama", "mistral", "llama4_text", "gpt_oss", "deepseek_v3", "gemma4_text", "qwen3_5_text", "gpt2"]
# Pooled index keys with n-grams, a selection that layers share, attention beside a mixer, layers with neither.
FAMILIES += ["qwen4_moe_text", "glm_moe_dsa", "falcon_h1", "nemotron_h"]
PAGE = 12


def every_fork():
    """Share even one-token prefixes, so that tiny test rows make deep trees with several pages."""
    return mock.patch.multiple(prefix_tree, LEAST_SHARED=1, MOST_OWN=10**6)


def random_rows(seed, device="cpu"):
    """Draw rows that each fork from an earlier row: at its end, at or next to a tile or slice boundary, or anywhere."""
    draw = random.Random(seed)
    rows = [[draw.randrange(VOCABULARY) for _ in range(draw.randint(13, 26))]]
    for number in range(6):
        parent = draw.choice(rows)
        fork = draw.choice([len(parent), draw.choice([4, 6, PAGE]) + draw.randint(-1, 1), draw.randrange(len(parent))])
        own = [draw.randrange(VOCABULARY) for _ in range(draw.choice([0, 1, 2, 4, 9]) if fork else 3)]
        rows.append(parent[:fork] + own if number else parent)
    draw.shuffle(rows)
    # Some rows get labels inside the shared prefix, and some labels differ from the token at their position.
    labels = [
        [draw.choice([x, x, x, -100, -100, 5]) if at >= draw.choice([0, 9]) else -100 for at, x in enumerate(row)]
        for row in rows
    ]
    return [(torch.tensor(x, device=device), torch.tensor(y, device=device)) for x, y in zip(rows, labels, strict=True)]


def tokens_embedded(model, batch):
    seen = []
    hook = model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    with hook, torch.no_grad():
        model(**batch | {"labels": torch.full_like(batch["labels"], -100)})
    return sum(seen)


def check_tree(model, seed, device, **settings):
    draw, rows = random.Random(seed), random_rows(seed, device)
    settings |= draw.choice([{}, {"keep_layers": 1.5}, {"offload": "disk", "stream_kv": True}, {"offload": "cpu"}])
    prepared = tiled(model, draw.choice([2, 3, 4, 6, 64]), keep_attention=draw.random() < 0.5, **settings)
    batch = batch_of(rows, draw.choice(["right", "packed"]))
    with every_fork(), mock.patch("longspan.engine.settings.PAGE", PAGE):
        assert_match(step(prepared, **batch), reference(model, rows))
        distinct = {tuple(ids[:length].tolist()) for ids, _ in rows for length in range(1, len(ids) + 1)}
        assert "group" in settings or tokens_embedded(prepared, batch) == len(distinct)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 30), marks=pytest.mark.exhaustive)], ids=len)
def test_random_trees(device, family, seeds):
    for seed in seeds:
        check_tree(family_model(family, seed % 2, device), 100 * FAMILIES.index(family) + seed, device)


def _on_ranks(device, size, families, seeds):
    for seed in seeds:
        for number, family in enumerate(families):
            mode = ["ulysses", "gather"][(seed + number + size) % 2]
            model = family_model(family, seed % 2, device)
            check_tree(model, 10 * seed + number, device, group=dist.group.WORLD, sequence_parallel_mode=mode)
    check_balance(device, group=dist.group.WORLD, sequence_parallel_mode="gather")


@pytest.mark.ranks
@pytest.mark.parametrize("size", [2, 3])
def test_random_trees_on_ranks(size):
    in_group(size, _on_ranks, size, FAMILIES[size - 2 :: 2], [size])


@pytest.mark.ranks
@pytest.mark.exhaustive
@pytest.mark.parametrize("size", [2, 3])
def test_more_random_trees_on_ranks(size):
    in_group(size, _on_ranks, size, FAMILIES, range(4, 8))


def check_balance(device, **settings):
    model = family_model("qwen3_moe", device=device, router_aux_loss_coef=2.0)
    batch = batch_of(random_rows(3, device), "right") | {"output_router_logits": True}
    with every_fork():
        assert_match(step(tiled(model, 4, **settings), **batch), step(model, **batch))


def test_a_window_with_many_forks_has_its_keys_streamed(device):
    model, rows = family_model("mistral", device=device, sliding_window=3), random_rows(7, device)
    pages = mock.patch.multiple("longspan.engine.tiled.kv_buffer", PAGE=0)
    with every_fork(), pages, mock.patch("longspan.engine.settings.PAGE", 4):
        found = step(tiled(model, 2, offload="disk", stream_kv=True), **batch_of(rows, "packed"))
    assert_match(found, reference(model, rows))


def test_the_balance_loss_counts_a_shared_token_for_each_row(device):
    check_balance(device)


def test_a_recurrence_forks_one_token_into_a_tile_without_the_kernel_for_decoding(device):
    model, ids = family_model("qwen3_5_text", device=device), random_ids(14, device=device)
    rows = [(x, x) for x in (ids, *(torch.cat([ids[:fork], ids[:2]]) for fork in (5, 6, 9)))]
    prepared, lengths = tiled(model, 4), []
    prepared.model.layers[0].linear_attn.in_proj_qkv.register_forward_pre_hook(
        lambda _, x: lengths.append(x[0].shape[1])
    )
    with every_fork():
        assert_match(step(prepared, **batch_of(rows, "right")), reference(model, rows))
    assert min(lengths) == 2


def questions(shared, own, count, device="cpu"):
    document, asked = random_ids(shared, device=device), random_ids(count, own, seed=1, device=device)
    asked[:, 0] = torch.arange(count)
    return [(ids := torch.cat([document, each]), ids.clone()) for each in asked]


def test_hits_in_a_shared_prefix_count_for_each_row():
    model, batch = tiny_model(), batch_of(questions(40, 5, 3), "right")
    batch["labels"][:2, 9] = model(**batch).logits[0, 8].argmax()
    logits, targets = model(**batch).logits[:, :-1], batch["labels"][:, 1:]
    assert tiled(model, 16)(**batch).correct_tokens == (logits.argmax(-1) == targets).sum() >= 2


def test_rows_with_equal_ids_and_other_keys_share_nothing():
    ids = random_ids(64).int().numpy()
    rows = [Row(ids, ids, ""), Row(ids, ids, ""), Row(ids, ids, "", media_keys=ids.astype("int64") + 2**32)]
    assert len(TokenBatch.from_rows(rows, [0, 0, 0]).stream) == 2 * 64
    assert row_key(rows[0]) == row_key(rows[1]) != row_key(rows[2])


@pytest.mark.parametrize(
    ("shared", "own", "settings", "tokens"),
    [(64, 8, {}, 96), (64, 8, {"share_prefix": False}, 288), (31, 8, {}, 156), (40, 200, {}, 960)],
)
def test_only_a_prefix_that_pays_is_shared(shared, own, settings, tokens):
    assert tokens_embedded(tiled(tiny_model(), 64, **settings), batch_of(questions(shared, own, 4), "right")) == tokens


def test_the_same_tokens_at_other_positions_are_not_shared():
    model, rows = family_model("gpt2"), questions(40, 4, 2)
    batch = batch_of(rows, "right") | {"position_ids": torch.arange(44) + torch.tensor([[0], [3]])}
    assert_match(step(tiled(model, 16), **batch), step(model, **batch))


def test_all_branches_of_a_tile_meet_the_document_in_one_call():
    calls, forward = [], PlainKernel.forward

    def counting(self, q, k, v, causal, scale):
        calls.append((len(q), len(k), causal))
        return forward(self, q, k, v, causal, scale)

    model = tiled(tiny_model(num_hidden_layers=1), 64, attn_impl="eager")
    with mock.patch.object(PlainKernel, "forward", counting), torch.no_grad():
        model(**batch_of(questions(60, 4, 17), "right"))
    assert [call for call in calls if not call[2]] == [(64, 60, False)]


def test_the_turns_of_a_long_history_keep_it_in_one_piece():
    history = np.arange(1, 4001)
    rows = [np.append(history[:length], [0] * 10) for length in range(40, 4001, 40)]
    branches = branches_of(rows)
    assert (computed(branches), max(len(branch.ancestors) for branch in branches)) == (4000 + 100 * 10, 1)


@pytest.mark.parametrize("seed", range(5))
def test_rectangles_cover_each_pair_once(seed):
    with every_fork():
        branches = branches_of([ids.numpy() for ids, _ in random_rows(seed)])
    paths = [(branch.own, branch.ancestors) for branch in branches if branch.own and branch.ancestors]
    wanted = [(row, key) for rows, path in paths for row in rows for keys in path for key in keys]
    assert sorted((row, key) for rows, keys in rectangles(paths) for row in rows for key in keys) == sorted(wanted)
