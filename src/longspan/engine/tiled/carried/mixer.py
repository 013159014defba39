"""Run a recurrent module (a mixer) across a layer's tiles. Its states and their gradients go through the store."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from longspan.engine.hf.mixer_heads import divide
from longspan.engine.hf.recurrence import State, mix_run, token_ids_in
from longspan.engine.tiled.context import CallContext
from longspan.engine.tiled.side_tensors import SideTensors
from longspan.parallel.exchange import own_slice, whole_tile


class TiledMixer:
    def __init__(self, context: CallContext, module: nn.Module, depth: int, number: int) -> None:
        """`number` is the index of this mixer among the mixers of layer `depth`."""
        self._context, self.module, self._key = context, module, ("state", depth, number)
        self._sharing = context.parallelism.ranks, context.parallelism.grid
        self._divided = divide(module, *self._sharing)
        self._state_names: dict[int, list[str]] = {}  # keyed by the stream index at which the state was taken

    def run(
        self,
        forward: Callable[..., Tensor],
        index: int,
        side: SideTensors,
        hidden_states: Tensor,
        *args: Any,
        **kw: Any,
    ) -> Tensor:
        """Return the mixer's output for this rank's slice of tile `index`. `forward` is its original `forward`."""
        if self._divided:
            projected = self._divided.scatter(hidden_states)
            with self._divided.narrowed():
                mixed = self._run_tile(forward, index, side, projected)
            return self._divided.gather(mixed)
        given = hidden_states, *token_ids_in(self.module, args, kw)
        whole = (whole_tile(*self._sharing, x.squeeze(0)).unsqueeze(0) for x in given)
        return own_slice(*self._sharing, self._run_tile(forward, index, side, *whole)).unsqueeze(0)

    def _run_tile(self, forward: Callable[..., Tensor], index: int, side: SideTensors, *inputs: Tensor) -> Tensor:
        """Run the mixer on each `MixerRun` of the tile in turn, and store the states that later tiles need."""
        context, states, outputs = self._context, dict[int, State](), []
        runs = context.mixer_runs[index]
        # One split, because the backward pass of each slice would fill a gradient the size of the whole tile.
        pieces = [x.split([run.stop - run.start for run in runs], 1) if len(runs) > 1 else [x] for x in inputs]
        for (_, stop, source, is_kept), *run in zip(runs, *pieces, strict=True):
            if source is not None and source not in states:
                states[source] = {name: side.read((*self._key, source, name)) for name in self._state_names[source]}
            output, after = mix_run(self.module, forward, run, {} if source is None else states[source])
            outputs.append(output)
            if stop in context.forks:
                states[stop] = after
            if is_kept:
                self._state_names[stop] = list(after)
                for name, state in after.items():
                    side.write((*self._key, stop, name), state)
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]
