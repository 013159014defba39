"""The balance loss of a mixture of experts, which is defined over all tokens and layers of a call together.

It is experts x Σ (share of choices) x (mean probability). The forward pass adds up both. The choices have no gradient,
so in the backward pass each router's probabilities simply have known weights.

With shared prefixes a call may hold several batches, and a token counts once for each row that has it. The stream is
then cut into stretches whose tokens count alike, and the sums are kept for each stretch.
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
    def __init__(self, model: PreTrainedModel, ranks: Ranks, batches: Sequence[BalanceBatch], grid: Grid) -> None:
        """`ranks` share the call's tokens."""
        self._routers = routers_of(model)
        self._top, self._ranks, self._grid = text_config(model).num_experts_per_tok, ranks, grid
        self._shares = torch.tensor([batch.share for batch in batches], dtype=torch.float64, device="cpu")
        self._edges, self._counts = _stretches(batches)
        self._sums: Any = None  # [stretches, choices and probabilities, experts]
        self.scale: Any = None  # the gradient of the balance loss, once the backward pass has begun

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
        """The balance loss, after the last layer's forward pass: the batches' mean, by their shares."""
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
    """Each router's logits for this rank's slices, by the tile's first token, and later their gradients."""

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
    """`note` is given a router and its logits, [tokens, experts]."""

    def hook(router: nn.Module, _: Any, output: Any) -> None:
        note(router, (output[index] if isinstance(output, tuple) else output).flatten(0, -2))

    with ExitStack() as hooks:
        for router in (x for x in layer.modules() if isinstance(x, kind)):
            hooks.enter_context(router.register_forward_hook(hook))
        yield


def _stretches(batches: Sequence[BalanceBatch]) -> tuple[Tensor, Tensor]:
    """Where each but the first begins, and for each batch how often it counts each one's tokens."""
    edges = sorted({edge for batch in batches for piece in batch.pieces for edge in (piece.start, piece.stop)})
    numbers = {edge: number for number, edge in enumerate(edges)}
    counts = torch.zeros(len(batches), len(edges), dtype=torch.float64, device="cpu")
    for row, batch in zip(counts, batches, strict=True):
        for piece in batch.pieces:
            row[numbers[piece.start] : numbers[piece.stop]] += 1
    return torch.tensor(edges[1:], device="cpu"), counts
