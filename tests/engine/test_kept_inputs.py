"""`keep_inputs`: holding only some layers' inputs changes no bit of a result, and saves the memory that is planned."""

import itertools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import longspan
from longspan import Refused
from longspan.engine.offload.store import Store
from longspan.engine.planner.choose import Planner
from longspan.engine.planner.footprint import TraceSpec
from longspan.engine.planner.memory import MemoryBudget
from longspan.engine.prepare import engine_of
from longspan.engine.schedule import EMBEDDING, Limit, cheapest
from longspan.engine.settings import EngineConfig
from longspan.engine.tiled.layer import TiledLayer
from tests.engine.test_offload import host, written  # noqa: F401
from tests.engine.test_shared_prefix import every_fork
from tests.families import FEATURES, family_model
from tests.helpers import assert_match, batch_of, gradients, random_ids, reference, step, tiled, tiny_model, with_lora
from tests.ranks import in_group

pytestmark = pytest.mark.filterwarnings("ignore:A soft-cap", "ignore:attention_dropout")
# Shared K/V with per-layer inputs and windows; a selection that later layers reuse, with experts.
COMMON = ["gemma4_text", "glm_moe_dsa"]
OTHERS = ["qwen3_5_moe_text"]
OTHERS += ["gpt2", "gpt_oss", "llama4_text", "qwen4_moe_text", "deepseek_v32", "nemotron_h", "falcon_h1", "gemma2"]


def deep_model(family, **changes):
    """The family's tiny model, with its layers repeated until there are at least four."""
    tiny = FEATURES[family][0]
    times = math.ceil(4 / tiny.get("num_hidden_layers", 2))
    patterns = {name: tiny[name] * times for name in ("layer_types", "indexer_types") if name in tiny}
    return family_model(family, num_hidden_layers=tiny.get("num_hidden_layers", 2) * times, **patterns | changes)


def tree_rows(device="cpu"):
    document = random_ids(13, device=device)
    rows = [torch.cat([document, random_ids(length, seed=length, device=device)]) for length in (6, 3)]
    return [(ids, ids) for ids in rows]


def with_dropout(model):
    for module in model.modules():
        if isinstance(getattr(module, "attention_dropout", None), float) and not hasattr(module, "indexer"):
            module.attention_dropout = 0.1
    return model


def seeded_step(model, batch, **settings):
    prepared = tiled(model, 6, **settings)
    torch.manual_seed(1)
    with every_fork():
        return step(prepared, **batch), torch.get_rng_state()


def assert_same_bits(got, want):
    ((loss, found), state), ((wanted_loss, wanted), wanted_state) = got, want
    assert loss == wanted_loss
    assert found.keys() == wanted.keys()
    assert all(torch.equal(found[name], wanted[name]) for name in wanted)
    assert torch.equal(state, wanted_state)


@pytest.fixture
def reruns():
    with mock.patch.object(TiledLayer, "rerun", autospec=True, side_effect=TiledLayer.rerun) as spy:
        yield spy


@pytest.mark.parametrize("keep_attention", [None, True, False])
def test_every_schedule_has_each_input_when_it_is_needed_and_keeps_to_its_room(keep_attention):
    for layers, room, cost in itertools.product([1, 2, 5, 13], [1, 2, 3.5, 6, 20], [0.125, 16]):
        schedule = cheapest(layers, Limit(room, cost), 0.5, keep_attention, 0)
        inputs, outputs = {EMBEDDING}, set()
        for sweep, depth in [(schedule.forward, None), *((schedule.reruns.get(x), x) for x in range(layers)[::-1])]:
            for layer in sweep.layers if sweep else ():
                assert layer in inputs
                assert layer + 1 not in inputs
                assert layer not in outputs & sweep.keeps_attention
                inputs = (inputs if layer in sweep.held else inputs - {layer}) | {layer + 1}
                outputs |= {layer} & sweep.keeps_attention
                assert len(inputs - {EMBEDDING, layers}) + (0 if keep_attention else len(outputs) / 2) <= room
            inputs.remove(layers if depth is None else depth)
            outputs.discard(depth)
        assert inputs == {EMBEDDING}
        if keep_attention is not None:
            assert schedule.forward.keeps_attention == set(range(layers) if keep_attention else ())


