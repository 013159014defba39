"""Stock modules whose frozen weights are a `QuantisedTensor`: linear layers and stacked experts.

Experts keep their own code and PEFT's. Their parameters are None between calls, and dequantised for each.
bitsandbytes' parametrisation would not do: PEFT 0.22 never takes its own off a parameter that already has one.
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
from longspan.utils.devices import upload
from longspan.utils.errors import Refused
from longspan.utils.swap import swapped_item

_READ_ONLY_THE_CHOSEN = ("auto", "grouped_mm", "batched_mm")  # of transformers' ways to run experts


def quantise_parameters(model: nn.Module, formats: dict[str, Format]) -> None:
    """Put a `QuantisedTensor` that is yet to be loaded in the place of each of these parameters."""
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
    """Give the stock modules back, with ordinary weights."""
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


def dequantising_bytes(model: nn.Module) -> int:
    """At most, for one module at a time: its weights, and under LoRA their sum with the update and its gradient."""
    owners = (_tensors_of(module).values() for module in model.modules())
    return 3 * max(sum(x.shape.numel() * x.dtype.itemsize for x in tensors) for tensors in owners)


@contextmanager
def adapting(model: nn.Module, reads_matrices: bool = False) -> Iterator[None]:
    """For PEFT to add adapters in. It finds a parameter of the right shape, dtype and device, which has one number.

    If it `reads_matrices`, as DoRA's first values do, linear layers show their real ones.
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
            "On this CPU, DoRA would read wrong 4-bit weights, as the model has a width that is no multiple of 64. "
            "Use a GPU, or leave out --use_dora or the 4 bits."
        )


def connect_experts(module: nn.Module) -> None:
    """Have each call of quantised experts dequantise them. That is outside PEFT's wrappers, which read the weights."""
    experts = module.get_base_layer() if isinstance(module, ParamWrapper) else module
    if _tensors_of(experts) and not isinstance(experts, QuantisedLinear):
        if not _is_connected(module):
            module.forward = partial(_call_experts, experts, module.forward)
        return
    for child in module.children():
        connect_experts(child)


@contextmanager
def experts_held(layer: nn.Module) -> Iterator[None]:
    """For a layer's pass over all tiles, which then dequantises its experts once. No graph keeps the result."""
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
        # Under transformers' checkpointing these hooks would replace its own, and so keep the activations.
        if torch.is_grad_enabled() and all(tensor.is_held for tensor in values):
            storages = {x.untyped_storage()._cdata: tensor for tensor, x in values.items()}
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(partial(_save, storages), _restore))
        return forward(*args, **kwargs)


def _few_chosen(experts: Any, tensor: QuantisedTensor, args: tuple[Any, ...]) -> Tensor | None:
    """The experts that a call routes to, if they are few, as they are for one new token."""
    way = getattr(getattr(experts, "config", None), "_experts_implementation", None)
    if torch.is_grad_enabled() or way not in _READ_ONLY_THE_CHOSEN or len(args) != 3:
        return None
    routes = args[1]
    if routes.dtype != torch.long or 2 * routes.numel() > tensor.count:
        return None
    return routes.flatten().clamp(0, tensor.count - 1)


class _View(NamedTuple):
    """What a graph keeps in the place of dequantised weights."""

    tensor: QuantisedTensor
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    expert: int | None  # if it is of one alone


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
    """By the names of the parameters that they stand for."""
    holder = module._modules.get("quantised")
    return {name: x for name, x in holder.named_children() if isinstance(x, QuantisedTensor)} if holder else {}


def _is_connected(module: nn.Module) -> bool:
    return getattr(vars(module).get("forward"), "func", None) is _call_experts


def _disconnect_experts(model: nn.Module) -> None:
    for module in filter(_is_connected, model.modules()):
        del module.forward
