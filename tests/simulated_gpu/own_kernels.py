"""Stand-ins for longspan's Triton kernels: sparse attention and experts. `liger.launch` calls them."""

from itertools import pairwise

from tests.simulated_gpu.card import torch


def mark_pairs(given):
    keys = given.selection.long() - given.first
    queries = torch.arange(len(keys))[:, None].expand_as(keys)
    pairs = torch.stack([keys, queries] if given.BY_KEY else [queries, keys])
    members, partners = pairs[:, (keys >= 0) & (keys < given.keys)].unique(dim=1)
    given.masks.index_put_((members // given.MEMBERS, partners), 1 << members % given.MEMBERS, accumulate=True)


def list_partners(given):
    given.counts.copy_((given.masks != 0).sum(1))
    given.partners.copy_((given.masks == 0).argsort(dim=1, stable=True))


def _scored(given, by_key=False):
    """Return the pairs in the masks, their scores as [pairs, heads], and their Q, K and V as [pairs, heads, dim]."""
    blocks, partners = given.masks.nonzero().T
    at, bits = (given.masks[blocks, partners, None] >> torch.arange(given.MEMBERS) & 1).nonzero().T
    pair = blocks[at] * given.MEMBERS + bits, partners[at]
    queries, keys = pair[::-1] if by_key else pair
    q, k, v = given.q[queries].float(), *(x[keys].float().repeat_interleave(given.GROUP, 1) for x in (given.k, given.v))
    return queries, keys, (q * k).sum(-1) * given.scale, q, k, v


def attend_by_query(given):
    queries, _, scores, _, _, v = _scored(given)
    top = given.lse.scatter_reduce(0, queries[:, None].expand_as(scores), scores, "amax")
    weights, fade = (scores - top[queries]).exp(), (given.lse - top).exp()
    total = fade.index_add(0, queries, weights)
    given.out.mul_(fade[..., None]).index_add_(0, queries, weights[..., None] * v).div_(total[..., None])
    given.lse.copy_(top + total.log())


def _differentiated(given, by_key):
    """Return the pairs, and what each adds to dQ, dK and dV."""
    queries, keys, scores, q, k, v = _scored(given, by_key)
    weights, grads = (scores - given.lse[queries]).exp()[..., None], given.grad[queries].float()
    slopes = weights * ((grads * v).sum(-1) - given.expected[queries])[..., None] * given.scale
    return queries, keys, slopes * k, slopes * q, weights * grads


def add_query_gradients(given):
    queries, _, dq, _, _ = _differentiated(given, by_key=False)
    given.dq.index_add_(0, queries, dq)


def add_key_gradients(given):
    _, keys, _, *parts = _differentiated(given, by_key=True)
    for total, part in zip((given.dk, given.dv), parts, strict=True):
        total.index_add_(0, keys, part.unflatten(1, (-1, given.GROUP)).sum(2))


def _slots_by_expert(given):
    return enumerate(given.order[start:stop] for start, stop in pairwise(given.edges.tolist()))


def multiply_slots(given):
    assert given.x.is_contiguous() and given.x.dtype == given.weight.dtype
    for expert, slots in _slots_by_expert(given):
        product = given.x[slots // given.FAN].float() @ given.weight[expert].float() * given.scale
        given.out[slots] = (product + (given.out[slots] if given.ADDS else 0)).to(given.out.dtype)


def sum_outer_products(given):
    assert given.x.is_contiguous() and given.grad.is_contiguous() and given.x.dtype == given.grad.dtype
    for expert, slots in _slots_by_expert(given):
        given.out[expert] = given.x[slots // given.FAN].float().T @ given.grad[slots // given.GRAD_FAN].float()


_SPARSE = mark_pairs, list_partners, attend_by_query, add_query_gradients, add_key_gradients
KERNELS = {kernel.__name__: kernel for kernel in (*_SPARSE, multiply_slots, sum_outer_products)}
