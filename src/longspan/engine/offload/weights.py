"""`offload_weights`: keep the layers' frozen weights in pinned CPU memory, and prefetch them one layer ahead.

A frozen n-gram embedding table (see `engine/tables.py`) is never moved.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from longspan.engine.offload.copy_stream import Copier, Wait
from longspan.engine.offload.packing import pack
from longspan.engine.offload.tiers import as_bytes
from longspan.engine.tables import device_parameters
from longspan.utils.swap import swapped_item


def offload_layers(layers: Sequence[nn.Module], copier: Copier) -> None:
    """Move the layers' frozen parameters to CPU memory and their other tensors to the device, one layer at a time.

    The parameter objects and their values stay the same. Calling this again handles any parameter that has been moved,
    replaced or unfrozen since.
    """
    moving = [layer for layer in layers if any(_is_offloaded(x) == x.requires_grad for x in device_parameters(layer))]
    packing = pack([x.nbytes for layer in moving for x in frozen_parameters(layer)])
    places, slabs = iter(packing.places), dict[int, Tensor]()
    for layer in moving:
        onload_layers([layer], copier.device)
        for parameter, (slab, start) in zip(frozen_parameters(layer), places, strict=False):
            if slab not in slabs:
                slabs[slab] = copier.host_buffer(packing.slabs[slab])
            place = slabs[slab][start : start + parameter.nbytes].view(parameter.dtype).view(parameter.shape)
            parameter.data = place.copy_(parameter.data)
            vars(parameter)["parked_at"] = place.data_ptr()


def frozen_parameters(layer: nn.Module) -> list[nn.Parameter]:
    """Return the layer's parameters that get offloaded: all frozen ones except n-gram tables."""
    return [x for x in device_parameters(layer) if not x.requires_grad]


def onload_layers(layers: Sequence[nn.Module], device: torch.device) -> None:
    for layer in layers:
        staying = set(layer.parameters()).difference(device_parameters(layer))
        with ExitStack() as hidden:
            for table in (x for x in layer.modules() if isinstance(x, nn.Embedding) and x.weight in staying):
                hidden.enter_context(swapped_item(table._parameters, "weight", None))
            layer.to(device)
        for parameter in layer.parameters():
            vars(parameter).pop("parked_at", None)


def _is_offloaded(parameter: nn.Parameter) -> bool:
    return "parked_at" in vars(parameter) and vars(parameter)["parked_at"] == parameter.data_ptr()


class WeightPrefetcher:
    """Brings layers' offloaded weights to the device during one call of the model."""

    def __init__(self, layers: Sequence[nn.Module], copier: Copier) -> None:
        self._coming: dict[int, list[tuple[nn.Parameter, Tensor, Wait]]] = {}
        self._layers, self._copier = layers, copier

    def __del__(self) -> None:
        self.clear()

    @contextmanager
    def present(self, depth: int, then: int | None = None) -> Iterator[None]:
        """Put the weights of layer `depth` on the device inside this context, and start prefetching layer `then`."""
        for each in (depth, then):
            if each is not None and 0 <= each < len(self._layers) and each not in self._coming:
                sent = self._coming[each] = []  # filled one by one, so that `clear` can wait for them after an error
                sent.extend(self._send(x) for x in self._layers[each].parameters() if _is_offloaded(x))
        with ExitStack() as stack:
            for parameter, copy, wait in self._coming.pop(depth, ()):
                wait()
                stack.callback(setattr, parameter, "data", parameter.data)
                parameter.data = copy
            yield

    def clear(self) -> None:
        for *_, wait in (each for layer in self._coming.values() for each in layer):
            wait()
        self._coming.clear()

    def _send(self, parameter: nn.Parameter) -> tuple[nn.Parameter, Tensor, Wait]:
        copy = torch.empty(parameter.shape, dtype=parameter.dtype, device=self._copier.device)
        return parameter, copy, self._copier.copy(as_bytes(copy), as_bytes(parameter.data))


@contextmanager
def prefetching_hooks(layers: Sequence[nn.Module], copier: Copier) -> Iterator[None]:
    """Add hooks that fetch each layer's offloaded weights when it is called, for a stock forward as in `generate`."""
    prefetcher = WeightPrefetcher(layers, copier)
    with ExitStack() as hooks, ExitStack() as inside:
        for depth, layer in enumerate(layers):

            def enter(*_: object, depth: int = depth) -> None:
                inside.enter_context(prefetcher.present(depth, depth + 1))

            hooks.enter_context(layer.register_forward_pre_hook(enter))
            # Run this hook after an exception too. Otherwise the layer's device copy would later be mistaken for its
            # offloaded weights.
            hooks.enter_context(layer.register_forward_hook(lambda *_: inside.close(), always_call=True))
        yield
