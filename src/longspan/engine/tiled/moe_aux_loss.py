"""The load-balancing loss of a mixture of experts, which is defined over all tokens and layers of a call together.

    loss = number of experts x sum over experts of (how often it is chosen per token) x (its mean probability)

The forward pass adds up the choices and the probabilities. The choices have no gradient, so in the backward pass the
loss is just a weighted sum of the routers' probabilities, with known weights.

With shared prefixes a call may hold several batches, and a shared token counts once for each row that has it. So the
stream is cut into **stretches**, runs of tokens that belong to the same rows, and the sums are kept per stretch.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from longspan.engine.hf.structure import decoder_of, layers_of, text_config
from longspan.engine.tiled.side_tensors import Pass, SideTensors
from longspan.engine.tiled.stream import BalanceBatch, Tile, slice_numbers
from longspan.parallel.grid import Grid
from longspan.parallel.ranks import Ranks
from longspan.utils.devices import upload
from longspan.utils.errors import Refused


def routers_of(model: PreTrainedModel) -> tuple[type[nn.Module], int]:
    """Return the class of the model's MoE routers, and the index of the logits in a router's output."""
    found: Any = (getattr(decoder_of(model), "_can_record_outputs", None) or {}).get("router_logits")
    config, kind = text_config(model), getattr(found, "target_class", None)
    has_loss = all(hasattr(config, name) for name in ("router_aux_loss_coef", "num_experts_per_tok"))
    if not (
        has_loss and kind and kind is not nn.Linear and any(isinstance(x, kind) for x in layers_of(model).modules())
    ):
        raise Refused(
            f"This {config.model_type} model has no load-balancing loss in transformers. "
            "Leave out router_aux_loss_coef and output_router_logits."
        )
    return kind, found.index


class MoeAuxLoss:
    def __init__(self, model: PreTrainedModel, ranks: Ranks, batches: Sequence[BalanceBatch], grid: Grid) -> None:
        """`ranks` are the sequence-parallel ranks, among which the call's tokens are divided."""
        self._routers = routers_of(model)
        self._top, self._ranks, self._grid = text_config(model).num_experts_per_tok, ranks, grid
        self._shares = torch.tensor([batch.share for batch in batches], dtype=torch.float64, device="cpu")
        self._edges, self._counts = _stretches(batches)
        self._sums: Any = None  # [stretches, choices and probabilities, experts]
        self.scale: Any = None  # the gradient of the load-balancing loss, once the backward pass has begun

    @contextmanager
    def watching(self, layer: nn.Module, tile: Tile, side: SideTensors) -> Iterator[None]:
        numbers = slice_numbers(tile.start, tile.stop, self._grid, self._ranks.rank)
        stretches = upload(torch.bucketize(numbers, self._edges, right=True), tile.places.device)
        stretches = stretches if tile.real is None else stretches[tile.real]

        def note(_: nn.Module, logits: Tensor) -> None:
            probabilities = logits.softmax(-1)
            probabilities = probabilities if tile.real is None else probabilities[tile.real]
            if side.kind is Pass.FORWARD:
                self._add(probabilities.detach(), stretches)
            if torch.is_grad_enabled():
                side.late_roots.append((probabilities.float(), lambda: (self._weights * self.scale).float()[stretches]))

        with _watching_routers(layer, *self._routers, note):
            yield

    def finish(self) -> Tensor:
        """Return the load-balancing loss, averaged over the batches by their shares. Call it after the last layer."""
        sums = self._ranks.sum(self._sums)
        counts, shares = upload(self._counts, sums.device), upload(self._shares, sums.device)
        choices, probabilities = counts @ sums[:, 0], counts @ sums[:, 1]  # [batches, experts]
        routed = choices.sum(1) / self._top
        weights = choices * (shares * choices.shape[1] / routed**2).unsqueeze(1)
        self._weights = counts.t() @ weights
        return (weights * probabilities).sum().float()

    def _add(self, probabilities: Tensor, stretches: Tensor) -> None:
        chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(self._top).indices, 1)
        both = torch.stack([chosen, probabilities], 1).double()
        if self._sums is None:
            self._sums = both.new_zeros(self._counts.shape[1], *both.shape[1:])
        self._sums.index_add_(0, stretches, both)


class RouterLogits:
    """Records each MoE router's logits on this rank, and later their gradients, keyed by the tile's first token."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._routers = routers_of(model)
        self.logits: dict[nn.Module, dict[int, Tensor]] = {}
        self.gradients: dict[nn.Module, dict[int, Tensor]] = {}

    @contextmanager
    def watching(self, layer: nn.Module, tile: Tile, side: SideTensors) -> Iterator[None]:
        def note(router: nn.Module, logits: Tensor) -> None:
            def gradient() -> Tensor:
                return self.gradients[router].pop(tile.start) if router in self.gradients else torch.zeros_like(logits)

            if side.kind is Pass.FORWARD:
                self.logits.setdefault(router, {})[tile.start] = logits.detach()
            if torch.is_grad_enabled():
                side.late_roots.append((logits, gradient))

        with _watching_routers(layer, *self._routers, note):
            yield


@contextmanager
def _watching_routers(
    layer: nn.Module, kind: type[nn.Module], index: int, note: Callable[[nn.Module, Tensor], None]
) -> Iterator[None]:
    """Call `note(router, logits)` whenever a router in `layer` runs. The logits are [tokens, experts]."""

    def hook(router: nn.Module, _: Any, output: Any) -> None:
        note(router, (output[index] if isinstance(output, tuple) else output).flatten(0, -2))

    with ExitStack() as hooks:
        for router in (x for x in layer.modules() if isinstance(x, kind)):
            hooks.enter_context(router.register_forward_hook(hook))
        yield


def _stretches(batches: Sequence[BalanceBatch]) -> tuple[Tensor, Tensor]:
    """Return where each stretch after the first begins, and [batches, stretches] counts of the rows that have it."""
    edges = sorted({edge for batch in batches for piece in batch.pieces for edge in (piece.start, piece.stop)})
    numbers = {edge: number for number, edge in enumerate(edges)}
    counts = torch.zeros(len(batches), len(edges), dtype=torch.float64, device="cpu")
    for row, batch in zip(counts, batches, strict=True):
        for piece in batch.pieces:
            row[numbers[piece.start] : numbers[piece.stop]] += 1
    return torch.tensor(edges[1:], device="cpu"), counts
