"""The code of longspan's Triton kernels, for sparse attention and experts: its values, and that it compiles.

Without a GPU the values come from Triton's interpreter, which is chosen before Triton is imported.
"""

import itertools
import os
import subprocess
import sys
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

from longspan.attention import sparse_fused
from longspan.attention.blockwise import Page
from longspan.attention.check import Heads
from longspan.attention.sparse import SparseKernel
from longspan.attention.sparse_fused import FusedSparseKernel
from longspan.engine.fused import experts_check, sparse_check
from longspan.engine.fused.checking import FusedChoice
from longspan.engine.fused.experts import experts_forward, is_stacked
from longspan.engine.fused.routes import FusedRoutes, LowRank
from tests.engine.test_families import some_rows
from tests.families import family_model
from tests.helpers import assert_match, batch_of, reference, step, tiled
from tests.simulated_gpu import is_simulated

pytestmark = [
    pytest.mark.skipif(not find_spec("triton"), reason="needs Triton"),
    pytest.mark.skipif(is_simulated(), reason="the simulated GPU has stand-ins for the kernels"),
]
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
QWEN_4, DEEPSEEK = (16, 2, 256), (2, 2, 192)  # query heads, K/V heads, channels. DeepSeek-V3.2 has 128 such heads


def sparse_results(kernel, heads, kv_heads, dim, queries=11, keys=150, budget=21):
    """Two pages, whose heads lie apart in memory and whose last keys are unwritten. One query sees a single key."""
    torch.manual_seed(0)
    q, grad = torch.randn(2, queries, heads, dim, device=DEVICE)
    k, v = torch.randn(2, kv_heads, keys + 5, dim, device=DEVICE).transpose(1, 2)
    k[keys:] = v[keys:] = torch.nan
    selection = torch.rand(queries, keys, device=DEVICE).topk(budget).indices.int()
    selection[:, 1:].masked_fill_(torch.rand(queries, budget - 1, device=DEVICE) < 0.2, -1)
    selection[1:2, 1:] = -1
    dk, dv = torch.ones(2, *k.shape, device=DEVICE)
    pages = [Page(start, *(x[start : start + 80] for x in (k, v, dk, dv))) for start in (80, 0)]
    out, lse = kernel.attend(q, pages, selection, 2 * dim**-0.5)
    return out, lse, kernel.attend_backward(grad, q, pages, out, lse, selection, 2 * dim**-0.5), dk - 1, dv - 1


def compare_sparse(*shape, **sizes):
    found, wanted = (sparse_results(kernel, *shape, **sizes) for kernel in (FusedSparseKernel(), SparseKernel()))
    errors = [float((x - y).norm() / y.norm()) for x, y in zip(found, wanted, strict=True)]
    print(shape, f"{max(errors):.0e}")
    assert all(error < 1e-4 for error in errors), (shape, errors)


def compare_experts(family, tokens, **changes):
    """With the model's own loop over its experts. The first expert gets every token, and the second none."""
    module = next(filter(is_stacked, family_model(family, device=DEVICE, **changes).modules()))
    module.config._experts_implementation = "eager"
    x, grad = torch.randn(2, tokens, module.config.hidden_size, device=DEVICE)
    chosen = torch.randint(2, module.num_experts, (tokens, 2), device=DEVICE) * torch.arange(2, device=DEVICE)
    x, shares = x.requires_grad_(), torch.rand(tokens, 2, device=DEVICE, requires_grad=True)
    outputs = experts_forward(module, x, chosen, shares, FusedRoutes), module(x, chosen, shares)
    found, wanted = ([out, *torch.autograd.grad(out, [x, shares, *module.parameters()], grad)] for out in outputs)
    assert all((x - y).norm() < 1e-4 * y.norm() for x, y in zip(found, wanted, strict=True)), family


def compare_lora(by_token):
    """With LoRA added to the weights. Its second matrix has PEFT's layout, in which the experts are interleaved."""
    shapes = (9, 40), (3, 40, 24), (3, 40, 5), (24, 5, 3)
    x, weight, down, up = inputs = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes]
    lora, chosen = LowRank(down, up.permute(2, 1, 0), 1.5), torch.rand(9, 3, device=DEVICE).topk(2).indices
    wanted = torch.einsum("ti,tkio->tko", x, (weight + 1.5 * down @ lora.up)[chosen])
    outputs = (
        FusedRoutes(chosen, 3).linear(x, weight, lora, by_token),
        wanted.sum(1) if by_token else wanted.flatten(0, 1),
    )
    found, wanted = ([out, *torch.autograd.grad(out.sin().sum(), inputs)] for out in outputs)
    assert all((x - y).norm() < 1e-4 * y.norm() for x, y in zip(found, wanted, strict=True))


