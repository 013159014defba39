"""The features of a prompt's images and videos. The tower runs only as far as the next run of tokens needs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from longspan.engine.generation.cached_attention import TokenRun
from longspan.engine.hf.structure import layers_of
from longspan.engine.hf.vision import TileVisuals
from longspan.engine.offload.store import Store
from longspan.engine.vision.features import Features, Key
from longspan.engine.vision.layout import VisualLayout
from longspan.parallel.ranks import Ranks


class PromptFeatures:
    def __init__(
        self,
        model: PreTrainedModel,
        layout: VisualLayout,
        runs: Sequence[TokenRun],
        ranks: Ranks,
        store: Store,
        device: torch.device,
    ) -> None:
        whole = [(torch.arange(run.start, run.stop, device="cpu"), run.sharing.size) for run in runs]
        slices = [tokens.chunk(ways) if ways > 1 else [tokens] * ranks.size for tokens, ways in whole]
        self._features = Features(model, layout, slices, ranks, store, device)
        self._model, self._store, self._done = model, store, 0
        self._numbers = {run.start: number for number, run in enumerate(runs)}

    @contextmanager
    def shown_in(self, run: TokenRun) -> Iterator[tuple[Tensor, TileVisuals]]:
        """Yield this rank's positions and features for one pass of `run` through all layers."""
        features, tile = self._features, self._numbers[run.start]

        def take(key: Key, _: bool) -> Tensor:
            return self._store.take(key)

        def add(depth: int, _: Any, __: Any, output: Tensor) -> Tensor:
            return features.after_layer(depth, tile, output, take)

        while self._done < features.rounds_until[tile]:
            with features.running():
                features.compute(features.rounds[self._done])
            self._done += 1
        with ExitStack() as hooks:
            for depth, layer in enumerate(layers_of(self._model)[: max(features.levels - 1, 0)]):
                hooks.enter_context(layer.register_forward_hook(partial(add, depth), prepend=True))
            yield features.positions(tile), features.of_tile(tile, take)

    def close(self) -> None:
        """Drop the features that no run has taken, as when a prompt is cancelled."""
        for key in self._features.all_keys():
            if key in self._store:
                self._store.drop(key)
