"""PyTorch's three fused CUDA kernels: the CPU's numbers, under the rules that their source sets for the arguments."""

from itertools import pairwise

from tests.simulated_gpu.card import card, on_device, on_host, torch
from tests.simulated_gpu.ops import aten, kernels

FLOPS_PER_MILLISECOND = 350e9  # of FlashAttention


def can_use_flash(params):
    q = params.query
    return card.capability >= (8, 0) and q.dtype in card.fused_dtypes and q.shape[-1] <= 256


def can_use_cudnn(params):
    return can_use_flash(params) and params.query.shape[-1] % 8 == 0 and params.key.shape[2] > 1


def can_use_efficient(params):
    return params.query.shape[-1] * params.query.itemsize % 16 == 0


def flash(q, k, v, edges_q, edges_k, most_q, most_k, dropout, causal, _, *, scale=None, window_size_left=None, **__):
    """[rows, tokens, heads, dim], or with edges [tokens, heads, dim]."""
    _launch("flash", q, k, v, dropout=dropout)
    out, lse = torch.empty(q.shape, dtype=q.dtype), torch.empty(*q.shape[:-3], q.shape[-2], q.shape[-3])
    for rows, keys, place in _documents(q, k, edges_q, edges_k, most_q, most_k):
        heads = _heads_first(q[rows], k[keys], v[keys])
        found, lse[place] = _forward(*heads, causal, scale, window_size_left)
        out[rows] = found[0].transpose(0, 1)
    return *_results(q, out, lse), *_unused(q, 3)


def flash_backward(grad, q, k, v, out, lse, edges_q, edges_k, most_q, most_k, dropout, causal, *_, **named):
    _launch("flash backward", q, k, v, grad, out, dropout=dropout)
    assert lse.is_cuda and lse.dtype == torch.float32 and lse.is_contiguous()
    dq, dk, dv = (torch.zeros(x.shape, dtype=x.dtype) for x in (q, k, v))
    for rows, keys, place in _documents(q, k, edges_q, edges_k, most_q, most_k):
        heads = _heads_first(grad[rows], q[rows], k[keys], v[keys], out[rows])
        found = _backward(*heads, on_host(lse)[place][None], causal, named.get("scale"), named.get("window_size_left"))
        dq[rows], dk[keys], dv[keys] = (x[0].transpose(0, 1) for x in found)
    return _results(q, dq, dk, dv)


def cudnn(q, k, v, bias, wants_lse, dropout=0.0, causal=False, _=False, *, scale=None):
    """[rows, heads, tokens, dim], as for the efficient kernel."""
    _launch("cudnn", q, k, v, dropout=dropout)
    _plan("forward", causal, q, k, v)
    assert bias is None and wants_lse
    out, lse = _forward(*_wide(q, k, v), causal, scale)
    results = _results(q, out.to(q.dtype), lse.unsqueeze(-1).contiguous())
    return *results, *_unused(q, 2), q.shape[2], k.shape[2], *_unused(q, 3)


def cudnn_backward(grad, q, k, v, out, lse, _, __, bias, ___, ____, most_q, most_k, dropout, causal, *, scale=None):
    _launch("cudnn backward", q, k, v, grad, out, dropout=dropout)
    _plan("backward", causal, q, k, v)
    assert bias is None and (most_q, most_k) == (q.shape[2], k.shape[2]) and grad.stride() == out.stride()
    assert lse.shape == (*q.shape[:3], 1) and lse.is_contiguous()
    found = _backward(*_wide(grad, q, k, v, out, lse[..., 0]), causal, scale)
    return _results(q, *(x.to(q.dtype) for x in found))


def efficient(q, k, v, bias, wants_lse, dropout=0.0, causal=False, *, scale=None):
    _launch("efficient", q, k, v, dropout=dropout)
    assert q.shape[1] == k.shape[1] and bias is None and (not causal or q.shape[2] == k.shape[2])
    out, lse = _forward(*_wide(q, k, v), causal, scale)
    lse = torch.nn.functional.pad(lse, (0, -q.shape[2] % 32), value=torch.inf).contiguous()
    return *_results(q, out.to(q.dtype), lse), *[torch.zeros((), dtype=torch.int64)] * 2


