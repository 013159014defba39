"""The Triton kernels behind `sparse_fused.py`, which explains the method. Importing this file needs Triton.

`q`, `grad`, `out` and `dq` are contiguous [queries, heads, DIM], and `lse` and `expected` are contiguous
[queries, heads]. GROUP query heads share a K/V head. WIDTH is DIM rounded up to a power of two.
"""

from typing import TypeAlias

import triton
import triton.language as tl

Pointer: TypeAlias = tl.tensor
Number: TypeAlias = tl.tensor  # or a block of numbers


# Triton compiles a kernel again whenever an integer's divisibility by 16 changes, unless it is listed like this.
@triton.jit(do_not_specialize=["budget", "first", "keys", "length"])
def mark_pairs(
    selection: Pointer, masks: Pointer, budget: Number, first: Number, keys: Number, length: Number,
    BY_KEY: tl.constexpr, MEMBERS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Set a bit in `masks` for each key that one query selected, among the `keys` keys from `first` on."""
    query, slots = tl.program_id(0).to(tl.int64), tl.program_id(1) * STEP + tl.arange(0, STEP)
    key = tl.load(selection + query * budget + slots, slots < budget, other=-1).to(tl.int64) - first
    if BY_KEY:
        member, partner = key, query + tl.zeros_like(key)
    else:
        member, partner = query + tl.zeros_like(key), key
    bits = tl.full([STEP], 1, tl.int64) << (member & (MEMBERS - 1))
    tl.atomic_or(masks + member // MEMBERS * length + partner, bits, (key >= 0) & (key < keys), sem="relaxed")


@triton.jit(do_not_specialize=["length"])
def list_partners(masks: Pointer, partners: Pointer, counts: Pointer, length: Number, STEP: tl.constexpr) -> None:
    """List the places at which one block's `masks` are not zero, in ascending order."""
    block, count = tl.program_id(0), 0
    for left in range(0, length, STEP):
        places = left + tl.arange(0, STEP)
        is_used = (tl.load(masks + block * length + places, places < length, other=0) != 0).to(tl.int32)
        tl.store(partners + block * length + count + tl.cumsum(is_used, 0) - 1, places, is_used != 0)
        count += tl.sum(is_used, 0)
    tl.store(counts + block, count)


@triton.jit(do_not_specialize=["length", "queries", "heads"])
def attend_by_query(
    q: Pointer, k: Pointer, v: Pointer, out: Pointer, lse: Pointer,
    masks: Pointer, partners: Pointer, counts: Pointer, length: Number, queries: Number, heads: Number, scale: Number,
    k_token: Number, k_head: Number, v_token: Number, v_head: Number,
    GROUP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    MEMBERS: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Merge a block of queries' attention to its keys into `out` and `lse`, with an online softmax."""
    block = tl.program_id(0)
    count = tl.load(counts + block)
    if count > 0:
        kv_head, member, rows, is_row = _query_rows(queries, heads, GROUP, MEMBERS, ROWS)
        own = _load(q, rows * DIM, is_row, DIM, WIDTH)
        # The keys that were merged before count as one key, whose score is their LSE.
        total, top = _load(out, rows * DIM, is_row, DIM, WIDTH), tl.load(lse + rows, is_row, other=0)
        weight = tl.full([ROWS], 1, tl.float32)
        for left in range(0, count, STEP):
            key, is_key, mask = _partners(masks, partners, block * length, left + tl.arange(0, STEP), count)
            keys = _load(k + kv_head * k_head, key * k_token, is_key, DIM, WIDTH)
            values = _load(v + kv_head * v_head, key * v_token, is_key, DIM, WIDTH)
            sees = (mask[None, :] >> member[:, None]) & 1 != 0
            scores = tl.where(sees, _dot(own, tl.trans(keys)) * scale, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
            total = total * fade[:, None] + _dot(weights, values)
            top, weight = new_top, weight * fade + tl.sum(weights, 1)
        _store(out, rows * DIM, is_row, total / weight[:, None], DIM, WIDTH)
        tl.store(lse + rows, top + tl.log(weight), is_row)


@triton.jit(do_not_specialize=["length", "queries", "heads"])
def add_query_gradients(
    q: Pointer, k: Pointer, v: Pointer, grad: Pointer, lse: Pointer, expected: Pointer, dq: Pointer,
    masks: Pointer, partners: Pointer, counts: Pointer, length: Number, queries: Number, heads: Number, scale: Number,
    k_token: Number, k_head: Number, v_token: Number, v_head: Number,
    GROUP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    MEMBERS: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Add to `dq` for a block of queries. `expected` is the dot product of the output and its gradient."""
    block = tl.program_id(0)
    count = tl.load(counts + block)
    if count > 0:
        kv_head, member, rows, is_row = _query_rows(queries, heads, GROUP, MEMBERS, ROWS)
        own, grads = _load(q, rows * DIM, is_row, DIM, WIDTH), _load(grad, rows * DIM, is_row, DIM, WIDTH)
        own_lse, own_expected = tl.load(lse + rows, is_row, other=0), tl.load(expected + rows, is_row, other=0)
        total = _load(dq, rows * DIM, is_row, DIM, WIDTH)
        for left in range(0, count, STEP):
            key, is_key, mask = _partners(masks, partners, block * length, left + tl.arange(0, STEP), count)
            keys = _load(k + kv_head * k_head, key * k_token, is_key, DIM, WIDTH)
            values = _load(v + kv_head * v_head, key * v_token, is_key, DIM, WIDTH)
            sees = (mask[None, :] >> member[:, None]) & 1 != 0
            weights = tl.exp(tl.where(sees, _dot(own, tl.trans(keys)) * scale - own_lse[:, None], float("-inf")))
            total += _dot(weights * (_dot(grads, tl.trans(values)) - own_expected[:, None]) * scale, keys)
        _store(dq, rows * DIM, is_row, total, DIM, WIDTH)


@triton.jit(do_not_specialize=["length", "keys", "heads"])
def add_key_gradients(
    q: Pointer, k: Pointer, v: Pointer, grad: Pointer, lse: Pointer, expected: Pointer, dk: Pointer, dv: Pointer,
    masks: Pointer, partners: Pointer, counts: Pointer, length: Number, keys: Number, heads: Number, scale: Number,
    k_token: Number, k_head: Number, v_token: Number, v_head: Number,
    dk_token: Number, dk_head: Number, dv_token: Number, dv_head: Number,
    GROUP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, MEMBERS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Add to `dk` and `dv` for a block of keys, from the queries that selected any of them."""
    block, kv_head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    count = tl.load(counts + block)
    if count > 0:
        member = tl.arange(0, MEMBERS).to(tl.int64)
        key = block * MEMBERS + member
        own = _load(k + kv_head * k_head, key * k_token, key < keys, DIM, WIDTH)
        values = _load(v + kv_head * v_head, key * v_token, key < keys, DIM, WIDTH)
        key_total = _load(dk + kv_head * dk_head, key * dk_token, key < keys, DIM, WIDTH)
        value_total = _load(dv + kv_head * dv_head, key * dv_token, key < keys, DIM, WIDTH)
        for left in range(0, count * GROUP, STEP):
            places = left + tl.arange(0, STEP)  # each query takes one place for each head of the group
            query, is_row, mask = _partners(masks, partners, block * length, places // GROUP, count)
            rows = query * heads + kv_head * GROUP + places % GROUP
            queries, grads = _load(q, rows * DIM, is_row, DIM, WIDTH), _load(grad, rows * DIM, is_row, DIM, WIDTH)
            # A key that no query sees may not be written yet, and hold NaN. So both of its products are masked.
            sees = (mask[None, :] >> member[:, None]) & 1 != 0
            scores = _dot(own, tl.trans(queries)) * scale - tl.load(lse + rows, is_row, other=0)[None, :]
            weights = tl.exp(tl.where(sees, scores, float("-inf")))
            surprise = _dot(values, tl.trans(grads)) - tl.load(expected + rows, is_row, other=0)[None, :]
            value_total += _dot(weights, grads)
            key_total += _dot(tl.where(sees, weights * surprise * scale, 0), queries)
        _store(dk + kv_head * dk_head, key * dk_token, key < keys, key_total, DIM, WIDTH)
        _store(dv + kv_head * dv_head, key * dv_token, key < keys, value_total, DIM, WIDTH)


@triton.jit
def _query_rows(
    queries: Number, heads: Number, GROUP: tl.constexpr, MEMBERS: tl.constexpr, ROWS: tl.constexpr
) -> tuple:
    """Return this program's K/V head, and for each of its rows: the query's bit, the row in `q`, and whether it exists.

    A program has ROWS // MEMBERS heads of each query. A group with more heads is divided among several programs.
    """
    EACH: tl.constexpr = ROWS // MEMBERS
    PARTS: tl.constexpr = (GROUP + EACH - 1) // EACH
    kv_head, member = (tl.program_id(1) // PARTS).to(tl.int64), (tl.arange(0, ROWS) // EACH).to(tl.int64)
    query, head = tl.program_id(0) * MEMBERS + member, tl.program_id(1) % PARTS * EACH + tl.arange(0, ROWS) % EACH
    return kv_head, member, query * heads + kv_head * GROUP + head, (query < queries) & (head < GROUP)


@triton.jit
def _partners(masks: Pointer, partners: Pointer, start: Number, places: Number, count: Number) -> tuple:
    """Return the partners at `places` in a block's list, whether each exists, and their masks."""
    partner = tl.load(partners + start + places, places < count, other=0)
    return partner.to(tl.int64), places < count, tl.load(masks + start + partner, places < count, other=0)


@triton.jit
def _load(x: Pointer, starts: Number, exists: Number, DIM: tl.constexpr, WIDTH: tl.constexpr) -> Number:
    channels = tl.arange(0, WIDTH)[None, :]
    return tl.load(x + starts[:, None] + channels, exists[:, None] & (channels < DIM), other=0)


@triton.jit
def _store(x: Pointer, starts: Number, exists: Number, rows: Number, DIM: tl.constexpr, WIDTH: tl.constexpr) -> None:
    channels = tl.arange(0, WIDTH)[None, :]
    tl.store(x + starts[:, None] + channels, rows, exists[:, None] & (channels < DIM))


@triton.jit
def _dot(left: Number, right: Number) -> Number:
    """Return the product in fp32. `left` is first rounded to the dtype of `right`, as in eager attention."""
    return tl.dot(left.to(right.dtype), right, input_precision="ieee")
