"""The share of attention's arithmetic that is in round blocks, counted as the engine cuts rows for Qwen2.5-7B."""

import random
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from longspan.attention.blockwise import NO_IMAGES, Page, _blocks, _Shape
from longspan.attention.cuda import CudnnKernel, FlashKernel
from longspan.attention.kernel import Runs
from longspan.attention.round import RoundShapes
from longspan.engine.tiled.stream import cut_tiles, make_stream
from longspan.parallel.grid import choose_grid

HEADS, LEAST_SHARE = 28, 0.9
LONG = [[length] for length in range(16384, 32769, 7)]


class Counting(RoundShapes):
    """As on a card where cuDNN wins every race. Work is in pairs of a query and a key that it sees."""

    def __init__(self) -> None:
        super().__init__(CudnnKernel(), FlashKernel())
        self.work: Counter[str] = Counter()

    @property
    def shapes(self) -> int:
        return len(self._chosen)

    def _try(self, *_: Any) -> bool:
        return True

    def count(self, q: Tensor, k: Tensor, shape: _Shape | Runs) -> None:
        def pairs(queries: int, keys: int) -> int:
            return queries * keys if shape is _Shape.FULL else queries * (queries + 1) // 2

        if isinstance(shape, Runs):
            self.work["rest"] += sum(pairs(b - a, 0) for a, b in zip(shape.queries, shape.queries[1:], strict=False))
        elif size := self._round_size("forward", q, k, shape is _Shape.DIAGONAL, 1.0):
            self.work["round"] += pairs(len(q), len(k))
            self.work["padding"] += pairs(size, len(k)) - pairs(len(q), len(k))
        else:
            self.work["rest"] += pairs(len(q), len(k))


def count_row(kernel: Counting, documents: Sequence[int], ranks: int, tile_size: int) -> tuple[float, float]:
    """The round blocks' share of all ranks' work, and what padding adds to that work."""
    positions = torch.cat([torch.arange(length) for length in documents]).unsqueeze(0)
    stream, grid = make_stream(positions, None, positions), choose_grid("auto", ranks, HEADS).grid
    tokens = torch.empty(len(stream) + ranks, 1, 1)
    kernel.work.clear()
    for rank in range(0, ranks, grid.ulysses):  # a team's members differ only in their heads
        for tile in cut_tiles(stream, tile_size, tokens.device, grid, rank):
            for _, rows, keys, shape in _blocks([Page(0, tokens, tokens)], tile.spans, kernel, None, {}, NO_IMAGES):
                kernel.count(tokens[rows], tokens[keys], shape)
    useful = kernel.work["round"] + kernel.work["rest"]
    assert 0 <= useful - sum(length * (length + 1) // 2 for length in documents) < ranks**2  # the filler's
    return kernel.work["round"] / useful, kernel.work["padding"] / useful


def blocks() -> Iterator[str]:
    rng = random.Random(0)
    short = [[length] for length in range(4096, 8193, 7)]
    packed = [[rng.randint(1000, 12000) for _ in range(5)] for _ in range(300)]
    cases = [("16K to 32K", LONG, ranks, tile) for ranks in (1, 8) for tile in (4096, 16384)]
    cases += [("4K to 8K", short, 1, 4096), ("packed, 5 of 1K to 12K", packed, 1, 4096)]
    yield "| Rows | Ranks | Tile | Round, mean | Round, least | Padding, mean | Shapes |\n|---|--:|--:|--:|--:|--:|--:|"
    for name, rows, ranks, tile in cases:
        kernel = Counting()
        shares, padding = zip(*(count_row(kernel, row, ranks, tile) for row in rows), strict=True)
        figures = statistics.fmean(shares), min(shares), statistics.fmean(padding)
        yield f"| {name} | {ranks} | {tile:,} | {' | '.join(f'{x:.1%}' for x in figures)} | {kernel.shapes} |"
        if rows is LONG and min(shares) < LEAST_SHARE:
            yield f"Missed target: at least {LEAST_SHARE:.0%} in round blocks"
