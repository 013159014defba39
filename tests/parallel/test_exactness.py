"""`prepare(model, group=...)` in real processes, compared with the stock model in one process."""

import copy
import itertools
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

import longspan
from longspan import Refused
from longspan.engine.offload.store import Store
from longspan.engine.prepare import engine_of
from longspan.parallel.grid import Grid
from tests.helpers import (
    SMOLLM,
    assert_match,
    batch_of,
    gradients,
    random_ids,
    reference,
    relative_error,
    step,
    tiled,
    tiny_model,
    with_lora,
)
from tests.ranks import in_group


def spread(model, tile, mode="auto", **settings):
    return tiled(model, tile, group=dist.group.WORLD, sequence_parallel_mode=mode, **settings)


def with_heads(query, kv, device, lora=None, family="qwen2"):
    return tiny_model(family, lora, device, num_attention_heads=query, num_key_value_heads=kv, hidden_size=4 * query)


def any_batches(device, layouts):
    draw = random.Random(0)
    for index, (query, kv, mode, grid) in enumerate(layouts):
        lora = {} if (index + dist.get_world_size()) % 2 else None
        model = with_heads(query, kv, device, lora, draw.choice(["llama", "qwen2", "qwen3"]))
        for lengths in ([2], [3], [7], [17], [draw.randint(1, 40) for _ in range(3)], [41, 5]):
            rows = []
            for seed, length in enumerate(lengths):
                ids, prompt = random_ids(length, seed=seed, device=device), draw.choice([0, 0, length - 1])
                rows.append((ids, ids.where(torch.arange(length, device=device) >= prompt, -100)))
            tile = draw.choice([1, 3, 4, 64] if sum(lengths) < 9 else [4, 7, 64])
            prepared = spread(model, tile, mode, keep_attention=draw.random() < 0.5)
            assert engine_of(prepared).parallelism.grid == grid
            batch = batch_of(rows, draw.choice(["left", "right", "packed"]))
            assert_match(step(prepared, **batch), reference(model, rows))


# Keyed by the number of ranks: query heads, K/V heads, the mode, and the expected (ulysses, gather) grid.
LAYOUTS = {
    2: [(4, 2, "auto", (2, 1)), (8, 1, "ulysses", (2, 1)), (9, 3, "auto", (1, 2)), (9, 3, "ulysses", (2, 1))],
    3: [(6, 2, "auto", (3, 1)), (4, 2, "ulysses", (3, 1)), (4, 4, "auto", (1, 3)), (9, 3, "gather", (1, 3))],
    4: [(14, 2, "auto", (2, 2)), (14, 2, "ulysses", (4, 1)), (12, 3, "auto", (4, 1)), (4, 2, "gather", (1, 4))],
    8: [(28, 4, "auto", (4, 2)), (28, 4, "ulysses", (8, 1)), (28, 4, "gather", (1, 8)), (2, 1, "auto", (2, 4))],
}


@pytest.mark.parametrize(
    "size", [2, pytest.param(3, marks=pytest.mark.exhaustive), 4, pytest.param(8, marks=pytest.mark.exhaustive)]
)
@pytest.mark.ranks
def test_any_heads_lengths_tiles_and_batches(size):
    in_group(size, any_batches, LAYOUTS[size])


def one_label_everywhere(device):
    model, ids = with_heads(6, 2, device), random_ids(19, device=device)
    modes = itertools.cycle([spread(model, 3, mode) for mode in ("auto", "ulysses", "gather")])
    for position in range(len(ids)):  # nothing predicts position 0, so that batch has no label at all
        labels = torch.full_like(ids, -100)
        labels[position] = ids[position]
        assert_match(step(next(modes), input_ids=ids[None], labels=labels[None]), reference(model, [(ids, labels)]))


@pytest.mark.ranks
def test_one_label_at_every_position():
    in_group(4, one_label_everywhere)


