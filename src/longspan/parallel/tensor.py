"""Tensor parallelism: split each layer's heads and MLP width over ranks, following the model's `base_model_tp_plan`.

A rank holds a narrower layer made of ordinary tensors, so tiles, LoRA and FSDP2 need no special handling. In this file,
a block is a layer's attention or its MLP. Every rank gives a block the whole hidden states, and the ranks' outputs are
summed.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from longspan.parallel.ranks import Ranks
from longspan.utils.errors import Refused

# Model families whose tensor-parallel gradients are tested against the stock model's.
FAMILIES = ("llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3_text", "granite", "cohere")
_DIMENSIONS = {"colwise": 0, "rowwise": 1}  # the dimension along which a linear layer's weight is split


def tensor_sizes(config: Any) -> list[int]:
    """Return the values of `--tp_size` that this model supports."""
    config = config.get_text_config(decoder=True)
    if config.model_type not in FAMILIES or getattr(config, "use_qk_norm", False):
        return [1]
    counts = config.num_attention_heads, config.num_key_value_heads, config.intermediate_size
    return [size for size in range(1, min(counts) + 1) if not any(count % size for count in counts)]


def check_tensor_size(config: Any, size: int, sequence_size: int) -> None:
    if size in (sizes := tensor_sizes(config)):
        return
    config = config.get_text_config(decoder=True)
    best = max(each for each in sizes if size * sequence_size % each == 0 and each < size)
    cause = f"it supports only {', '.join(FAMILIES)} models whose heads are independent"
    if len(sizes) > 1 or config.model_type in FAMILIES:
        cause = (
            f"it must divide the {config.num_key_value_heads} K/V heads "
            f"and the MLP's width of {config.intermediate_size}"
        )
    raise Refused(
        f"--tp_size {size} cannot split this {config.model_type} model: {cause}. For the same number of ranks, use "
        f"--tp_size {best} --sequence_parallel_size {size * sequence_size // best} --shard full."
    )


def split_dimensions(layers: nn.ModuleList, config: Any) -> dict[nn.Parameter, int]:
    """Map each parameter that is split to the dimension along which it is split.

    Only one of LoRA's matrices is split: B if the base layer's outputs are split, and A if its inputs are.
    """
    found = {}
    for planned, dimension in _planned(layers, config):
        for name, parameter in planned.named_parameters():
            faces_away = ("lora_A" if dimension == 0 else "lora_B") in name
            if not faces_away and dimension < parameter.ndim:
                found[parameter] = dimension
    return found


def blocks_of(layers: nn.ModuleList, config: Any) -> list[nn.Module]:
    """Return every layer's attention and MLP. An unsplit parameter in these gets a partial gradient on each rank."""
    names = dict.fromkeys(path.split(".")[2] for path in _plan_of(config) if path.startswith("layers."))
    return [layer.get_submodule(name) for layer in layers for name in names]


def narrow(layers: nn.ModuleList, config: Any, size: int) -> None:
    """Replace each parameter that is split with a meta tensor in the shape of one rank's part."""
    dimensions = split_dimensions(layers, config)
    for module in layers.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter in dimensions:
                part = parameter.to("meta").chunk(size, dimensions[parameter])[0]
                setattr(module, name, nn.Parameter(part.new_empty(part.shape), parameter.requires_grad))
        if isinstance(module, nn.Linear):
            module.out_features, module.in_features = module.weight.shape


def connect(layers: nn.ModuleList, config: Any, ranks: Ranks) -> None:
    """Sum each block's output over the ranks, and in the backward pass the gradient of its input."""
    for block in blocks_of(layers, config):
        block.register_forward_pre_hook(partial(_enter, ranks), with_kwargs=True)
        block.register_forward_hook(partial(_leave, ranks))
    if ranks.rank == 0:
        return
    rowwise = (planned for planned, dimension in _planned(layers, config) if dimension == 1)
    for linear in (x for planned in rowwise for x in planned.modules()):
        if isinstance(linear, nn.Linear) and linear.bias is not None:
            vars(linear)["forward"] = partial(_without_bias, linear)


def _plan_of(config: Any) -> dict[str, str]:
    return config.get_text_config(decoder=True).base_model_tp_plan


def _planned(layers: nn.ModuleList, config: Any) -> Iterator[tuple[nn.Module, int]]:
    for path, style in _plan_of(config).items():
        if path.startswith("layers.") and style in _DIMENSIONS:
            for layer in layers:
                yield layer.get_submodule(path.removeprefix("layers.*.")), _DIMENSIONS[style]


def _without_bias(linear: nn.Linear, x: Tensor) -> Tensor:
    """Apply `linear` without its bias. The ranks' outputs are summed, so only rank 0 may add the bias."""
    return nn.functional.linear(x, linear.weight, linear.bias * 0)


def _enter(ranks: Ranks, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if args:
        return (_SumGradient.apply(args[0], ranks), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": _SumGradient.apply(kwargs["hidden_states"], ranks)}


def _leave(ranks: Ranks, _: nn.Module, __: Any, output: Any) -> Any:
    return _Sum.apply(output, ranks) if isinstance(output, Tensor) else (_Sum.apply(output[0], ranks), *output[1:])


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: Ranks) -> Tensor:
        return ranks.sum(x.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.ranks.sum(grad.clone(memory_format=torch.contiguous_format)), None
