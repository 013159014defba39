"""Run a sparse-attention indexer across a layer's tiles.

The indexer runs only in forward passes. The keys that it selects wait in the store for the backward pass.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from longspan.engine.hf.indexer import IndexerCall, IndexState, map_tokens
from longspan.engine.tiled.context import CallContext
from longspan.engine.tiled.side_tensors import Pass, SideTensors
from longspan.parallel.exchange import whole_tile


class TiledIndexer:
    """Every rank keeps all of the indexer's keys, but selects only for the queries of its own slice."""

    def __init__(self, context: CallContext, module: nn.Module, depth: int) -> None:
        self._context, self.module, self._depth = context, module, depth
        self._states: dict[int, IndexState] = {}  # keyed by the stream index at which the state was taken

    def run(
        self, forward: Callable[..., Tensor], index: int, side: SideTensors, attends: bool, /, **arguments: Any
    ) -> Tensor:
        """Return the keys selected for this rank's slice of tile `index`, as [1, slice, keys per query].

        If `attends` is False, the layer is being run only for its keys and values, so the selection is empty.
        """
        selects = side.kind in (Pass.FORWARD, Pass.RERUN)
        found = self._select(forward, index, attends, arguments) if selects else None
        if not attends:
            return arguments["hidden_states"].new_empty(1, 0, 0, dtype=torch.int32)
        key = "selection", self._depth, index
        selection = torch.cat(found).unsqueeze(0) if found else side.read(key)
        side.write(key, selection)
        return selection

    def _select(
        self, forward: Callable[..., Tensor], index: int, attends: bool, arguments: dict[str, Any]
    ) -> list[Tensor]:
        context, tile = self._context, self._context.tiles[index]
        ranks, grid = context.parallelism.ranks, context.parallelism.grid
        whole = map_tokens(lambda x: whole_tile(ranks, grid, x[0].detach()).unsqueeze(0), arguments)
        call, workspace = IndexerCall(self.module, forward, whole, tile.start), context.sparse_workspace
        own = grid.slice_of(ranks.rank, range(tile.start, tile.stop)) if attends else []
        selections = []
        for start, stop, source, is_kept in context.mixer_runs[index]:
            before = IndexState() if source is None else self._states[source]
            found, after = call.select(range(start, stop), own, before, workspace)
            selections += found
            if is_kept or stop in context.forks:
                self._states[stop] = after
        if tile is context.tiles[-1]:
            self._states.clear()
        return selections