def variants(device):
    from tests.engine.test_exactness import VARIANTS

    ids = random_ids(23, device=device)
    labels = ids.where(torch.arange(23, device=device) > 21, -100)  # so only one rank runs the head
    for build in VARIANTS.values():
        model = build().to(device)
        assert_match(
            step(spread(model, 5), input_ids=ids[None], labels=labels[None]), reference(model, [(ids, labels)])
        )

    model, results = tiny_model(device=device), []
    embeds = torch.randn(1, 23, 32, device=device)
    for each in (spread(model, 5, "gather"), model):
        leaf = embeds.clone().requires_grad_()
        loss = each(inputs_embeds=leaf, labels=ids[None]).loss
        (loss * -3).backward()
        results.append((loss.item(), gradients(each) | {"embeds": leaf.grad}))
    assert_match(*results)

    with torch.inference_mode():
        guessed = torch.cat([ids[:1], model(ids[None]).logits.argmax(-1)[0, :-1]])[None]
        output = copy.deepcopy(spread(model, 5))(ids[None], labels=guessed)
        assert output.loss.item() == pytest.approx(model(ids[None], labels=guessed).loss.item(), abs=1e-5)
    assert output.correct_tokens == 22


@pytest.mark.ranks
@pytest.mark.exhaustive
def test_model_variants_embeddings_and_evaluation():
    in_group(2, variants)


def half_precision(device):
    model, ids = with_heads(6, 2, device), random_ids(96, device=device)
    for dtype in (torch.bfloat16, torch.float16):
        half = copy.deepcopy(model).to(dtype)
        exact = reference(copy.deepcopy(half).float(), [(ids, ids)])[1]
        stock = relative_error(reference(half, [(ids, ids)])[1], exact)
        assert relative_error(step(spread(half, 4), input_ids=ids[None], labels=ids[None])[1], exact) < 1.5 * stock
    with torch.autocast(device.type, torch.bfloat16):
        stock, got = (step(each, input_ids=ids[None], labels=ids[None])[1] for each in (model, spread(model, 4)))
    exact = reference(model, [(ids, ids)])[1]
    assert relative_error(got, exact) < 1.5 * relative_error(stock, exact)


@pytest.mark.ranks
def test_half_precision_is_as_close_as_the_stock_models():
    in_group(4, half_precision)


def data_beside_sequence(device):
    # The mesh is transposed, so that the ranks of a sequence group are not consecutive global ranks.
    mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("sequence", "data"))
    rows = [(ids, ids) for ids in (random_ids(37, device=device), random_ids(6, seed=1, device=device))]
    for lora, mode in ((None, "ulysses"), ({}, "gather")):
        model, fired = tiny_model(lora=lora, device=device), []
        prepared = tiled(model, 4, group=mesh.get_group("sequence"), sequence_parallel_mode=mode)
        trained = [parameter for parameter in prepared.parameters() if parameter.requires_grad]
        for parameter in trained:
            parameter.register_post_accumulate_grad_hook(fired.append)
        ids, _ = rows[mesh.get_local_rank("data")]
        wrapped = DistributedDataParallel(prepared)
        loss = wrapped(input_ids=ids[None], labels=ids[None], num_items_in_batch=(36 + 5) / 2).loss
        loss.backward()
        dist.all_reduce(loss := loss.detach() / 4)
        assert_match((loss.item(), gradients(prepared)), reference(model, rows))
        assert len(fired) == len(trained)


@pytest.mark.ranks
def test_ddp_over_two_groups_of_two():
    in_group(4, data_beside_sequence)


def dropout(device):
    model, ids = tiny_model(lora={"lora_dropout": 0.3}, device=device), random_ids(16, device=device)
    prepared, masks = spread(model, 8), {}

    def dropouts(each):
        return [(name, module) for name, module in each.named_modules() if isinstance(module, torch.nn.Dropout)]

    hooks = [
        module.register_forward_hook(lambda _, __, out, name=name: masks.__setitem__(name, (out != 0).cpu()))
        for name, module in dropouts(prepared)
    ]
    loss = prepared(input_ids=ids[None], labels=ids[None]).loss
    for hook in hooks:
        hook.remove()
    loss.backward()
    shared = [None, None]
    dist.all_gather_object(shared, (masks, torch.get_rng_state()))
    (first, state), (second, other_state) = shared
    assert torch.equal(state, other_state)
    assert not any(torch.equal(first[name], second[name]) for name in masks)
    for name, module in dropouts(model):
        mask = torch.cat([first[name], second[name]], -2).to(device)
        module.register_forward_hook(lambda _, args, __, mask=mask: args[0] * mask / 0.7)
    assert_match((loss.item(), gradients(prepared)), reference(model, [(ids, ids)]))


