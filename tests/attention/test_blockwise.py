import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from longspan.attention.blockwise import Page, Span, attend, attend_backward, spans_between
from longspan.attention.check import Heads
from longspan.attention.plain import PlainKernel
from longspan.attention.select import choose_kernel


def stock_attention(q, k, v, origins, scale, window):
    document = torch.bucketize(torch.arange(len(q)), torch.tensor(origins), right=True).to(q.device)
    visible = (document[:, None] == document[None]).tril().triu(1 - (window or len(q)))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v)


def assert_exact(kernel, q, k, v, origins, tile, scale, tolerance, window=None, page=1000):
    grad = torch.randn_like(q)
    leaves = [x.double().requires_grad_() for x in (q, k, v)]
    expected = stock_attention(*leaves, origins, scale, window)
    wanted = [expected, *torch.autograd.grad(expected, leaves, grad.double())]
    dk, dv, outs, dqs = torch.zeros_like(k), torch.zeros_like(v), [], []
    for start in range(0, len(q), tile):
        rows = slice(start, min(start + tile, len(q)))
        spans = spans_between(origins, rows.start, rows.stop)
        firsts = range(0, rows.stop, page * tile)[::-1]
        pages = [Page(first, *(x[first : first + page * tile] for x in (k, v, dk, dv))) for first in firsts]
        out, lse = attend(kernel, q[rows], pages, spans, scale, window)
        outs.append(out)
        dqs.append(attend_backward(kernel, grad[rows], q[rows], pages, out, lse, spans, scale, window))
    for got, want in zip([torch.cat(outs), torch.cat(dqs), dk, dv], wanted, strict=True):
        assert (got - want).norm() <= tolerance * (want.norm() + 1)


def fresh_kernel(attn_impl, device, heads, kv_heads):
    return type(choose_kernel(attn_impl, Heads(device, torch.float32, heads, kv_heads, 8)).kernel)()


@pytest.mark.parametrize("attn_impl", ["auto", "eager"])
@given(
    lengths=st.lists(st.integers(1, 20), min_size=1, max_size=4),
    tile=st.integers(1, 30),
    block=st.integers(1, 30),
    heads=st.sampled_from([(4, 4), (6, 2), (3, 1)]),
    window=st.none() | st.integers(1, 15),
    page=st.integers(1, 3),
)
def test_matches_attention_under_a_full_mask(device, attn_impl, lengths, tile, block, heads, window, page):
    torch.manual_seed(0)
    kernel = fresh_kernel(attn_impl, device, *heads)
    kernel.block_size = block
    q, k, v = (torch.randn(sum(lengths), count, 8, device=device) for count in (heads[0], heads[1], heads[1]))
    origins = [sum(lengths[:index]) for index in range(len(lengths))]
    assert_exact(kernel, q, k, v, origins, tile, 0.7, 1e-5, window, page)


@pytest.mark.parametrize("attn_impl", ["auto", "eager"])
@pytest.mark.parametrize("offset", [200, -200])
def test_merges_blocks_whose_scores_are_far_apart(device, attn_impl, offset):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 24, 2, 8, device=device)
    q[..., 0], k[..., 0] = 1, 0
    k[:8, :, 0] = offset
    assert_exact(fresh_kernel(attn_impl, device, 2, 2), q, k, v, [0], 8, 1.0, 1e-3)


def test_queries_whose_last_stride_is_not_one(device):
    torch.manual_seed(0)
    k, v = torch.randn(2, 24, 2, 8, device=device)
    q = torch.randn(8, 2, 24, device=device).permute(2, 1, 0)
    assert_exact(fresh_kernel("auto", device, 2, 2), q, k, v, [0], 8, 1.0, 1e-5)


def test_dropout_drops_the_stated_share_and_rescales_the_rest():
    length, rate = 200, 0.25
    q, k, v = torch.zeros(length, 1, length), torch.zeros(length, 1, length), torch.eye(length).unsqueeze(1)
    kernel = PlainKernel(rate, torch.Generator().manual_seed(0))
    kernel.block_size = 64
    out, _ = attend(kernel, q, [Page(0, k, v)], [Span(0, 0, length)], 1.0)
    factors = (out[:, 0] * torch.arange(1, length + 1)[:, None])[torch.ones(length, length).tril().bool()]
    assert (factors == 0).float().mean() == pytest.approx(rate, abs=0.01)
    assert torch.allclose(factors[factors != 0], torch.tensor(1 / (1 - rate)))
