"""Indexed sparse attention: a layer's **indexer** scores all earlier keys cheaply, and selects a budget of them.

The model's own indexer runs on a few queries at a time, so that its scores stay small. It is handed the keys of the
tokens before them as if it were generating. No gradient passes through a selection, in the stock model either.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from transformers import PreTrainedConfig

from longspan.utils.errors import Refused

_SHORT = 1024  # a piece with fewer keys is joined with the next, so that generation does not leave one for each token


class IndexState(NamedTuple):
    """What an indexer knows of a document so far. States that go on from one share its pieces."""

    path: tuple[range, ...] = ()  # the tokens' numbers in the stream
    pieces: tuple[Tensor, ...] = ()  # of the keys, each [1, keys, dim]
    tail: Tensor | None = None  # where a key stands for a group of tokens: those of the group that is not yet full


class _HasKeys(Exception):
    """Ends a call whose selection nobody wants."""


def is_indexed(config: PreTrainedConfig) -> bool:
    return "indexed_attention" in (getattr(config, "layer_types", None) or ())


def bytes_per_token(indexer: nn.Module, itemsize: int) -> float:
    """On the device while its layer runs: the keys in pieces, joined and in fp32, and each token's number and count."""
    width = getattr(indexer, "index_head_dim", None) or getattr(indexer, "head_dim", 0)
    return width * (2 * itemsize + 4) / getattr(indexer, "compress_ratio", 1) + 16


def indexer_of(layer: nn.Module) -> nn.Module | None:
    return next((module for name, module in layer.named_modules() if name.rpartition(".")[2] == "indexer"), None)


def map_tokens(change: Callable[[Tensor], Tensor], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A call's `arguments`, with `change` made to those that are [1, tokens, ...]."""
    shape = arguments["hidden_states"].shape[:2]
    return tree_map(lambda x: change(x) if isinstance(x, Tensor) and x.shape[:2] == shape else x, dict(arguments))


class IndexerCall:
    """One call of the indexer by its layer, with the arguments of all of a tile's tokens."""

    def __init__(
        self, indexer: nn.Module, forward: Callable[..., Tensor], arguments: Mapping[str, Any], start: int
    ) -> None:
        """`forward` is the indexer's own, and `start` the number of the first token."""
        self._forward, self._arguments, self._start = forward, arguments, start
        self._device = arguments["hidden_states"].device
        self._heads = getattr(indexer, "index_n_heads", None) or getattr(indexer, "n_heads", 1)
        self._group = getattr(indexer, "compress_ratio", 1)

    def select(
        self, run: range, wanted: Sequence[range], state: IndexState, workspace: int
    ) -> tuple[list[Tensor], IndexState]:
        """The selections of those tokens of `run` that are `wanted`, in blocks, and the state after it.

        `run` goes on from `state`. The scores of a block have at most `workspace` elements, or are of one query.
        """
        depth = sum(map(len, state.path))
        path = _extended(state.path, run)
        pieces = [torch.arange(x.start, x.stop, dtype=torch.int32, device=self._device) for x in path]
        numbers = torch.cat([*pieces, pieces[0].new_full([1], -1)])  # an unused place picks the last
        counts = torch.arange(len(numbers), device=self._device).unsqueeze(0)  # transformers' mask for an indexer
        cache, selections = _KeyCache(state, self._group, depth + len(run)), []
        size = max(1, workspace // (self._heads * -(-len(numbers) // self._group)))
        for block, is_wanted in _blocks(run, wanted, size):
            mask, cache.is_wanted = counts[:, : depth + block.stop - run.start + 1], is_wanted
            with torch.no_grad(), suppress(_HasKeys):
                places = self._forward(**self._arguments_of(block) | {"attention_mask": mask, "cache": cache})
                selections.append(numbers[places[0]])
        return selections, cache.state(path)

    def _arguments_of(self, block: range) -> dict[str, Any]:
        return map_tokens(lambda x: x[:, block.start - self._start : block.stop - self._start], self._arguments)


def _extended(path: tuple[range, ...], run: range) -> tuple[range, ...]:
    if path and path[-1].stop == run.start:
        return *path[:-1], range(path[-1].start, run.stop)
    return *path, run


def _blocks(run: range, wanted: Sequence[range], size: int) -> Iterator[tuple[range, bool]]:
    edges = {edge for each in wanted for edge in (each.start, each.stop) if edge in run}
    for start, stop in pairwise(sorted({run.start, *edges, run.stop})):
        if any(start in each for each in wanted):
            yield from ((range(left, min(left + size, stop)), True) for left in range(start, stop, size))
        else:
            yield range(start, stop), False


class _KeyCache:
    """As much of transformers' cache as an indexer uses, for one run of tokens."""

    def __init__(self, before: IndexState, group: int, length: int) -> None:
        """`length` is the document's, in tokens, at the end of the run."""
        self._before, self._group, self._length = before, group, length
        self._tail = before.tail
        self._keys: Tensor | None = None
        self.is_wanted = True

    def get_compression_tail(self, _: int) -> Tensor | None:
        return self._tail

    def update_compressed_states(
        self,
        new: Tensor,
        _: int,
        counts: Tensor,
        tokens: int,
        group_size: int = 1,
        tail: Tensor | None = None,
        **__: Any,
    ) -> Tensor:
        """All keys so far. The last of the `new` ones is dropped if its group is not full."""
        if group_size != self._group:
            raise Refused(f"Its indexer pools {group_size} tokens for a key, and does not say so in compress_ratio.")
        if self._keys is None:
            old = self._before.pieces
            room = self._length // group_size - sum(x.shape[1] for x in old)
            self._keys = torch.cat([*old, new.new_empty(1, room, new.shape[2])], 1)
        seen = counts.shape[1] - 1
        start, stop = (seen - tokens) // group_size, seen // group_size
        self._keys[:, start:stop], self._tail = new[:, : stop - start], tail
        if not self.is_wanted:
            raise _HasKeys
        return self._keys[:, :stop]

    def state(self, path: tuple[range, ...]) -> IndexState:
        if self._keys is None:
            raise Refused("Its indexer does not put its keys in the cache, so they cannot be carried between tiles.")
        kept = self._before.pieces
        if kept and kept[-1].shape[1] < _SHORT:
            kept = kept[:-1]
        return IndexState(path, (*kept, self._keys[:, sum(x.shape[1] for x in kept) :].clone()), self._tail)