@pytest.mark.ranks
def test_equally_seeded_ranks_draw_their_own_dropout_and_stay_in_step():
    in_group(2, dropout)


def disagreements(device):
    rank, model, ids = dist.get_rank(), tiny_model(lora={}, device=device), random_ids(1, 20, device=device)
    other_ids, stock = random_ids(1, 20, seed=rank, device=device), tiny_model(device=device)
    torch.manual_seed(rank)
    for message, prepared, batch in (
        ("batches", spread(model, 4), {"input_ids": other_ids, "labels": ids}),
        ("batches", spread(model, 4), {"input_ids": ids, "labels": other_ids}),
        ("batches", spread(model, 4), {"input_ids": ids[:, rank:], "labels": ids[:, rank:]}),
        ("inputs_embeds", spread(model, 4), {"inputs_embeds": torch.randn(1, 20, 32, device=device), "labels": ids}),
        ("num_items", spread(model, 4), {"input_ids": ids, "labels": ids, "num_items_in_batch": 5 + rank}),
        ("settings", spread(model, 4 + rank), {"input_ids": ids, "labels": ids}),
        ("weights", spread(with_lora(stock, spread=0), 4), {"input_ids": ids, "labels": ids}),
    ):
        with pytest.raises(Refused, match=f"different {message}"):
            prepared(**batch)
    with pytest.raises(Refused, match="2 ranks are more than the model's 1"):
        spread(with_heads(1, 1, device), 4, "ulysses")
    groups = [dist.new_group([0]), dist.new_group([1])]
    with pytest.raises(Refused, match="belongs to"):
        tiled(model, 4, group=groups[1 - rank])
    # Ranks may have different amounts of free memory. If one cannot keep attention's results, none keeps them.
    got = step(spread(model, 4, keep_attention=rank == 0), input_ids=ids, labels=ids)
    assert_match(got, reference(model, [(ids[0], ids[0])]))


@pytest.mark.ranks
def test_ranks_that_make_different_calls_are_refused():
    in_group(2, disagreements)


def traffic(device):
    model, counts = with_heads(6, 2, device), {}
    for mode in ("ulysses", "gather", "auto"):
        for length in (5, 24):
            ids, prepared = random_ids(1, length, device=device), spread(model, 1000, mode, keep_attention=True)
            with (
                mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as sent,
                mock.patch.object(Store, "put", autospec=True, side_effect=Store.put) as stored,
            ):
                loss = prepared(ids, labels=ids).loss
                forward = sent.call_count
                loss.backward()
            counts[mode] = forward / 2, (sent.call_count - forward) / 2
            assert {call.args[2].shape[1] for call in stored.mock_calls if call.args[1][0] == "hidden"} == {
                -(-length // 4)
            }
    # All-to-alls per layer and tile: (forward, backward).
    assert counts == {"ulysses": (2, 3), "gather": (1, 2), "auto": (2, 3)}


@pytest.mark.ranks
def test_q_k_and_v_travel_together_and_slices_follow_the_rows_length():
    in_group(4, traffic)


@pytest.mark.parametrize("teams", [2, 3, 8])
def test_zigzag_gives_every_team_the_same_work(teams):
    grid = Grid(2, teams)
    work = {sum(sum(piece) for piece in grid.pieces(team, 6 * grid.size)) for team in range(teams)}
    assert len(work) == 1


def real_weights(device):
    text = " ".join(f"Clause {number}: the tenant pays {number * 37} on the third." for number in range(9))
    ids = torch.tensor(AutoTokenizer.from_pretrained(SMOLLM)(text).input_ids, device=device)
    labels = ids.where(torch.arange(len(ids), device=device) > 40, -100)
    assert len(ids) > 2 * 64
    for lora, mode in ((False, "auto"), (True, "ulysses")):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32, attn_implementation="eager")
        model = (with_lora(model, spread=0.01) if lora else model).to(device).train()
        want = reference(model, [(ids, labels)])
        longspan.prepare(model, 32, group=dist.group.WORLD, sequence_parallel_mode=mode)
        assert_match(step(model, input_ids=ids[None], labels=labels[None]), want)


@pytest.mark.hub
@pytest.mark.ranks
@pytest.mark.exhaustive
def test_real_weights_whose_nine_heads_two_ranks_do_not_divide():
    in_group(2, real_weights)
