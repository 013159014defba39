"""Ops that do on CUDA what the CPU's kernels cannot. `device.cpp` runs all others as they are."""

import sys
import types
from functools import partial

from tests.simulated_gpu.card import card, generator, on_device, on_host, torch

aten = torch.ops.aten
kernels = torch.library.Library("aten", "IMPL")
quantisers = torch.library.Library("bitsandbytes", "IMPL")


def softmax(op, x, dim, half_to_float):
    return on_device(op(on_host(x).float() if half_to_float else on_host(x), dim, False), x.device)


def softmax_backward(op, grad, output, dim, dtype):
    return on_device(op(on_host(grad), on_host(output), dim, grad.dtype).to(dtype), grad.device)


def histc(x, *limits):
    """Only CUDA counts integers."""
    return on_device(torch.histc(on_host(x).double(), *limits).to(x.dtype), x.device)


def dropout(x, p, train):
    """From the device's generator."""
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p if train else 1)
    return x * mask * (1 / (1 - p) if train and p < 1 else 1), mask


def grouped_mm(a, b, offs=None, *others):
    """Only Hopper has a kernel for it, in bf16. Elsewhere PyTorch reads the offsets, and loops."""
    if card.capability[0] != 9 or a.dtype != torch.bfloat16:
        card.wait()
    return on_device(
        aten._grouped_mm(on_host(a), on_host(b), offs if offs is None else on_host(offs), *others), a.device
    )


def silu_backward(grad, x):
    """CUDA has one kernel for it. A device that has none gets a formula with five tensors of that size."""
    return on_device(aten.silu_backward(on_host(grad), on_host(x)), x.device)


def quantiser(name, x, *others):
    """bitsandbytes' plain kernel, on the host: its CUDA kernel allocates nothing but its results."""
    given = (on_host(each) if isinstance(each, torch.Tensor) else each for each in (x, *others))
    found = getattr(torch.ops.bitsandbytes, name).default._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *given)
    return torch.utils._pytree.tree_map(lambda each: on_device(each, x.device), found)


def install():
    torch.ops.simulated_gpu.set_generator(generator)
    for name in ("_softmax", "_log_softmax"):
        kernels.impl(name, partial(softmax, getattr(aten, name)), "CUDA")
        backward = f"{name}_backward_data"
        kernels.impl(backward, partial(softmax_backward, getattr(aten, backward)), "CUDA")
    kernels.impl("_grouped_mm", grouped_mm, "CUDA")
    kernels.impl("histc", histc, "CUDA")
    kernels.impl("native_dropout", dropout, "CUDA")
    kernels.impl("silu_backward", silu_backward, "CUDA")
    for name in ("quantize_4bit", "dequantize_4bit", "quantize_blockwise", "dequantize_blockwise"):
        quantisers.impl(name, partial(quantiser, name), "CUDA")
    torch.Tensor.record_stream = lambda *_: None

    embedding = torch.embedding

    def dense_on_the_card(weight, ids, padding, by_frequency, sparse):
        """The card has no sparse tensors."""
        return embedding(weight, ids, padding, by_frequency, sparse and not weight.is_cuda)

    torch.embedding = dense_on_the_card
    # Without its CUDA kernels, bitsandbytes uses its plain PyTorch ones.
    sys.modules["bitsandbytes.backends.cuda.ops"] = types.ModuleType("bitsandbytes.backends.cuda.ops")
