"""The Triton kernels behind `routes.py`, which explains slots. Importing this file needs Triton.

Slot `s` reads row `s // FAN` of its input. FAN is 1 if the input has a row for each slot, and otherwise the number of
experts that each token chooses. All tensors but the weights are contiguous.
"""

from typing import TypeAlias

import triton
import triton.language as tl

Pointer: TypeAlias = tl.tensor
Number: TypeAlias = tl.tensor  # or a block of numbers


@triton.jit(do_not_specialize=["experts"])
def multiply_slots(
    x: Pointer, weight: Pointer, out: Pointer, order: Pointer, edges: Pointer, experts: Number,
    per_expert: Number, per_input: Number, per_output: Number, scale: Number,
    ADDS: tl.constexpr, FAN: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, MOST_EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Compute BLOCK columns of `out` for up to BLOCK slots of one expert. With ADDS, add to what is there.

    Only the GPU knows how many slots each expert has. So there are programs for the most blocks that any routing could
    need, and each finds its own expert. Neighbouring programs share an expert, whose weights then stay in the cache.
    """
    ACROSS: tl.constexpr = (OUTPUTS + BLOCK - 1) // BLOCK
    block, columns = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * BLOCK + tl.arange(0, BLOCK)
    each = tl.arange(0, MOST_EXPERTS)
    counts = tl.load(edges + each + 1, each < experts, other=0) - tl.load(edges + each, each < experts, other=0)
    blocks = tl.cdiv(counts, BLOCK)
    is_before = tl.cumsum(blocks, 0) <= block
    expert = tl.sum(is_before.to(tl.int32), 0)
    if expert < experts:
        first = tl.load(edges + expert) + (block - tl.sum(tl.where(is_before, blocks, 0), 0)) * BLOCK
        is_slot = first + tl.arange(0, BLOCK) < tl.load(edges + expert + 1)
        slots = tl.load(order + first + tl.arange(0, BLOCK), is_slot, other=0)
        rows = x + (slots // FAN * INPUTS)[:, None]
        matrix = weight + expert.to(tl.int64) * per_expert + columns[None, :] * per_output
        total, is_column = tl.zeros([BLOCK, BLOCK], tl.float32), columns[None, :] < OUTPUTS
        for left in range(0, INPUTS, STEP):
            inner = left + tl.arange(0, STEP)
            given = tl.load(rows + inner[None, :], is_slot[:, None] & (inner[None, :] < INPUTS), other=0)
            part = tl.load(matrix + inner[:, None] * per_input, (inner[:, None] < INPUTS) & is_column, other=0)
            total = tl.dot(given, part, total, input_precision="ieee")
        places, total = out + slots[:, None] * OUTPUTS + columns[None, :], total * scale
        if ADDS:
            total += tl.load(places, is_slot[:, None] & is_column, other=0)
        tl.store(places, total.to(out.dtype.element_ty), is_slot[:, None] & is_column)


@triton.jit
def sum_outer_products(
    x: Pointer, grad: Pointer, out: Pointer, order: Pointer, edges: Pointer,
    per_expert: Number, per_input: Number, per_output: Number,
    FAN: tl.constexpr, GRAD_FAN: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Compute a square of one expert's weight gradient: the sum over its slots of `x` times `grad`."""
    inputs, outputs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    expert, is_input, is_output = tl.program_id(2), inputs < INPUTS, outputs < OUTPUTS
    total, stop = tl.zeros([BLOCK, BLOCK], tl.float32), tl.load(edges + expert + 1)
    for first in range(tl.load(edges + expert), stop, STEP):
        is_slot = first + tl.arange(0, STEP) < stop
        slots = tl.load(order + first + tl.arange(0, STEP), is_slot, other=0)[:, None]
        given = tl.load(x + slots // FAN * INPUTS + inputs[None, :], is_slot[:, None] & is_input[None, :], other=0)
        grads = tl.load(
            grad + slots // GRAD_FAN * OUTPUTS + outputs[None, :], is_slot[:, None] & is_output[None, :], other=0
        )
        total = tl.dot(tl.trans(given), grads, total, input_precision="ieee")
    places = out + expert.to(tl.int64) * per_expert + inputs[:, None] * per_input + outputs[None, :] * per_output
    tl.store(places, total.to(out.dtype.element_ty), is_input[:, None] & is_output[None, :])
