"""Let stock linear layers and stacked MoE experts use frozen weights that are stored as a `QuantisedTensor`.

Experts still run transformers' and PEFT's code. Their parameters are None between calls, and are dequantised for each
call. bitsandbytes' parametrisation cannot be used for this: PEFT 0.22 never removes its own parametrisation from a
parameter that already has another.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn

from longspan.engine.hf.formats import Format, QuantisedTensor
from longspan.engine.hf.quantised import QuantisedLinear, is_misread
from longspan.engine.hf.structure import EXPERTS_NAME
from longspan.utils.devices import upload
from longspan.utils.errors import Refused
from longspan.utils.swap import swapped_item

_READ_ONLY_THE_CHOSEN = ("auto", "grouped_mm", "batched_mm", EXPERTS_NAME)  # these read only the routed experts


def quantise_parameters(model: nn.Module, formats: dict[str, Format]) -> None:
    """Replace each parameter named in `formats` with an empty `QuantisedTensor`, to be loaded later."""
    for path, kind in formats.items():
        owner_name, _, name = path.rpartition(".")
        owner = model.get_submodule(owner_name)
        tensor = QuantisedTensor(model.get_parameter(path), kind)
        if type(owner) is nn.Linear:
            model.set_submodule(owner_name, QuantisedLinear(tensor, owner.bias))
            continue
        if not _tensors_of(owner):
            owner.quantised = nn.ModuleDict()
        owner.get_submodule("quantised").add_module(name, tensor)
        owner._parameters[name] = None
    connect_experts(model)


def dequantise_parameters(model: nn.Module) -> None:
    """Undo `quantise_parameters`: restore the stock modules, with dequantised weights."""
    _disconnect_experts(model)
    for path, module in _owners(model).items():
        values = {name: nn.Parameter(x.dequantise().contiguous()) for name, x in _tensors_of(module).items()}
        del module.quantised
        if isinstance(module, QuantisedLinear):
            plain = nn.Linear(module.in_features, module.out_features, device="meta")
            plain.weight, plain.bias = values["weight"], module.bias
            model.set_submodule(path, plain)
        else:
            module._parameters.update(values)


def has_quantised_tensors(model: nn.Module) -> bool:
    return any(isinstance(module, QuantisedTensor) for module in model.modules())


def weights_of(module: nn.Module) -> dict[str, Any]:
    """Return the module's own weights by name, quantised or not. Both kinds have a `shape` and a `dtype`."""
    return {name: x for name, x in module._parameters.items() if x is not None} | _tensors_of(module)


def dequantising_bytes(model: nn.Module) -> int:
    """Return an upper bound on the temporary memory for dequantising, which happens one module at a time.

    That is three times the largest module's weights: the weights, their sum with the LoRA update, and that sum's
    gradient.
    """
    owners = (_tensors_of(module).values() for module in model.modules())
    return 3 * max(sum(x.shape.numel() * x.dtype.itemsize for x in tensors) for tensors in owners)


