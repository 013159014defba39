"""The CUDA kernels. Their calls are checked on fake tensors, and their results on a real or simulated GPU."""

import inspect
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode

from longspan.attention.check import Heads
from longspan.attention.cuda import CudnnKernel, EfficientKernel, Flash3Kernel, Flash4Kernel, FlashKernel, _params
from longspan.attention.kernel import Runs
from longspan.attention.select import first_correct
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


@pytest.mark.simulated
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text", "llama4_text"])
@pytest.mark.parametrize("tile", [7, 64])
def test_flash_takes_all_documents_and_the_window_in_one_call(card, family, tile):
    card.fused_dtypes += (torch.float32,)
    rows = [(ids := random_ids(length, seed=length, device="cuda"), ids) for length in (25, 1, 3, 15, 2)]
    model = family_model(family, device="cuda")
    prepared = tiled(model, tile, attn_impl="flash_attention_2")
    assert_match(step(prepared, **batch_of(rows, "packed")), reference(model, rows))
    card.calls.clear()
    step(prepared, **batch_of(rows, "packed"))
    assert tile == 7 or card.calls["flash"] == card.calls["flash backward"] == 2  # one call per layer


def passes_self_check(kernel):
    return first_correct([kernel], Heads(torch.device("cuda", 0), torch.bfloat16, 6, 2, 16)).kernel is kernel


@pytest.mark.simulated
def test_flash_3_gets_the_arguments_of_pytorchs_adapter_and_stays_out_of_its_ops():
    with mock.patch("torch.nn.attention._fa3._fa3_import_module"):
        kernel = Flash3Kernel()
    assert torch.nn.attention.current_flash_attention_impl() is None

    def by_name(adapter, op):
        return lambda *args, **kwargs: op(**inspect.signature(adapter).bind(*args, **kwargs).arguments)

    kernel._forward = by_name(kernel._forward, aten._flash_attention_forward)
    kernel._backward = by_name(kernel._backward, aten._flash_attention_backward)
    assert passes_self_check(kernel)


@pytest.mark.simulated
def test_flash_4_gets_the_arguments_of_its_package():
    def sizes(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal):
        return cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, 0.0, causal

    def forward(q, k, v, *, return_lse, softmax_scale, window_size_left=None, window_size_right=None, **named):
        assert return_lse
        options = {"scale": softmax_scale, "window_size_left": window_size_left}
        return aten._flash_attention_forward(q, k, v, *sizes(**named), False, **options)

    def backward(q, k, v, out, grad, lse, *, softmax_scale, window_size_left=None, window_size_right=None, **named):
        options = {"scale": softmax_scale, "window_size_left": window_size_left}
        return aten._flash_attention_backward(grad, q, k, v, out, lse, *sizes(**named), lse, lse, **options)

    package = mock.Mock(_flash_attn_fwd=forward, _flash_attn_bwd=backward)
    with mock.patch("longspan.attention.cuda.import_module", return_value=package):
        assert passes_self_check(Flash4Kernel())


@pytest.mark.cuda
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [FlashKernel, EfficientKernel])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("block_size", [16384, 33])  # 33 leaves blocks of a single query and a single key
def test_self_check_passes_on_the_gpu(kind, dtype, block_size):
    kernel = kind()
    kernel.block_size = block_size
    if not kernel.accepts(*(torch.empty(64, count, 128, device="cuda", dtype=dtype) for count in (28, 4, 4))):
        pytest.skip(f"this GPU has no {kernel.name} kernel for {dtype}")
    assert first_correct([kernel], Heads(torch.device("cuda", 0), dtype, 28, 4, 128)).kernel is kernel
