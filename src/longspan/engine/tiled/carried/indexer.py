"""One indexer across its layer's tiles. It runs in the forward pass alone: its selections wait in the store."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from longspan.engine.hf.indexer import IndexerCall, IndexState, map_tokens
from longspan.engine.tiled.context import CallContext
from longspan.engine.tiled.side_tensors import Pass, SideTensors
from longspan.parallel.exchange import whole_tile


class TiledIndexer:
    """Every rank keeps all keys, and selects for its own slice."""

    def __init__(self, context: CallContext, module: nn.Module, depth: int) -> None:
        self._context, self.module, self._depth = context, module, depth
        self._states: dict[int, IndexState] = {}  # by how many tokens of the stream are before them

    def run(
        self, forward: Callable[..., Tensor], index: int, side: SideTensors, attends: bool, /, **arguments: Any
    ) -> Tensor:
        """The selection of this rank's slice of tile `index`, [1, slice, budget], if the layer `attends` with it.

        Otherwise it is run only for its keys and values, and gets an empty one.
        """
        found = self._select(forward, index, attends, arguments) if side.kind is Pass.FORWARD else None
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
