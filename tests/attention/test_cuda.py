"""The CUDA calls: for real where there is a GPU, and on fake CUDA tensors and simulated ops everywhere."""

import inspect
from itertools import pairwise
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.functional import pad
from torch.utils._python_dispatch import TorchDispatchMode

from longspan.attention.cuda import (
    CudnnKernel,
    EfficientKernel,
    Flash3Kernel,
    Flash4Kernel,
    FlashKernel,
    RoundShapes,
    _params,
)
from longspan.attention.kernel import Runs
from longspan.attention.select import Heads, first_correct
from longspan.engine.prepare import engine_of
from tests.families import family_model
from tests.helpers import assert_match, batch_of, random_ids, reference, step, tiled

aten = torch.ops.aten
KERNELS = [FlashKernel, CudnnKernel, EfficientKernel]


SHAPES = [(kind, *shape) for kind in KERNELS for shape in [(50, 50, True), (50, 300, False), (64, 7, False)]]


@pytest.mark.parametrize(
    ("kind", "queries", "keys", "causal"), [*SHAPES, (FlashKernel, 50, 60, Runs((0, 9, 50), (0, 19, 60), 12))]
)
def test_arguments_and_shapes_on_fake_cuda_tensors(kind, queries, keys, causal):
    with FakeTensorMode():
        q, k, v = (
            torch.empty(*shape, 128, device="cuda", dtype=torch.bfloat16)
            for shape in [(queries, 28), (keys, 4), (keys, 4)]
        )
        out, lse = kind().forward(q, k, v, causal, 0.1)
        grads = kind().backward(out, q, k, v, out, lse, causal, 0.1)
    assert (out.shape, out.dtype, out.device.type) == (q.shape, q.dtype, "cuda")
    assert (lse.shape, lse.dtype) == ((queries, 28), torch.float32)
    assert [(x.shape, x.device) for x in grads] == [(x.shape, x.device) for x in (q, k, v)]


@pytest.mark.parametrize("kv_heads", [2, 6])
def test_pytorch_is_asked_about_a_causal_training_call(kv_heads):
    with torch.no_grad():
        params = _params(*(torch.empty(9, count, 16) for count in (6, kv_heads, kv_heads)))
    assert (params.key.shape, params.is_causal, params.enable_gqa) == ((1, kv_heads, 9, 16), True, kv_heads == 2)
    assert params.query.requires_grad


def flash(given):
    """FlashAttention as it is documented: masks end at the bottom right, and a window counts the keys to the left."""
    is_dense = given["cum_seq_q"] is None
    q, k, v = (given[name][0] if is_dense else given[name] for name in ("query", "key", "value"))
    edges = [[0, len(q)], [0, len(k)]] if is_dense else [given[f"cum_seq_{x}"].tolist() for x in "qk"]
    assert is_dense or given["cum_seq_q"].dtype == torch.int32
    assert [given["max_q"], given["max_k"]] == [max(b - a for a, b in pairwise(each)) for each in edges]
    assert [each[-1] for each in edges] == [len(q), len(k)] and given["dropout_p"] == 0
    sees = torch.zeros(len(q), len(k), dtype=torch.bool)
    for (top, bottom), (left, right) in zip(*map(pairwise, edges), strict=True):
        back = (torch.arange(top, bottom) - bottom)[:, None] - (torch.arange(left, right) - right)
        window = len(k) if given["window_size_left"] is None else given["window_size_left"]
        sees[top:bottom, left:right] = (back >= 0) & (back <= window) if given["is_causal"] else True
    group = q.shape[1] // k.shape[1]
    k, v = (x.repeat_interleave(group, 1) for x in (k, v))
    scores = (torch.einsum("qhd,khd->hqk", q, k) * given["scale"]).masked_fill(~sees, -torch.inf)
    if "grad_out" not in given:
        found = [torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).contiguous(), scores.logsumexp(-1)]
        return *(x[None] if is_dense else x for x in found), None, None, None
    assert given["logsumexp"].is_contiguous()
    grad, out, lse = (given[name][0] if is_dense else given[name] for name in ("grad_out", "out", "logsumexp"))
    weights = (scores - lse[..., None]).exp()
    slopes = weights * (torch.einsum("qhd,khd->hqk", grad, v) - (grad * out).sum(-1).t()[..., None]) * given["scale"]
    shared = [torch.einsum("hqk,qhd->khd", *x).unflatten(1, (-1, group)).sum(2) for x in ((slopes, q), (weights, grad))]
    found = [torch.einsum("hqk,khd->qhd", slopes, k), *shared]
    return tuple(x.contiguous()[None] if is_dense else x.contiguous() for x in found)