@contextmanager
def adapting(model: nn.Module, reads_matrices: bool = False) -> Iterator[None]:
    """A context in which PEFT can add adapters to quantised modules.

    Each quantised weight appears as a placeholder parameter with the right shape, dtype and device, backed by a single
    number. With `reads_matrices`, linear layers show their real weights instead, which DoRA's initialisation needs.
    """
    _disconnect_experts(model)
    with ExitStack() as stack:
        for module in _owners(model).values():
            if reads_matrices and isinstance(module, QuantisedLinear):
                continue
            for name, tensor in _tensors_of(module).items():
                hollow = torch.full((), torch.nan, dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
                stack.enter_context(swapped_item(module._parameters, name, nn.Parameter(hollow, False)))
        yield
    connect_experts(model)
    if any(is_misread(x.base_layer) for x in model.modules() if getattr(x, "lora_magnitude_vector", None)):
        raise Refused(
            "On this CPU, DoRA would read the 4-bit weights wrongly, because a layer's width is not a multiple of 64. "
            "Use a GPU, leave out --use_dora, or do not quantise to 4 bits."
        )


def connect_experts(module: nn.Module) -> None:
    """Wrap the `forward` of all quantised experts in `module`, so that each call dequantises them first.

    The wrapping goes around PEFT's wrappers, because those read the weights too.
    """
    experts = module.get_base_layer() if isinstance(module, ParamWrapper) else module
    if _tensors_of(experts) and not isinstance(experts, QuantisedLinear):
        if not is_connected(module):
            module.forward = partial(_call_experts, experts, module.forward)
        return
    for child in module.children():
        connect_experts(child)


@contextmanager
def experts_held(layer: nn.Module) -> Iterator[None]:
    """Inside this context, dequantise the layer's experts only once, instead of once for each tile.

    Autograd graphs do not keep the dequantised weights, so they are freed when the context ends.
    """
    with ExitStack() as stack:
        for module in _owners(layer).values():
            if not isinstance(module, QuantisedLinear):
                for tensor in _tensors_of(module).values():
                    stack.enter_context(tensor.held())
        yield


def _call_experts(experts: nn.Module, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    tensors = _tensors_of(experts)
    values = {tensor: tensor.dequantise(_few_chosen(experts, tensor, args)) for tensor in tensors.values()}
    with ExitStack() as stack:
        for name, tensor in tensors.items():
            stack.enter_context(swapped_item(experts._parameters, name, nn.Parameter(values[tensor], False)))
        # Add these hooks only inside `experts_held`. Under transformers' gradient checkpointing they would override its
        # hooks, and all activations would be kept.
        if torch.is_grad_enabled() and all(tensor.is_held for tensor in values):
            storages = {x.untyped_storage()._cdata: tensor for tensor, x in values.items()}
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(partial(_save, storages), _restore))
        return forward(*args, **kwargs)


def _few_chosen(experts: Any, tensor: QuantisedTensor, args: tuple[Any, ...]) -> Tensor | None:
    """Return the indices of the experts that this call routes to, if they are few, as when generating one token.

    None means that all experts must be dequantised.
    """
    way = getattr(getattr(experts, "config", None), "_experts_implementation", None)
    if torch.is_grad_enabled() or way not in _READ_ONLY_THE_CHOSEN or len(args) != 3:
        return None
    routes = args[1]
    if routes.dtype != torch.long or 2 * routes.numel() > tensor.count:
        return None
    return routes.flatten().clamp(0, tensor.count - 1)


class _View(NamedTuple):
    """What autograd saves instead of dequantised weights: enough to rebuild them in the backward pass."""

    tensor: QuantisedTensor
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    expert: int | None  # the expert's index, if the view covers only one expert


def _save(storages: dict[int, QuantisedTensor], x: Tensor) -> Tensor | _View:
    if (tensor := storages.get(x.untyped_storage()._cdata)) is None:
        return x.detach()
    offset, each = int(x.storage_offset()), tensor.dequantise().stride(0)
    last = offset + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return _View(tensor, x.shape, x.stride(), offset, offset // each if offset // each == last // each else None)


def _restore(saved: Tensor | _View) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    chosen = None if saved.expert is None else upload(torch.tensor([saved.expert], device="cpu"), saved.tensor.device)
    return saved.tensor.dequantise(chosen).as_strided(saved.shape, saved.strides, saved.offset)


def _owners(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if _tensors_of(module)}


def _tensors_of(module: nn.Module) -> dict[str, QuantisedTensor]:
    """Return the module's quantised tensors, keyed by the names of the parameters that they replace."""
    holder = module._modules.get("quantised")
    return {name: x for name, x in holder.named_children() if isinstance(x, QuantisedTensor)} if holder else {}


def is_connected(module: nn.Module) -> bool:
    """Whether `connect_experts` has wrapped this module's `forward`."""
    return getattr(vars(module).get("forward"), "func", None) is _call_experts


def _disconnect_experts(model: nn.Module) -> None:
    for module in filter(is_connected, model.modules()):
        del module.forward
