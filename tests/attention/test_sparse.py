"""Sparse attention, compared with autograd on attention with a dense mask."""

from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from longspan.attention import sparse
from longspan.attention.blockwise import Page
from longspan.attention.sparse import SparseKernel


def problem(length, kv_heads=2, device="cpu", queries=9, budget=5):
    """Return random inputs. The first query selects one key, and the others leave some selection slots unused."""
    torch.manual_seed(0)
    q, grad = torch.randn(2, queries, 4, 8, dtype=torch.float64)
    k, v = torch.randn(2, length, kv_heads, 8, dtype=torch.float64)
    selection = torch.rand(queries, length).topk(budget).indices.int()
    selection[:, 1:].masked_fill_(torch.rand(queries, budget - 1) < 0.2, -1)
    selection[0, 1:] = -1
    return [x.to(device) for x in (q, k, v, grad, selection)]


def run(q, k, v, grad, selection, size):
    dk, dv = torch.zeros_like(k), torch.zeros_like(v)
    pages = [Page(start, *(x[start : start + size] for x in (k, v, dk, dv))) for start in range(0, len(k), size)]
    out, lse = SparseKernel().attend(q, pages, selection, 0.7)
    return out, SparseKernel().attend_backward(grad, q, pages[::-1], out, lse, selection, 0.7), dk, dv


@pytest.mark.parametrize("cost", [0, 1000], ids=["gathered", "masked"])
@pytest.mark.parametrize(("kv_heads", "page", "workspace"), [(2, 40, 2**20), (1, 7, 200), (4, 3, 1), (2, 40, 5000)])
def test_results_and_gradients_are_those_of_a_dense_mask(device, cost, kv_heads, page, workspace):
    *inputs, grad, selection = problem(40, kv_heads, device)
    with mock.patch.object(sparse, "_GATHER_COST", cost), mock.patch.object(SparseKernel, "workspace") as size:
        size.return_value = workspace
        found = run(*inputs, grad, selection, page)
    q, k, v = (x.requires_grad_() for x in inputs)
    seen = (selection.unsqueeze(-1) == torch.arange(40, device=device)).any(1)
    scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(4 // kv_heads, 1)) * 0.7
    weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
    out = torch.einsum("hqk,khd->qhd", weights, v.repeat_interleave(4 // kv_heads, 1))
    torch.testing.assert_close(found, (out, *torch.autograd.grad(out, (q, k, v), grad)))


def test_the_arithmetic_follows_the_budget_and_not_the_length():
    def operations(length):
        with FlopCounterMode(display=False) as counter:
            run(*problem(length), length)
        return counter.get_total_flops()

    assert operations(1000) == operations(16000) == 14 * 9 * 5 * 4 * 8  # queries x budget x heads x dim
