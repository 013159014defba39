"""The CUDA calls: for real where there is a GPU, and on fake CUDA tensors and simulated ops everywhere."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.functional import pad
from torch.utils._python_dispatch import TorchDispatchMode

from longspan.attention.cuda import CudnnKernel, EfficientKernel, FlashKernel, _params
from longspan.attention.select import Heads, first_correct

aten = torch.ops.aten
KERNELS = [FlashKernel, CudnnKernel, EfficientKernel]


@pytest.mark.parametrize("kind", KERNELS)
@pytest.mark.parametrize(("queries", "keys", "causal"), [(50, 50, True), (50, 300, False), (64, 7, False)])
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


class SimulatedCuda(TorchDispatchMode):
    """Answers the CUDA ops with the CPU op's numbers, by argument name, under the layout rules of their source."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func._schema.name
        if "scaled_dot_product" not in name:
            return func(*args, **kwargs or {})
        given = {argument.name: argument.default_value for argument in func._schema.arguments}
        given |= dict(zip(given, args, strict=False)) | kwargs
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
