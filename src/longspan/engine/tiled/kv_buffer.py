"""One layer's keys and values (K/V), and their gradients, held in pages. A page covers consecutive tokens.

The current tile's page is on the device. Usually one page holds the whole stream. With `stream_kv`, earlier pages wait
in the store and are fetched in turn. A layer with a short sliding window has one page per tile, and keeps only the
pages that a later tile can still see.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from longspan.attention.blockwise import Page, ancestors_seen
from longspan.attention.kernel import sum_dtype
from longspan.engine.offload.store import Store
from longspan.engine.settings import PAGE
from longspan.engine.tiled.stream import Tile

_VALUES, _GRADIENTS = ("k", "v"), ("dk", "dv")


class KVBuffer:
    """A layer's K/V for the whole stream, in pages of equal size. No tile crosses the end of a page.

    Tiles are appended first to last, and backpropagated last to first.
    """

    def __init__(self, length: int, size: int | None, store: Store) -> None:
        self._length, self._size, self._store = length, size or length, store
        self._start = 0  # the first token of the page that is on the device
        self._here: dict[str, Tensor] = {}

    def append(self, tile: Tile, k: Tensor, v: Tensor, heads: slice, total: int) -> None:
        """Add the tile's K/V for `heads`, out of `total` heads. A tile's heads may come in several calls, in order."""
        if tile.start % self._size == 0 and heads.start == 0:
            for name in list(self._here):
                self._store.put((name, self._start), self._here.pop(name), often=True)
            self._start, tokens = tile.start, min(self._size, self._length - tile.start)
            self._here = _new_page(tokens, total, like=k)
        self._here["k"][self._rows(tile), heads] = k
        self._here["v"][self._rows(tile), heads] = v

    def to_rebuild(self, tiles: Sequence[Tile], index: int, built: int) -> range:
        """The tiles whose K/V must be rebuilt before tile `index` is backpropagated. Tiles from `built` on are done."""
        return range(built)

    def seen_by(self, tile: Tile, earliest: int, gradients: bool = False) -> Iterator[Page]:
        """Yield the tile's own page, then earlier pages, latest first, back to the page with the `earliest` key."""
        store = self._store
        names = _VALUES + _GRADIENTS if gradients else _VALUES
        self._turn_to(tile, gradients)
        starts = range(self._start, earliest // self._size * self._size - 1, -self._size)
        for start in store.ahead(starts, lambda start: [(name, start) for name in names]):
            if start == self._start:
                yield Page(start, **self._here)
                continue
            page = {name: store.peek((name, start)) for name in _VALUES}
            if gradients:
                page = _with_gradients(page | self._take(start, _GRADIENTS))
            yield Page(start, **page)
            if gradients:
                for name in _GRADIENTS:
                    store.put((name, start), page.pop(name), often=True)

    def gradients(self, tile: Tile, heads: slice) -> list[Tensor]:
        """The tile's dK and dV for `heads`, which are complete once it and all later tiles have added to them."""
        self._turn_to(tile, gradients=True)
        return [self._here[name][self._rows(tile), heads].to(self._here["k"].dtype, copy=True) for name in _GRADIENTS]

    def discard(self) -> None:
        """Free all pages, at the end of a pass.

        The backward pass rebuilds them. If only the MLP trains it never reads them, so some may still be in the store.
        """
        for key in itertools.product(_VALUES + _GRADIENTS, range(0, self._start, self._size)):
            if key in self._store:
                self._store.drop(key)
        self._start, self._here = 0, {}

    def _turn_to(self, tile: Tile, gradients: bool) -> None:
        while tile.start < self._start:
            self._start -= self._size
            self._here.clear()
            self._here = self._take(self._start, _VALUES + _GRADIENTS)
        if gradients:
            self._here = _with_gradients(self._here)

    def _rows(self, tile: Tile) -> slice:
        return slice(tile.start - self._start, tile.stop - self._start)

    def _take(self, start: int, names: tuple[str, ...]) -> dict[str, Tensor]:
        return {name: self._store.take((name, start)) for name in names if (name, start) in self._store}


class WindowKVBuffer:
    """Like `KVBuffer`, for a layer that sees at most `reach` tokens back. Backward appends tiles last to first."""

    def __init__(self, reach: int, tiles: Sequence[Tile] = ()) -> None:
        self._reach = reach
        self._pages: dict[int, dict[str, Tensor]] = {}
        # A page of a shared prefix is kept until the last tile that attends to it. This maps the page's first token to
        # that tile's first token.
        self._last_reader = {
            tiles[seen].start: tile.start for tile in tiles for seen in self._before_forks(tiles, tile)
        }
        self._tiles = tiles

    @property
    def is_small(self) -> bool:
        """Whether this buffer holds only a few pages at a time. If not, use a `KVBuffer`, which can be offloaded."""
        change = Counter(self._last_reader.keys())
        change.subtract(self._last_reader.values())
        held = itertools.accumulate(change[tile.start] * self._tiles[0].stop for tile in self._tiles)
        return self._reach <= PAGE and max(held, default=0) <= 4 * PAGE

    def append(self, tile: Tile, k: Tensor, v: Tensor, heads: slice, total: int) -> None:
        for start, page in list(self._pages.items()):
            if start + len(page["k"]) <= tile.start + 1 - self._reach and self._last_reader.get(start, -1) < tile.start:
                del self._pages[start]
        if k.shape[1] == total:
            self._pages[tile.start] = {"k": k.contiguous(), "v": v.contiguous()}
            return
        if heads.start == 0:
            self._pages[tile.start] = _new_page(len(k), total, like=k)
        self._pages[tile.start]["k"][:, heads] = k
        self._pages[tile.start]["v"][:, heads] = v

    def to_rebuild(self, tiles: Sequence[Tile], index: int, built: int) -> list[int]:
        earliest = max(0, tiles[index].start + 1 - self._reach) // tiles[0].stop
        seen = {*range(earliest, index + 1), *self._before_forks(tiles, tiles[index])}
        return sorted((each for each in seen if tiles[each].start not in self._pages), reverse=True)

    def seen_by(self, tile: Tile, earliest: int, gradients: bool = False) -> Iterator[Page]:
        for start in sorted(self._pages, reverse=True):
            if earliest < start + len(self._pages[start]["k"]) and start <= tile.start:
                if gradients:
                    self._pages[start] = _with_gradients(self._pages[start])
                yield Page(start, **self._pages[start])

    def gradients(self, tile: Tile, heads: slice) -> list[Tensor]:
        page = self._pages[tile.start] = _with_gradients(self._pages[tile.start])
        if heads.stop == page["k"].shape[1]:  # heads are asked for in order, so these are the last
            del self._pages[tile.start]
        return [page[name][:, heads].to(page["k"].dtype) for name in _GRADIENTS]

    def discard(self) -> None:
        self._pages.clear()

    def _before_forks(self, tiles: Sequence[Tile], tile: Tile) -> set[int]:
        """The indices of the tiles that hold the shared-prefix tokens which `tile` attends to."""
        size = tiles[0].stop
        seen = (keys for span in tile.documents for keys in ancestors_seen(span, tile.ancestors, self._reach))
        return {index for keys in seen for index in range(keys[0] // size, keys[-1] // size + 1)}


def _new_page(tokens: int, heads: int, like: Tensor) -> dict[str, Tensor]:
    return {name: like.new_empty(tokens, heads, like.shape[2]) for name in _VALUES}


def _with_gradients(page: dict[str, Tensor]) -> dict[str, Tensor]:
    if "dk" in page:
        return page
    return page | {f"d{name}": torch.zeros_like(x, dtype=sum_dtype(x.dtype)) for name, x in page.items()}