def usual_shapes():
    compare_sparse(*QWEN_4)
    with mock.patch.multiple(sparse_fused, _PAIRS=70, _LISTED=16):  # pages in parts, and lists in several steps
        compare_sparse(6, 2, 24)
    compare_experts("qwen3_moe", 140, moe_intermediate_size=72)
    compare_lora(by_token=False)
    compare_lora(by_token=True)


def other_shapes_and_whole_models():
    compare_sparse(*DEEPSEEK, queries=70)
    compare_sparse(70, 1, 8, queries=3)
    compare_sparse(4, 1, 128, queries=1)
    compare_experts("gpt_oss", 5, num_local_experts=5)
    compare_experts("nemotron_h", 130, hidden_size=136)
    assert not sparse_check.race_sparse(Heads(DEVICE, torch.float16, 4, 2, 32), 8).problem
    on = mock.Mock(return_value=FusedChoice(True, ""))
    with (
        mock.patch.object(sparse_check, "own_kernel_choice", on),
        mock.patch.object(experts_check, "own_kernel_choice", on),
    ):
        for family in ("qwen4_moe_text", "deepseek_v32"):
            model, rows = family_model(family, device=DEVICE), some_rows(DEVICE, (21, 6))
            model.config._experts_implementation = "auto"
            assert_match(step(tiled(model, 12), **batch_of(rows, "packed")), reference(model, rows))
    assert {call.args[0] for call in on.mock_calls} == {"sparse-attention", "expert"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "cases", ["usual_shapes", pytest.param("other_shapes_and_whole_models", marks=pytest.mark.exhaustive)]
)
def test_results_and_gradients_match_plain_pytorch(cases):
    variables = os.environ | ({} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"})
    command = [sys.executable, "-c", f"from {__name__} import {cases}; {cases}()"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    print(done.stdout)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there they are launched")
@pytest.mark.filterwarnings("ignore:TRITON_")
@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("card", [80, 86, 89, 90, 100, 120])
def test_they_compile_in_bf16_within_the_cards_shared_memory(monkeypatch, card):
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver
    from triton.runtime.jit import JITFunction

    active, run, compiled = mock.Mock(), JITFunction.run, []
    active.get_current_target.return_value, active.get_current_device.return_value = GPUTarget("cuda", card, 32), card
    monkeypatch.setattr(driver, "_active", active)
    monkeypatch.setattr(JITFunction, "run", lambda *x, **named: compiled.append(run(*x, **named | {"warmup": True})))
    for heads, kv_heads, dim in (QWEN_4, DEEPSEEK, (4, 4, 128)):
        q, k = (torch.zeros(8, count, dim, dtype=torch.bfloat16) for count in (heads, kv_heads))
        pages, selection = [Page(0, k, k, k.float(), k.float())], torch.zeros(8, 2048, dtype=torch.int32)
        out, lse = FusedSparseKernel().attend(q, pages, selection, 0.1)
        FusedSparseKernel().attend_backward(q, q, pages, out, lse, selection, 0.1)
    routes = FusedRoutes(torch.arange(8).view(1, 8), 128)
    x, stack = (torch.empty(shape, dtype=torch.bfloat16) for shape in ((8, 2048), (2, 2048, 2048)))
    for weight, rows in itertools.product((stack, stack.mT), (x, x[:1])):
        routes.product(rows, weight)
        routes.weight_gradient(rows, x, weight)
    routes.product(routes.product(x, stack[..., :8].contiguous(), 4), stack[:, :8], onto=x)  # LoRA of rank 8
    routes.weight_gradient(x, x[:, :8].contiguous(), stack[..., :8].float())
    most = max(kernel.metadata.shared for kernel in compiled) / 1024
    print(f"sm_{card}: {most:.1f} KiB")
    assert len({kernel.name for kernel in compiled if kernel.asm["cubin"]}) == 7
    assert most <= {80: 163, 90: 227, 100: 227}.get(card, 99)
