"""The exchange in groups of heads, on real ranks whose transfers are as late as they may be."""

import itertools
import weakref
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.run import HERE
from longspan import Refused
from longspan.attention.plain import PlainKernel
from longspan.engine.offload.tiers import TierLimits
from longspan.engine.planner.footprint import TraceSpec
from longspan.engine.planner.trace import trace
from longspan.engine.settings import CallPlan
from longspan.engine.tiled import attention, overlap
from longspan.launch.heartbeat import Heartbeat
from longspan.parallel.exchange import head_groups
from longspan.parallel.grid import Grid
from longspan.parallel.ranks import Ranks
from tests.engine.test_families import MECHANISMS
from tests.engine.test_shared_prefix import every_fork, random_rows
from tests.families import family_model
from tests.helpers import assert_match, batch_of, random_ids, reference, step, tiny_model, with_lora
from tests.parallel.test_exactness import LAYOUTS, spread, with_heads
from tests.ranks import in_group


class LateTransfer:
    """Runs only when it is waited for. Until then its destination holds NaN, and its source must stay as it is."""

    def __init__(self, run, received, sent, events):
        self._run, self._events = run, events
        self._buffers, self._before = [weakref.ref(received.fill_(torch.nan)), weakref.ref(sent)], sent.clone()
        events.append("(")

    def wait(self):
        received, sent = (buffer() for buffer in self._buffers)
        assert sent is not None, "the source was freed"
        assert torch.equal(sent.view(torch.uint8), self._before.view(torch.uint8)), "the source was changed"
        assert received is None or received.isnan().all(), "the destination was written"
        self._run(torch.empty(0, dtype=sent.dtype, device=sent.device) if received is None else received, sent)
        self._events.append(")")


@contextmanager
def late_transfers():
    """Yield the events: ( and ) start and end a transfer, | is one that blocks, and A is a call of attention."""
    events, swap = [], dist.all_to_all_single

    def start(received, sent, *args, async_op):
        if async_op:
            return LateTransfer(lambda *buffers: swap(*buffers, *args), received, sent, events)
        events.append("|")
        return swap(received, sent, *args)

    def noted(function, *args):
        events.append("A")
        return function(*args)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(dist, "all_to_all_single", start))
        for name in ("attend", "attend_backward"):
            stack.enter_context(mock.patch.object(attention, name, partial(noted, getattr(attention, name))))
        yield events
    assert events.count("(") == events.count(")")


def check(model, rows, tile, mode, overlaps, is_also_timely=False, **settings):
    """Match the stock model with late transfers and, if `is_also_timely`, with the backend's own asynchronous ones."""
    want, batch = reference(model, rows), batch_of(rows, "packed")
    model.zero_grad()
    with late_transfers() as events:
        assert_match(step(spread(model, tile, mode, **settings), **batch), want)
    assert ("(" in events) == overlaps
    if is_also_timely:
        assert_match(step(spread(model, tile, mode, **settings), **batch), want)


def any_heads(device, layouts):
    rows = [(ids, ids) for ids in (random_ids(19, device=device), random_ids(6, seed=1, device=device))]
    rows[0] = rows[0][0], rows[0][1].where(torch.arange(19, device=device) > 12, -100)  # a tile without labels
    ways = itertools.cycle([{"keep_attention": False}, {"keep_layers": 1.5}, {"keep_inputs": 1}])
    for (query, kv, mode, _), groups, settings in zip(layouts, itertools.cycle([2, 3, 4]), ways, strict=False):
        overlaps = mode != "ulysses" or query >= 2 * dist.get_world_size()
        check(with_heads(query, kv, device), rows, 3, mode, overlaps, groups == 2, overlap_groups=groups, **settings)


def mechanisms(device, families):
    pages = mock.patch("longspan.engine.settings.PAGE", 12)
    for seed, family in enumerate(families):
        model, mode = family_model(family, seed % 2, device, **wider(family)), ("ulysses", "auto")[seed % 2]
        settings = {"offload": "disk", "stream_kv": True} if seed % 3 == 0 else {}
        is_sparse = family in ("qwen4_moe_text", "glm_moe_dsa")
        with every_fork(), pages:
            check(model, random_rows(seed, device), 4, mode, not is_sparse, overlap_groups=3, **settings)


def wider(family):
    """Enough heads for three groups on each of four ranks."""
    is_grouped = family not in ("gpt2", "deepseek_v3", "glm_moe_dsa")
    return {"hidden_size": 48, "num_attention_heads": 12, "num_key_value_heads": 4 if is_grouped else 12}


def order_of_events(device):
    model, found = with_heads(12, 2, device), set()
    for length in (2, 9):
        ids = random_ids(1, length, seed=length, device=device)
        with late_transfers() as events:
            step(spread(model, 100, overlap_groups=3, keep_attention=True), input_ids=ids, labels=ids)
        found.add("".join(events))
    # While a group is computed, the next one is arriving and the one before is returning.
    pipeline = "(()A(()A())A())"
    assert found == {2 * pipeline + 2 * f"|{pipeline}"}