def test_seven_inputs_serve_28_layers_with_no_layer_rerun_twice():
    assert max(cheapest(28, Limit(7, 1), 1, False, 0).rerun_counts.values()) == 1


@pytest.mark.parametrize("family", [*COMMON, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in OTHERS)])
@pytest.mark.slow
def test_any_number_of_inputs_gives_the_same_bits_with_dropout_and_a_prefix_tree(family, reruns):
    model = deep_model(family, **{"embd_pdrop": 0.1} if family == "gpt2" else {})
    targets = ["c_attn"] if family == "gpt2" else ["o_proj"]
    model = with_dropout(with_lora(model, lora_dropout=0.2, target_modules=targets)).train().requires_grad_(True)
    batch = batch_of(tree_rows(), "right") | ({"output_router_logits": True} if "moe_text" in family else {})
    want = seeded_step(model, batch)
    for count, keep_attention in ((1, None), (2, True), (3, None)):
        assert_same_bits(seeded_step(model, batch, keep_inputs=count, keep_attention=keep_attention), want)
    assert reruns.call_count > 3


@pytest.mark.parametrize(
    ("lora", "settings"),
    [
        ({}, {"offload": "cpu", "stream_kv": True, "offload_weights": True}),
        (None, {"offload": "disk", "keep_attention": False}),
        ({"layers_to_transform": [3, 5]}, {"offload": "cpu"}),
        ({}, {"keep_layers": 1.5}),
    ],
    ids=str,
)
def test_gradients_are_the_stock_ones_in_every_tier(host, lora, settings, reruns):  # noqa: F811
    lora = lora if not lora else lora | {"target_modules": ["v_proj"]}
    model, rows = tiny_model(lora=lora, device=host, num_hidden_layers=7, initializer_range=0.1), tree_rows(host)
    assert_match(step(tiled(model, 9, keep_inputs=2, **settings), **batch_of(rows, "packed")), reference(model, rows))
    assert reruns.called


def test_log_probabilities_get_the_stock_gradients(reruns):
    model, ids = tiny_model(num_hidden_layers=4), random_ids(1, 20)
    prepared = tiled(model, 6, keep_inputs=1)
    (loss := -longspan.token_logprobs(prepared, input_ids=ids, labels=ids).sum() / 19).backward()
    assert_match((loss.item(), gradients(prepared)), reference(model, [(ids[0], ids[0])]))
    assert reruns.called


def test_ids_that_change_before_the_backward_pass_are_refused():
    model, ids = tiled(tiny_model(lora={}), 6, keep_inputs=1), random_ids(1, 20)
    loss = model(input_ids=ids, labels=ids).loss
    ids.zero_()
    with pytest.raises(Refused, match="input_ids or inputs_embeds changed"):
        loss.backward()


@pytest.mark.parametrize("count", [0, 1.5, True, "all"])
def test_a_bad_count_is_refused(count):
    with pytest.raises(Refused, match="keep_inputs must be a positive whole number"):
        tiled(tiny_model(), 4, keep_inputs=count)


def most_stored(model, ids):
    """The most bytes in the store at once, during one step."""
    sizes, most = {}, [0]

    def put(store, key, tensor, *more, put=Store.put, **named):
        put(store, key, tensor, *more, **named)
        if type(store) is Store:
            sizes[key] = tensor.nbytes
            most[0] = max(most[0], sum(size for each, size in sizes.items() if each in store))

    with mock.patch.object(Store, "put", put):
        step(model, input_ids=ids, labels=ids)
    return most[0]


@pytest.mark.slow
def test_7_inputs_of_28_layers_save_two_thirds_of_the_activations():
    model, ids = tiny_model(lora={"target_modules": ["v_proj"]}, num_hidden_layers=28), random_ids(1, 16)
    all_inputs = most_stored(tiled(model, 8, keep_attention=False), ids)
    assert most_stored(tiled(model, 8, keep_inputs=7), ids) <= all_inputs / 3


