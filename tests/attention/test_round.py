"""cuDNN's round blocks: results are exact however a row is cut, shapes are few, and each is checked at first use."""

import random
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import longspan
from benchmarks.blocks import Counting, count_row
from longspan.attention import round as round_shapes
from longspan.attention import select
from longspan.attention.check import Heads
from longspan.attention.cpu import CpuKernel
from longspan.attention.cuda import CudnnKernel
from longspan.attention.round import RoundShapes
from longspan.attention.select import choose_kernel
from tests.attention.test_blockwise import assert_exact
from tests.helpers import assert_match, batch_of, random_ids, reference, step, tiled, tiny_model, write_jsonl
from tests.ranks import in_group


class OnlyRound(CpuKernel):
    def forward(self, q, k, v, causal, scale):
        assert len(q) % 8 == 0 and (len(k) == len(q) if causal else len(k) in (8, 16, 32))
        return super().forward(q, k, v, causal, scale)


@settings(max_examples=50)
@given(
    lengths=st.lists(st.integers(1, 90), min_size=1, max_size=3),
    tile=st.integers(7, 70),
    window=st.none() | st.integers(2, 50),
    page=st.integers(1, 3),
)
def test_cutting_and_padding_change_no_result(lengths, tile, window, page):
    torch.manual_seed(0)
    kernel = RoundShapes(OnlyRound(), CpuKernel())
    kernel.block_size = 32
    q, k, v = (torch.randn(sum(lengths), count, 8) for count in (4, 2, 2))
    origins = [sum(lengths[:index]) for index in range(len(lengths))]
    with mock.patch.object(round_shapes, "UNIT", 8):
        assert_exact(kernel, q, k, v, origins, tile, 0.7, 1e-5, window, page)
    assert not kernel._given_up


@pytest.mark.parametrize("ranks", [1, 8])
def test_nine_tenths_of_a_long_row_are_round_in_few_shapes(ranks):
    kernel, lengths = (
        Counting(),
        [16384, 16384 + 4 * 127, 17203, 32768, *random.Random(0).sample(range(16384, 32768), 60)],
    )
    assert min(count_row(kernel, [length], ranks, 4096)[0] for length in lengths) >= 0.9
    assert kernel.shapes <= 30


def packed_rows(card, *lengths):
    card.fused_dtypes += (torch.float32,)
    model = tiny_model(lora={}, device="cuda", max_position_embeddings=8192, num_hidden_layers=1)
    return model, [(ids := random_ids(length, seed=length, device="cuda"), ids) for length in lengths]


@pytest.mark.simulated
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("attn_impl", ["auto", "cudnn"])
def test_long_documents_of_a_pack_get_cudnn_and_every_plan_is_used(card, attn_impl):
    model, rows = packed_rows(card, 40, 7, 2300, 3, 1900)
    prepared = tiled(model, 3072, attn_impl=attn_impl)
    assert_match(step(prepared, **batch_of(rows, "packed")), reference(model, rows))
    built, card.plans = card.plans, set()
    step(prepared, **batch_of(rows, "packed"))
    assert card.plans == built and {plan[2] for plan in built} == {1024, 2048}


@pytest.mark.simulated
@pytest.mark.parametrize("attn_impl", ["auto", "cudnn"])
def test_no_plan_is_built_at_the_start_for_short_rows_or_for_a_pass_that_never_comes(card, attn_impl):
    model = tiled(tiny_model(device="cuda").bfloat16(), "auto", attn_impl=attn_impl)
    for length in (5, 83, 500):
        step(model, input_ids=(ids := random_ids(1, length, device="cuda")), labels=ids)
    assert not card.plans
    with torch.no_grad():
        for length in (900, 1024, 1025, 1100):
            model(ids := random_ids(1, length, device="cuda"), labels=ids)
    assert [plan[:5] for plan in card.plans] == [("forward", 4, 1024, 1024, True)]


@pytest.mark.simulated
@pytest.mark.parametrize("fault", ["forward", "backward", "crash"])
def test_a_fault_that_shows_only_on_a_large_block_is_passed_over(card, fault):
    model, rows = packed_rows(card, 3072)
    name = "forward" if fault == "forward" else "backward"
    method = getattr(CudnnKernel, name)

    def faulty(kernel, *arguments):
        if len(arguments[2]) < 2048:
            return method(kernel, *arguments)
        if fault == "crash":
            raise RuntimeError("No execution plans support the graph")
        return [x * 1.05 for x in method(kernel, *arguments)]

    with mock.patch.object(CudnnKernel, name, faulty), pytest.warns(UserWarning, match="1024 queries and 2048 keys"):
        found = step(tiled(model, 1024), **batch_of(rows, "packed"))
    assert_match(found, reference(model, rows))


@pytest.mark.simulated
def test_where_cudnn_is_slower_it_is_soon_tried_no_more(card, monkeypatch):
    card.reset("rtx4090")
    monkeypatch.setattr(round_shapes, "UNIT", 16)
    model = tiled(tiny_model(device="cuda").bfloat16(), 64)
    for length in (64, 300):
        card.calls.clear()
        step(model, input_ids=(ids := random_ids(1, length, device="cuda")), labels=ids)
    assert len(card.plans) == 2 and not card.calls["cudnn"] + card.calls["cudnn backward"]


def heads_checked(_, options):
    from tests.simulated_gpu.card import card

    with (
        mock.patch.object(round_shapes, "UNIT", 128),
        mock.patch.object(select, "first_correct", side_effect=select.first_correct) as check,
    ):
        longspan.sft(**options, sequence_parallel_size=2, attn_impl="cudnn")
    return [call.args[1][2:] for call in check.call_args_list], {plan[1] for plan in card.plans}


@pytest.mark.simulated
@pytest.mark.ranks
def test_a_rank_checks_the_heads_that_it_attends_with(options):
    write_jsonl(options["dataset"], [{"input_ids": [5, 6] * 256}])
    options |= {"torch_dtype": "bfloat16", "max_steps": 1, "tile_size": 256}
    assert in_group(2, heads_checked, options) == [([(2, 1, 8)], {2})] * 2


@pytest.mark.cuda
@pytest.mark.filterwarnings("error")
def test_cudnn_agrees_on_the_gpu_with_a_padded_block():
    kernel = choose_kernel("cudnn", Heads(torch.device("cuda", 0), torch.bfloat16, 4, 2, 64)).kernel
    q, k, v = (torch.randn(1924, count, 64, device="cuda", dtype=torch.bfloat16) for count in (4, 2, 2))
    assert_exact(kernel, q, k, v, [0], 1024, 0.125, 2e-2)
    assert list(kernel._chosen.values()) == [True] * 4
