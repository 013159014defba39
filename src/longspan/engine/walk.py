"""What the stages of one call of the model share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from longspan.engine.ends import Arguments
from longspan.engine.parked import Arrivals
from longspan.engine.progress import Progress
from longspan.engine.replay import Autocast
from longspan.engine.settings import Settings
from longspan.engine.store import Store
from longspan.engine.stream import Tile
from longspan.engine.units import Units
from longspan.parallel.exchange import Exchange
from longspan.parallel.ranks import Ranks


@dataclass
class Walk:
    """The store's keys are:

    ("hidden", layer, tile)                      that layer's input; one past the last layer, the loss's input
    ("out" or "lse", layer, tile)                attention's results, when the settings keep them
    ("gradient", tile)                           of the hidden states, at the layer that backward has reached
    ("k", "v", "dk" or "dv", first token)        a page of the present layer's, when they are streamed
    """

    model: PreTrainedModel
    device: torch.device
    settings: Settings
    loss_chunk: int  # tokens whose logits exist at once
    tiles: list[Tile]
    store: Store
    arrivals: Arrivals
    exchange: Exchange
    summing: Ranks  # over which the loss and the gradients are summed
    autocast: Autocast
    progress: Progress
    arguments: list[list[Arguments]] = field(default_factory=list)  # by tile, then by layer
    owed: dict[int, Tensor] = field(default_factory=dict)  # by tile, a factor that its stored gradient still lacks
    units: Units = field(init=False)

    def __post_init__(self) -> None:
        self.units = Units(self.model, list(self.layers))

    @property
    def layers(self) -> nn.ModuleList:
        return self.model.base_model.layers[: self.model.config.num_hidden_layers]

    def outer_parameters(self) -> list[nn.Parameter]:
        """Those of the model's two ends: embeddings, final norm, head, and adapters on them."""
        inner = {id(parameter) for parameter in self.layers.parameters()}
        return [parameter for parameter in self.model.parameters() if id(parameter) not in inner]

    def take_gradient(self, index: int) -> Tensor:
        gradient = self.store.take(("gradient", index))
        return gradient.mul_(self.owed.pop(index)) if index in self.owed else gradient

    def new_link(self) -> Tensor:
        return torch.zeros((), device=self.device)

    @contextmanager
    def running(self) -> Iterator[None]:
        """For each stage. A traceback keeps the walk alive, and whoever catches an error needs the memory back."""
        try:
            with self.units.hidden():
                yield
        except BaseException:
            self.store.clear()
            self.arrivals.clear()
            raise