def attention_dropout(device):
    size, draw, masks = dist.get_world_size(), PlainKernel._dropout_factors, []
    model = tiny_model(device=device, attention_dropout=0.4, hidden_size=48, num_attention_heads=12)
    ids = random_ids(12, device=device)

    def recorded(kernel, weights):
        masks.append(draw(kernel, weights))
        return masks[-1]

    with mock.patch.object(PlainKernel, "_dropout_factors", recorded), late_transfers():
        got = step(spread(model, 12, overlap_groups=3), input_ids=ids[None], labels=ids[None])
    dist.all_gather_object(by_rank := [None] * size, [x.flatten(0, 1).cpu() for x in masks[:2]])
    by_layer = (torch.cat(parts).to(device) for parts in zip(*by_rank, strict=True))
    with mock.patch.object(torch.nn.functional, "dropout", lambda weights, **_: weights * next(by_layer)):
        assert_match(got, reference(model, [(ids, ids)]))


def watchdog_sees_the_wait(device):
    heartbeat, waiting = Heartbeat(), []
    ranks, x = Ranks(dist.group.WORLD, heartbeat.collective), torch.ones(3, device=device)
    work = mock.Mock(wait=lambda: waiting.append(heartbeat.is_waiting))
    with mock.patch.object(dist, "all_to_all_single", return_value=work):
        transfer = ranks.start_all_to_all([[x]] * ranks.size, [[x.shape]] * ranks.size, x, overlaps=True)
        assert (heartbeat.beats, heartbeat.is_waiting) == (1, False)
        transfer.wait()
    assert (heartbeat.beats, waiting) == (2, [True])


def refusals(device):
    model, ids = tiny_model(device=device), random_ids(1, 8, device=device)
    with pytest.raises(Refused, match="different settings"):
        spread(model, 4, overlap_groups=1 + dist.get_rank())(ids, labels=ids)
    with pytest.raises(Refused, match="positive whole number"):
        spread(model, 4, overlap_groups=0)


def on_two_ranks(device):
    any_heads(device, LAYOUTS[2])
    mechanisms(device, ["gpt_oss", "mistral"])
    for case in (order_of_events, timed_choice, attention_dropout, watchdog_sees_the_wait, refusals):
        case(device)


@pytest.mark.ranks
def test_groups_of_heads_overlap_and_match_the_stock_model():
    in_group(2, on_two_ranks)


@pytest.mark.ranks
@pytest.mark.exhaustive
@pytest.mark.parametrize("size", [3, 4])
def test_uneven_heads_and_teams(size):
    in_group(size, any_heads, LAYOUTS[size])


@pytest.mark.ranks
@pytest.mark.exhaustive
@pytest.mark.parametrize("size", [2, 3, 4])
def test_each_mechanism_in_a_prefix_tree(size):
    in_group(size, every_mechanism)


def every_mechanism(device):
    attention_dropout(device)
    mechanisms(device, MECHANISMS)


def timed_choice(device):
    model, rank = with_heads(8, 2, device), dist.get_rank()
    ids = random_ids(8, device=device)
    want = reference(model, [(ids, ids)])

    def groups_after(*seconds, **settings):
        """The groups that a call uses, if this rank measures `seconds` for 1, 2 and 4 groups."""
        prepared, times = spread(model, 4, attn_impl="sdpa", **settings), iter(seconds)
        with mock.patch.object(overlap, "seconds_of", lambda *_: next(times)):
            assert_match(step(prepared, input_ids=ids[None], labels=ids[None]), want)
            with late_transfers() as events:
                prepared(ids[None], labels=ids[None])  # which times nothing again
        assert next(times, None) is None
        return events.count("A") // 2  # there are two layers

    model.zero_grad()
    assert groups_after() == 1  # a small tile
    with mock.patch.object(overlap, "LEAST_SLICE", 4):
        if device.type == "cpu":
            assert groups_after() == 1
            return
        assert groups_after(1, 0.8, 0.7) == 4
        assert groups_after(1, 0.8, 0.79) == 2
        assert groups_after(1, 0.5 if rank else 1.1) == 1  # the slowest rank counts
        assert groups_after(stream_kv=bool(rank)) == 1


@pytest.mark.ranks
@pytest.mark.cuda(2)
def test_gpus_agree_on_the_number_of_groups_that_they_time_as_fastest():
    in_group(2, on_two_gpus)


def on_two_gpus(device):
    timed_choice(device)
    any_heads(device, LAYOUTS[2][:1])


def test_every_head_is_in_one_group_and_every_key_travels_once():
    for kv, each in itertools.product(range(1, 6), repeat=2):
        heads, keys = list(range(kv * each)), list(range(kv))
        for count in range(1, kv * each + 1):
            groups = head_groups(kv * each, kv, count)
            assert len(groups) == count
            assert [x for group in groups for x in heads[group.queries]] == heads
            assert [x for group in groups for x in keys[group.arriving]] == keys
            assert [x for group in groups for x in keys[group.leaving]] == keys
            assert all(sorted({x // each for x in heads[group.queries]}) == keys[group.kv] for group in groups)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("grid", [Grid(2, 1), Grid(4, 2), Grid(1, 3)], ids=str)
@pytest.mark.parametrize("changes", [{}, {"num_key_value_heads": 28, "intermediate_size": 512, "vocab_size": 512}])
def test_the_plain_exchange_that_the_planner_traces_needs_at_least_as_much_memory(grid, changes):
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(HERE / "shapes/qwen2.5-7b", **changes)
        model = with_lora(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)).get_base_model()
    plans = [CallPlan(4096, True, limits=TierLimits(0), overlap_groups=groups) for groups in overlap.CANDIDATES]
    plain, *overlapped = (trace(TraceSpec(model, "cuda", grid), x, 2 * 4096 * grid.size, depth=2) for x in plans)
    assert all(x.peak <= plain.peak and x.footprint.sent == plain.footprint.sent for x in overlapped)
