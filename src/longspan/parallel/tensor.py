"""Tensor parallelism: a layer's heads and its MLP's width are split over ranks, by the model's own plan.

A rank holds a narrower layer of ordinary tensors, so tiles, LoRA and FSDP2 treat it as any other. A **block** is the
attention or the MLP: it takes the whole hidden states, and the ranks' outputs are summed.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from longspan.parallel.ranks import Ranks
from longspan.utils.errors import Refused

# Families whose gradients the tests compare with the stock model's when split.
FAMILIES = ("llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3_text", "granite", "cohere")
_DIMENSIONS = {"colwise": 0, "rowwise": 1}  # of a linear layer's weight


def tensor_sizes(config: Any) -> list[int]:
    """Those that the model can be split by."""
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
    cause = f"it splits {', '.join(FAMILIES)} models whose heads are independent"
    if len(sizes) > 1 or config.model_type in FAMILIES:
        cause = f"it must divide the {config.num_key_value_heads} K/V heads and the MLP's {config.intermediate_size}"
    raise Refused(
        f"--tp_size {size} cannot split this {config.model_type} model: {cause}. On as many ranks, use "
        f"--tp_size {best} --sequence_parallel_size {size * sequence_size // best} --shard full."
    )


def split_dimensions(layers: nn.ModuleList, config: Any) -> dict[nn.Parameter, int]:
    """The parameters that are split, and along what. Of LoRA's two matrices, the one that faces the split side."""
    found = {}
    for planned, dimension in _planned(layers, config):
        for name, parameter in planned.named_parameters():
            faces_away = ("lora_A" if dimension == 0 else "lora_B") in name
            if not faces_away and dimension < parameter.ndim:
                found[parameter] = dimension
    return found


def blocks_of(layers: nn.ModuleList, config: Any) -> list[nn.Module]:
    """A parameter in one of these that is not split gets only this rank's part of its gradient."""
    names = dict.fromkeys(path.split(".")[2] for path in _plan_of(config) if path.startswith("layers."))
    return [layer.get_submodule(name) for layer in layers for name in names]


def narrow(layers: nn.ModuleList, config: Any, size: int) -> None:
    """Give the split parameters one rank's shape, on the meta device."""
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
    """The first rank adds it for all."""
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
