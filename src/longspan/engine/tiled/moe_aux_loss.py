"""The balance loss of a mixture of experts, which is defined over all tokens and layers of a call together.

It is experts x Σ (share of choices) x (mean probability). The forward pass adds up both. The choices have no gradient,
so in the backward pass each router's probabilities simply have known weights.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from longspan.deprecated.aliases import keep_old_names
from longspan.engine.hf.structure import decoder_of, layers_of, text_config
from longspan.engine.tiled.side_tensors import Pass, SideTensors
from longspan.engine.tiled.stream import Tile
from longspan.errors import Refused
from longspan.parallel.ranks import Ranks


def routers_of(model: PreTrainedModel) -> tuple[type[nn.Module], int]:
    """The class of the routers, and which of their results is the logits."""
    found: Any = (getattr(decoder_of(model), "_can_record_outputs", None) or {}).get("router_logits")
    config, kind = text_config(model), getattr(found, "target_class", None)
    has_loss = all(hasattr(config, name) for name in ("router_aux_loss_coef", "num_experts_per_tok"))
    if not (
        has_loss and kind and kind is not nn.Linear and any(isinstance(x, kind) for x in layers_of(model).modules())
    ):
        raise Refused(
            f"This {config.model_type} model has no balance loss in transformers. "
            "Leave out router_aux_loss_coef and output_router_logits."
        )
    return kind, found.index


class MoeAuxLoss:
    def __init__(self, model: PreTrainedModel, ranks: Ranks, weight: float) -> None:
        """`ranks` share the call's tokens. `weight` multiplies the model's own coefficient."""
        config = text_config(model)
        self._kind, self._index = routers_of(model)
        self._top, self._ranks = config.num_experts_per_tok, ranks
        self.coefficient = weight * getattr(model, "router_aux_loss_coef", config.router_aux_loss_coef)
        self._sums: Any = 0  # [choices and probabilities, experts]
        self.scale: Any = None  # the gradient of the balance loss, once the backward pass has begun
        self.value: Any = None

    @contextmanager
    def watching(self, layer: nn.Module, tile: Tile, side: SideTensors) -> Iterator[None]:
        def hook(_: nn.Module, __: Any, output: Any) -> None:
            logits = output[self._index] if isinstance(output, tuple) else output
            probabilities = logits.flatten(0, -2).softmax(-1)
            probabilities = probabilities if tile.real is None else probabilities[tile.real]
            if side.kind is Pass.FORWARD:
                self._add(probabilities.detach())
            if torch.is_grad_enabled():
                side.late_roots.append((probabilities.float().sum(0), self._gradient))

        with ExitStack() as hooks:
            for router in (x for x in layer.modules() if isinstance(x, self._kind)):
                hooks.enter_context(router.register_forward_hook(hook))
            yield

    def finish(self) -> Tensor:
        """The balance loss, after the last layer's forward pass."""
        choices, probabilities = self._ranks.sum(self._sums)
        routed = choices.sum() / self._top
        self._weights = choices * (len(choices) / routed**2)
        self.value = (self._weights @ probabilities).float()
        return self.value

    def _gradient(self) -> Tensor:
        return (self._weights * self.scale).float()

    def _add(self, probabilities: Tensor) -> None:
        chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(self._top).indices, 1)
        self._sums = self._sums + torch.stack([x.sum(0, dtype=torch.float64) for x in (chosen, probabilities)])


keep_old_names(__name__)
