"""A stand-in for flash-linear-attention, where that is installed: the delta rule, token by token, on the host.

The kernels' own code is tested under Triton's interpreter, which is too slow for whole commands.
"""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec

from tests.simulated_gpu.card import card, on_host, torch

NAMES = {
    "gated_delta_rule": ("chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"),
    "kda": ("chunk_kda", "fused_recurrent_kda"),
}


def recurrence(q, k, v, g, beta, state):
    """In fp32. A test may replace it with a faulty one."""
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q * q.shape[-1] ** -0.5, k))
    decays, outputs = g.exp().reshape(*v.shape[:3], -1, 1), []
    for query, key, value, decay, strength in zip(*(x.unbind(1) for x in (q, k, v, decays, beta)), strict=True):
        state = state * decay
        surprise = (value - (key[..., None] * state).sum(-2)) * strength[..., None]
        state = state + key[..., None] * surprise[..., None, :]
        outputs.append((query[..., None] * state).sum(-2))
    return torch.stack(outputs, 1), state


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *inputs):
        ctx.save_for_backward(*inputs)
        output, state = recurrence(*map(_read, inputs))
        return _written(output, inputs[2]), _written(state, inputs[5])

    @staticmethod
    def backward(ctx, *grads):
        inputs = [_read(x).requires_grad_() for x in ctx.saved_tensors]
        with torch.enable_grad():
            found = torch.autograd.grad(recurrence(*inputs), inputs, list(map(_read, grads)))
        return tuple(_written(x, like) for x, like in zip(found, ctx.saved_tensors, strict=True))


def _read(x):
    return on_host(x.detach()).to(torch.float32, copy=True)


def _written(x, like):
    result = torch.empty(x.shape, dtype=like.dtype, device=like.device)
    on_host(result).copy_(x)
    return result


def _function(name):
    def rule(q, k, v, g, beta, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False):
        assert q.device == torch.device("cuda", torch.cuda.current_device()), "Triton launches on the current device"
        assert use_qk_l2norm_in_kernel and q.dtype == k.dtype == v.dtype
        assert name.startswith("chunk") or not (torch.is_grad_enabled() and v.requires_grad), "it has no backward pass"
        card.calls[name] += 1
        if initial_state is None:
            initial_state = torch.zeros(len(v), v.shape[2], k.shape[3], v.shape[3], device=v.device)
        output, state = Kernel.apply(q, k, v, g, beta, initial_state)
        return output, state if output_final_state else None

    return rule


def install():
    if not find_spec("fla"):
        return
    for path in ("fla", "fla.ops", *(f"fla.ops.{module}" for module in NAMES)):
        parent, _, name = path.rpartition(".")
        sys.modules[path] = module = module_from_spec(ModuleSpec(path, None, is_package=True))
        vars(module).update({x: _function(x) for x in NAMES.get(name, ())}, __version__="0.6.2")
        if parent:
            setattr(sys.modules[parent], name, module)
