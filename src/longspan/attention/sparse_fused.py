"""Sparse attention on fused kernels, which read the selected keys where they lie and never make the CPU wait.

One query is too little work for a GPU's matrix units, so neighbouring queries form a **block**. Its **partners** are
the keys that any of its members selected. A program reads each partner once, scores it against the whole block, and
masks the pairs that were not selected. So it reads no more keys than the queries would separately, and multiplies no
more than dense attention would. The gradients of keys and values are computed the other way round: neighbouring keys
form a block, and its partners are queries. No two programs add to the same number, so results repeat bit for bit.
"""

import math
from collections.abc import Iterator
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longspan.attention.blockwise import Page
from longspan.attention.sparse import Queries, SparseKernel

WIDEST = 256  # channels in a head. Wider heads do not fit in shared memory
_PAIRS = 2**24  # the most pairs of a block and a possible partner in one launch
LISTS_BYTES = 12 * _PAIRS  # the most memory that `Partners` takes
_ROWS = 64  # in a block of queries, each head of each query is a row
_LISTED = 1024  # entries that a program marks or lists at a time


def block_sizes(group: int) -> tuple[int, int]:
    """Return the members of a block of queries and of a block of keys, if `group` query heads share a K/V head.

    A larger block reads less and wastes more arithmetic. Query heads that share keys do the same as further members.
    """
    return max(1, _ROWS // _power_of_two(group)), _ROWS if group < 4 else _ROWS // 2


class Partners(NamedTuple):
    masks: Tensor  # [blocks, length] int64: bit i is set if member i of the block is paired with this key or query
    partners: Tensor  # [blocks, length]: each row begins with the places at which `masks` is not zero
    counts: Tensor  # [blocks]: how many those are
    length: int


class FusedSparseKernel(SparseKernel):
    def add_page(self, queries: Queries, page: Page, out: Tensor) -> None:
        self._by_query("attend_by_query", queries, page, out, queries.lse)

    def add_page_gradients(self, queries: Queries, page: Page, grad: Tensor, expected: Tensor, dq: Tensor) -> None:
        (q, selection, scale, _), given = queries, (grad, queries.lse, expected)
        self._by_query("add_query_gradients", queries, page, *given, dq)
        members = block_sizes(q.shape[1] // page.k.shape[1])[1]
        for part in _parts(page, _PAIRS // len(q) * members):
            self.launch(
                "add_key_gradients", (math.ceil(len(part.k) / members), page.k.shape[1]), q, part.k, part.v, *given,
                part.dk, part.dv, *self._partners(selection, part, members, by_key=True), len(part.k), q.shape[1],
                scale, *_strides(*part[1:]), MEMBERS=members, **_constants(q, page, members),
            )  # fmt: skip

    def launch(self, name: str, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        with torch.cuda.device(arguments[0].get_device()):  # Triton launches on the current device
            getattr(import_module("longspan.attention.sparse_triton"), name)[grid](*arguments, **constants)

    def _by_query(self, name: str, queries: Queries, page: Page, *tensors: Tensor) -> None:
        (q, selection, scale, _), kv_heads = queries, page.k.shape[1]
        members = block_sizes(group := q.shape[1] // kv_heads)[0]
        grid = math.ceil(len(q) / members), kv_heads * math.ceil(group * members / _ROWS)
        for part in _parts(page, _PAIRS // grid[0]):
            self.launch(
                name, grid, q, part.k, part.v, *tensors, *self._partners(selection, part, members, by_key=False),
                *q.shape[:2], scale, *_strides(part.k, part.v), MEMBERS=members, ROWS=_ROWS,
                **_constants(q, page, _ROWS),
            )  # fmt: skip

    def _partners(self, selection: Tensor, page: Page, members: int, by_key: bool) -> Partners:
        """Find the partners in `page` of each block of `members` queries, or with `by_key` those of its keys."""
        (queries, budget), keys = selection.shape, len(page.k)
        grouped, length = (keys, queries) if by_key else (queries, keys)
        masks = selection.new_zeros(math.ceil(grouped / members), length, dtype=torch.int64)
        partners, counts = (masks.new_empty(shape, dtype=torch.int32) for shape in (masks.shape, len(masks)))
        self.launch(
            "mark_pairs", (queries, math.ceil(budget / _LISTED)), selection, masks, budget, page.start, keys,
            length, BY_KEY=by_key, MEMBERS=members, STEP=_LISTED,
        )  # fmt: skip
        self.launch("list_partners", (len(masks),), masks, partners, counts, length, STEP=_LISTED)
        return Partners(masks, partners, counts, length)


def _constants(q: Tensor, page: Page, rows: int) -> dict[str, int]:
    """Return the settings of a program that holds `rows` rows. They fit a consumer card's 99 KiB of shared memory."""
    width = max(16, _power_of_two(q.shape[2]))
    sizes = {"GROUP": q.shape[1] // page.k.shape[1], "DIM": q.shape[2], "WIDTH": width}
    return sizes | {"STEP": 16 if rows * width > 8192 else 32, "num_warps": 8 if width > 128 else 4, "num_stages": 2}


def _parts(page: Page, size: int) -> Iterator[Page]:
    for left in range(0, len(page.k), size):
        yield Page(page.start + left, *(x[left : left + size] for x in page[1:] if x is not None))


def _strides(*tensors: Any) -> list[int]:
    assert all(x.stride(2) == 1 for x in tensors)
    return [stride for x in tensors for stride in x.stride()[:2]]


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