class SimulatedCuda(TorchDispatchMode):
    """Answers the CUDA ops with the CPU op's numbers, by argument name, under the layout rules of their source."""

    flash_calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func._schema.name
        if "scaled_dot_product" not in name and "::_flash_attention" not in name:
            return func(*args, **kwargs or {})
        given = {argument.name: argument.default_value for argument in func._schema.arguments}
        given |= dict(zip(given, args, strict=False)) | kwargs
        if "::_flash_attention" in name:
            self.flash_calls += 1
            return flash(given)
        q, k, v, causal, scale = (given[key] for key in ("query", "key", "value", "is_causal", "scale"))
        length = q.shape[2]
        assert given["dropout_p"] == 0
        assert given.get("compute_log_sumexp", True)
        assert not causal or length == k.shape[2]
        assert "efficient" not in name or q.shape[1] == k.shape[1]

        def layout(lse):
            if "efficient" in name:
                return pad(lse, (0, -length % 32), value=torch.inf)
            return lse.unsqueeze(-1) if "cudnn" in name else lse

        if "backward" not in name:
            out, lse = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, scale=scale)
            rest = [0 if str(result.type) == "int" else None for result in func._schema.returns[2:]]
            return out, layout(lse.contiguous()), *rest
        grad, out, lse = args[0], given["out"], given["logsumexp"]
        assert lse.is_contiguous()
        assert lse.shape == layout(q[..., 0]).shape
        assert grad.stride() == out.stride()
        assert out.transpose(1, 2).is_contiguous()
        assert (given.get("max_q", length), given.get("max_k", k.shape[2])) == (length, k.shape[2])
        grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, q, k, v, out, lse.flatten(2)[..., :length], 0.0, causal, scale=scale
        )
        return *grads, *[None] * (len(func._schema.returns) - 3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", KERNELS)
@pytest.mark.parametrize("block_size", [16384, 33])  # 33 leaves blocks of a single query and a single key
def test_self_check_passes_on_simulated_ops(kind, block_size):
    kernel = kind()
    kernel.accepts, kernel.block_size = lambda *_: True, block_size
    with SimulatedCuda():
        assert first_correct([kernel], Heads(torch.device("cpu"), torch.float32, 6, 2, 16)).kernel is kernel


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text", "llama4_text"])
@pytest.mark.parametrize("tile", [7, 64])
def test_flash_takes_all_documents_and_the_window_in_one_call(family, tile):
    rows = [(ids := random_ids(length, seed=length), ids) for length in (25, 1, 3, 15, 2)]
    model = family_model(family)
    engine_of(prepared := tiled(model, tile)).attn_impl = FlashKernel()
    with SimulatedCuda() as simulated:
        found = step(prepared, **batch_of(rows, "packed"))
    assert_match(found, reference(model, rows))
    assert tile == 7 or simulated.flash_calls == 2 * 2  # layers, and passes


def passes_self_check(kernel):
    kernel.accepts = lambda *_: True
    return first_correct([kernel], Heads(torch.device("cpu"), torch.float32, 6, 2, 16)).kernel is kernel


def test_flash_3_gets_the_arguments_of_pytorchs_adapter_and_stays_out_of_its_ops():
    with mock.patch("torch.nn.attention._fa3._fa3_import_module"):
        kernel = Flash3Kernel()
    assert torch.nn.attention.current_flash_attention_impl() is None

    def simulated(signature):
        return lambda *args, **kwargs: flash({"window_size_left": None} | signature.bind(*args, **kwargs).arguments)

    kernel._forward, kernel._backward = (simulated(inspect.signature(x)) for x in (kernel._forward, kernel._backward))
    assert passes_self_check(kernel)


def test_flash_4_gets_the_arguments_of_its_package():
    names = {"cu_seqlens_q": "cum_seq_q", "cu_seqlens_k": "cum_seq_k", "max_seqlen_q": "max_q", "max_seqlen_k": "max_k"}
    names |= {"causal": "is_causal", "softmax_scale": "scale"}

    def simulated(*tensors, **named):
        given = dict(zip(("query", "key", "value", "out", "grad_out", "logsumexp"), tensors, strict=False))
        return flash(given | {"window_size_left": None, "dropout_p": 0} | {names.get(x, x): named[x] for x in named})

    package = mock.Mock(_flash_attn_fwd=simulated, _flash_attn_bwd=simulated)
    with mock.patch("longspan.attention.cuda.import_module", return_value=package):
        assert passes_self_check(Flash4Kernel())


def test_cudnn_is_left_the_round_shapes():
    cudnn, other = mock.Mock(), mock.Mock()
    for queries, keys, causal in [
        (2048, 4096, False),
        (2048, 4097, False),
        (1024, 1024, Runs((), (), 5)),
        (9, 9, True),
    ]:
        RoundShapes(cudnn, other).forward([0] * queries, [0] * keys, None, causal, 1.0)
    assert (cudnn.forward.call_count, other.forward.call_count) == (1, 3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", KERNELS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("block_size", [16384, 33])
def test_self_check_passes_on_the_gpu(kind, dtype, block_size):
    kernel = kind()
    kernel.block_size = block_size
    if not kernel.accepts(*(torch.empty(64, count, 128, device="cuda", dtype=dtype) for count in (28, 4, 4))):
        pytest.skip(f"this GPU has no {kernel.name} kernel for {dtype}")
    assert first_correct([kernel], Heads(torch.device("cuda"), dtype, 28, 4, 128)).kernel is kernel