@pytest.mark.parametrize("family", ["qwen3_5_text", pytest.param("deepseek_v32", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.slow
def test_the_planner_counts_what_the_store_holds(family, count):
    model, ids = tiled(deep_model(family), 16, keep_inputs=count), random_ids(1, 96)
    engine = engine_of(model)
    planned = engine.planner.choose(engine.spec(model), 96, engine.config, MemoryBudget(math.inf), exact=True)
    assert most_stored(model, ids) == pytest.approx(planned.memory.stored, rel=0.15)


@pytest.mark.slow
def test_auto_holds_as_much_as_fits_and_takes_the_disk_only_last_or_when_it_is_named(tmp_path):
    planner, spec = Planner(), TraceSpec(tiny_model(num_hidden_layers=28), "cuda")
    whole = planner.choose(spec, 400_000, EngineConfig(64, stream_kv=False), MemoryBudget(math.inf), exact=True).memory

    def chosen(share, disk=math.inf, **wishes):
        budget = MemoryBudget(whole.device - whole.stored, share * whole.stored, disk)
        plan, need, _ = planner.choose(spec, 400_000, EngineConfig(64, stream_kv=False, **wishes), budget)
        assert need.fits(budget)
        return plan.limited.cost(plan.limited.limit.attention_cost) if plan.limited else 0, need.disk > 0

    costs, disks = zip(*map(chosen, (1.01, 0.8, 0.4, 0.2, 0.1)), strict=True)
    assert (costs[0], any(disks)) == (0, False)
    assert all(more > less for less, more in itertools.pairwise(costs))
    assert chosen(0.03) == (0, True)  # holding so few would take more than four forward passes
    assert chosen(0.2, offload_dir=tmp_path) == (0, True)
    assert chosen(0.2, keep_inputs=28) == (0, True)
    assert chosen(0.2, 0.1 * whole.stored, offload_dir=tmp_path)[0] > 0  # the named disk is too small


def on_two_ranks(device):
    rank, group, rows = dist.get_rank(), dist.group.WORLD, tree_rows(device)
    for family in ("gemma4_text", "qwen3_5_text") if device.type == "cpu" else ():
        model = with_dropout(deep_model(family))
        want = seeded_step(model, batch := batch_of(rows, "right"), group=group)
        assert_same_bits(seeded_step(model, batch, group=group, keep_inputs=2), want)

    # The rank that holds least decides. With sharded weights that goes for ranks with rows of their own, too.
    model, counts = tiny_model(device=device, num_hidden_layers=5), []
    wanted, asked = reference(model, rows), [2, "auto"][rank]
    with mock.patch.object(TiledLayer, "rerun", autospec=True, side_effect=TiledLayer.rerun) as reruns:
        assert_match(step(tiled(model, 4, group=group, keep_inputs=asked), **batch_of(rows, "right")), wanted)
        counts.append(reruns.call_count)
        sharded = tiled(model, 8, keep_inputs=asked, keep_attention=[None, False][rank])
        for unit in (*sharded.model.layers, sharded):
            fully_shard(unit)
        ids, labelled = rows[rank][0][None], sum(len(x) - 1 for x, _ in rows)
        for _ in range(2):
            sharded.zero_grad()
            sharded(input_ids=ids, labels=ids, num_items_in_batch=labelled / 2).loss.backward()
        found = {name: x.grad.full_tensor() for name, x in sharded.named_parameters()}
        assert_match((wanted[0], found), wanted)
        assert reruns.call_count > counts[0] > 0

        # These layers are gathered when both calls are planned, but the first backward pass shards them again.
        sharded = tiled(model, 8, keep_inputs=asked)
        for unit in (*sharded.model.layers, sharded):
            fully_shard(unit, reshard_after_forward=False)
        with torch.no_grad():
            sharded(input_ids=ids, labels=ids)
        sum(sharded(input_ids=ids, labels=ids, num_items_in_batch=labelled).loss for _ in range(2)).backward()
        assert_match((wanted[0], {name: x.grad.full_tensor() for name, x in sharded.named_parameters()}), wanted)


@pytest.mark.ranks
def test_two_ranks_agree_on_one_schedule():
    in_group(2, on_two_ranks)
