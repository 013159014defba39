"""Triton launches. Liger's Python runs as it is, and its kernels are stood in for by plain PyTorch on the same memory.

longspan's own kernels are stood in for likewise, in `own_kernels.py`.
The kernels' own code is tested under Triton's interpreter, which is too slow for whole commands.
"""

from importlib.util import find_spec
from types import SimpleNamespace

from tests.simulated_gpu import own_kernels
from tests.simulated_gpu.card import card, on_host, torch


def _weight(given):
    """Llama's casting mode, 0, multiplies by it in the input's dtype, and Gemma's in fp32."""
    return (given.W_ptr.float() if given.casting_mode else given.W_ptr) + given.offset


def norm_forward(given):
    x = given.X_ptr.float()
    given.RSTD_ptr.copy_((x.square().mean(-1) + given.eps).rsqrt())
    normed = x * given.RSTD_ptr[:, None]
    given.Y_ptr.copy_(normed.to((weight := _weight(given)).dtype) * weight)


def norm_backward(given):
    scale = given.RSTD_ptr[:, None]
    normed, through = given.X_ptr * scale, (given.dY_ptr * _weight(given)).float()
    if given.COMPUTE_DW:
        given.dW_ptr.zero_()[0] = (given.dY_ptr * normed).sum(0)
    given.dX_ptr.copy_(scale * (through - normed * (through * normed).mean(-1, keepdim=True)))


def swiglu_forward(given):
    given.c_ptr.copy_(torch.nn.functional.silu(given.a_ptr) * given.b_ptr)


def swiglu_backward(given):
    """The gradients are written over the inputs."""
    grad, gate, up = (x.to(torch.float32, copy=True) for x in (given.dc_ptr, given.a_ptr, given.b_ptr))
    given.a_ptr.copy_(torch.ops.aten.silu_backward(grad * up, gate))
    given.b_ptr.copy_(grad * torch.nn.functional.silu(gate))


def rope(given):
    """In place, and with the first half of each table alone."""
    cos, sin = (table[:, :, None, : given.rd // 2].float() for table in (given.cos, given.sin))
    sin = -sin if given.BACKWARD_PASS else sin
    for x in (given.q_ptr, given.k_ptr):
        first, second = x[..., : given.rd].float().chunk(2, -1)
        x[..., : given.rd] = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def cross_entropy(given):
    """The gradient is written over the logits."""
    assert not (given.label_smoothing or given.HAS_SOFTCAPPING or given.RETURN_Z_LOSS)
    assert given.loss_ptr.dtype == torch.float32 and given.X_stride == given.X_ptr.stride(0)
    targets, logs = given.Y_ptr[:, None].clamp(min=0), given.X_ptr.float().log_softmax(-1)
    weights = (given.Y_ptr[:, None] != given.ignore_index) / (given.n_non_ignore if given.reduction == "mean" else 1)
    if given.HAS_WEIGHT:
        weights *= given.weight_ptr[targets]
    given.loss_ptr.copy_((-logs.gather(1, targets) * weights)[:, 0])
    if given.RETURN_PREDICTED_TOKENS:
        given.predicted_tokens_ptr.copy_(given.X_ptr.argmax(-1))
    if given.HAS_GRADIENTS:
        given.X_ptr.copy_(logs.exp().scatter_add(1, targets, -torch.ones(targets.shape)) * weights)


KERNELS = {
    "_rms_norm_forward_kernel": norm_forward,
    "_rms_norm_backward_kernel": norm_backward,
    "_block_rms_norm_forward_kernel": norm_forward,
    "_block_rms_norm_backward_kernel": norm_backward,
    "_swiglu_forward_kernel": swiglu_forward,
    "_swiglu_backward_kernel": swiglu_backward,
    "_triton_rope": rope,
    "element_mul_kernel": lambda given: given.X_ptr.mul_(given.grad_output_ptr),
    "liger_cross_entropy_kernel": cross_entropy,
    **own_kernels.KERNELS,
}


def launch(kernel, *args, grid, warmup, num_warps=None, num_stages=None, **kwargs):
    name = kernel.fn.__name__
    if name not in KERNELS:
        raise RuntimeError(f"The simulated GPU has no stand-in for the Triton kernel {name}.")
    bound = kernel.signature.bind(*args, **kwargs)
    bound.apply_defaults()
    tensors = {key: x for key, x in bound.arguments.items() if isinstance(x, torch.Tensor)}
    here = torch.device("cuda", torch.cuda.current_device())
    assert all(x.device == here for x in tensors.values()), "Triton launches on the current device"
    card.calls[name] += 1
    with torch.no_grad(), torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        KERNELS[name](SimpleNamespace(**bound.arguments | {key: on_host(x.detach()) for key, x in tensors.items()}))


def install():
    if find_spec("triton"):
        from triton.runtime.jit import JITFunction

        JITFunction.run = launch
