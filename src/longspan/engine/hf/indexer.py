"""Run the indexer of sparse attention: the module that cheaply scores all earlier keys and selects the best ones.

The model's own indexer runs on a few queries at a time, so that its score matrix stays small. It gets the earlier
tokens' keys through a cache, as in generation. No gradient flows through the selection, just as in the stock model.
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

# A piece with fewer keys than this is merged with the next. Otherwise generation would leave one piece per token.
_SHORT = 1024


class IndexState(NamedTuple):
    """An indexer's cached keys for a document so far. States that continue from this one share its tensors."""

    path: tuple[range, ...] = ()  # the document's tokens, as indices into the token stream
    pieces: tuple[Tensor, ...] = ()  # the cached keys, in pieces of [1, keys, dim]
    tail: Tensor | None = None  # if each key pools a group of tokens: the tokens of the last, incomplete group


class _HasKeys(Exception):
    """Raised to stop the indexer once it has cached its keys, when its selection is not needed."""


def is_indexed(config: PreTrainedConfig) -> bool:
    return "indexed_attention" in (getattr(config, "layer_types", None) or ())


def key_budget(config: PreTrainedConfig) -> int:
    """How many keys sparse attention selects for a query."""
    return getattr(config, "indexer_budget", None) or getattr(config, "index_topk", 0)


def bytes_per_token(indexer: nn.Module, itemsize: int) -> float:
    """Return the device memory per token that `indexer` needs while its layer runs.

    That is three copies of the keys (in pieces, concatenated, and in fp32), and each token's index and count.
    """
    width = getattr(indexer, "index_head_dim", None) or getattr(indexer, "head_dim", 0)
    return width * (2 * itemsize + 4) / getattr(indexer, "compress_ratio", 1) + 16


def indexer_of(layer: nn.Module) -> nn.Module | None:
    return next((module for name, module in layer.named_modules() if name.rpartition(".")[2] == "indexer"), None)


def map_tokens(change: Callable[[Tensor], Tensor], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return `arguments` with `change` applied to every tensor of shape [1, tokens, ...]."""
    shape = arguments["hidden_states"].shape[:2]
    return tree_map(lambda x: change(x) if isinstance(x, Tensor) and x.shape[:2] == shape else x, dict(arguments))


class IndexerCall:
    """A layer's call of its indexer for a whole tile, which `select` runs a few queries at a time."""

    def __init__(
        self, indexer: nn.Module, forward: Callable[..., Tensor], arguments: Mapping[str, Any], start: int
    ) -> None:
        """`forward` is the indexer's stock method. `start` is the index of the call's first token in the stream."""
        self._forward, self._arguments, self._start = forward, arguments, start
        self._device = arguments["hidden_states"].device
        self._heads = getattr(indexer, "index_n_heads", None) or getattr(indexer, "n_heads", 1)
        self._group = getattr(indexer, "compress_ratio", 1)

    def select(
        self, run: range, wanted: Sequence[range], state: IndexState, workspace: int
    ) -> tuple[list[Tensor], IndexState]:
        """Run the indexer on the tokens in `run`, continuing from `state`.

        Return the selected keys for the `wanted` tokens, as one tensor per group of queries, and the state after `run`.
        Each group is small enough that its scores have at most `workspace` elements, but has at least one query.
        """
        depth = sum(map(len, state.path))
        path = _extended(state.path, run)
        pieces = [torch.arange(x.start, x.stop, dtype=torch.int32, device=self._device) for x in path]
        numbers = torch.cat([*pieces, pieces[0].new_full([1], -1)])  # an unused slot (-1) then maps to -1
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
    """Implements the part of transformers' cache interface that an indexer uses, for one run of tokens."""

    def __init__(self, before: IndexState, group: int, length: int) -> None:
        """`length` is the number of tokens that the document will have at the end of this run."""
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
        """Append the `new` keys and return all keys so far. A last key whose token group is incomplete is left out."""
        if group_size != self._group:
            raise Refused(f"The model's indexer pools {group_size} tokens per key, but its compress_ratio differs.")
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
            raise Refused("The model's indexer does not cache its keys, so they cannot be carried between tiles.")
        kept = self._before.pieces
        if kept and kept[-1].shape[1] < _SHORT:
            kept = kept[:-1]
        return IndexState(path, (*kept, self._keys[:, sum(x.shape[1] for x in kept) :].clone()), self._tail)