def efficient_backward(grad, q, k, v, bias, out, lse, _, __, dropout, ___, causal=False, *, scale=None):
    _launch("efficient backward", q, k, v, grad, out, dropout=dropout)
    assert bias is None and lse.shape[2] == q.shape[2] + -q.shape[2] % 32 and lse.is_contiguous()
    assert out.transpose(1, 2).is_contiguous()
    found = _backward(*_wide(grad, q, k, v, out, lse[..., : q.shape[2]]), causal, scale)
    return *_results(q, *(x.to(q.dtype) for x in found)), q.new_empty(0)


def _launch(name, q, k, *others, dropout):
    assert all(x.device == q.device and x.dtype == q.dtype and x.stride(-1) == 1 for x in (q, k, *others))
    assert not dropout
    if not name.startswith("efficient"):
        assert card.capability >= (8, 0), f"{name} needs Ampere or later"
        assert q.dtype in card.fused_dtypes and q.shape[-1] % 8 == 0 and q.shape[-1] <= 256
    keys = k.shape[-3] if name.startswith("flash") else k.shape[2]
    speed = card.cudnn_speed if name.startswith("cudnn") else 1 if name.startswith("flash") else 0.5
    card.calls[name] += 1
    card.milliseconds += (10 if "backward" in name else 4) * q.numel() * keys / FLOPS_PER_MILLISECOND / speed


def _plan(direction, causal, q, k, v):
    """cuDNN builds one for each new combination of shapes and strides."""
    assert min(q.shape[2], k.shape[2]) > 1 and (not causal or q.shape[2] == k.shape[2])
    card.plans.add((direction, q.shape[1], q.shape[2], k.shape[2], causal, q.stride(), k.stride(), v.stride()))


def _documents(q, k, edges_q, edges_k, most_q, most_k):
    """Where each one's queries, keys and LSE are."""
    if edges_q is None:
        assert (most_q, most_k) == (q.shape[1], k.shape[1])
        return [(row, row, row) for row in range(len(q))]
    found = []
    for edges, tokens, most in ((edges_q, len(q), most_q), (edges_k, len(k), most_k)):
        assert edges.is_cuda and edges.dtype == torch.int32
        found.append([slice(*pair) for pair in pairwise(on_host(edges).tolist())])
        assert found[-1][-1].stop == tokens and most == max(each.stop - each.start for each in found[-1])
    return [(rows, keys, (slice(None), rows)) for rows, keys in zip(*found, strict=True)]


def _mask(q, k, causal, window):
    """A causal mask ends at the last key, and a window counts the keys to the left. None if the CPU op needs none."""
    has_window = window is not None and window >= 0
    if not has_window and (not causal or q.shape[2] == k.shape[2]):
        return None
    behind = torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None] - torch.arange(k.shape[2])
    hidden = (behind < 0) & causal
    if has_window:
        hidden |= behind > window
    return torch.zeros(hidden.shape).masked_fill(hidden, -torch.inf)


def _forward(q, k, v, causal, scale, window=None):
    mask = _mask(q, k, causal, window)
    op = aten._scaled_dot_product_flash_attention_for_cpu
    return op(q, k, v, 0.0, causal and mask is None, attn_mask=mask, scale=scale)


def _backward(grad, q, k, v, out, lse, causal, scale, window=None):
    mask = _mask(q, k, causal, window)
    op = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return op(grad, q, k, v, out, lse, 0.0, causal and mask is None, attn_mask=mask, scale=scale)


def _wide(*tensors):
    return [on_host(x).float() for x in tensors]


def _heads_first(*tensors):
    return [x.transpose(0, 1)[None] for x in _wide(*tensors)]


def _results(like, *tensors):
    return tuple(on_device(x, like.device) for x in tensors)


def _unused(like, count):
    return [like.new_empty(0, dtype=torch.int64) for _ in range(count)]


def install():
    kernels.impl("_flash_attention_forward", flash, "CUDA")
    kernels.impl("_flash_attention_backward", flash_backward, "CUDA")
    kernels.impl("_scaled_dot_product_cudnn_attention", cudnn, "CUDA")
    kernels.impl("_scaled_dot_product_cudnn_attention_backward", cudnn_backward, "CUDA")
    kernels.impl("_scaled_dot_product_efficient_attention", efficient, "CUDA")
    kernels.impl("_scaled_dot_product_efficient_attention_backward", efficient_backward, "CUDA")
    torch.backends.cuda.can_use_flash_attention = can_use_flash
    torch.backends.cuda.can_use_cudnn_attention = can_use_cudnn
    torch.backends.cuda.can_use_efficient_attention = can_use_efficient
