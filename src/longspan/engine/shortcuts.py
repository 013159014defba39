"""Ways to do less work inside a layer for the same gradients. Each applies only to the exact modules it knows."""

from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import silu
from torch.utils._python_dispatch import TorchDispatchMode

from longspan.engine.liger import liger_forwards
from longspan.engine.likeness import is_swiglu
from longspan.engine.quantised import PackedLinear, bits_of, int8_forward
from longspan.swap import swapped

# Families whose layers only add the MLP's last product to other things. Others put a norm after it.
ENDS_IN_A_SUM = {"llama", "qwen2", "qwen3", "mistral", "phi3", "granite", "cohere", "qwen3_5_text"}


@contextmanager
def shortcuts(
    layer: Any, autocast: bool, dtype: torch.dtype, graph_only: bool = False, liger: bool = False
) -> Iterator[None]:
    """Add each LoRA product straight into its base layer's output. PEFT writes it, scales it and adds it, which makes
    three more tensors of that size. Gate the MLP in place, which spares five of its wide tensors.

    With `graph_only` the caller wants the layer's graph and not its output. The MLP's last product is only ever added
    to other things, so no gradient depends on it, and it is skipped. It comes out as NaN, so that a gradient which did
    depend on it could not go unnoticed.
    """
    adapters = {module: name for module in layer.modules() if (name := _plain_adapter(module, autocast, dtype))}
    forwards: dict[Any, Any] = {module: partial(_lora_forward, module, name) for module, name in adapters.items()}
    last: Any = layer.mlp.down_proj if graph_only else None
    linear = last.base_layer if last in adapters else last
    if graph_only and type(linear) is nn.Linear and all(map(_untouched, (layer, layer.mlp, last))):
        forwards[linear] = partial(_graph_only, linear)
    for mlp in filter(is_swiglu, layer.modules()):
        if "forward" not in vars(mlp) and all(_is_fresh(x, adapters) for x in (mlp.gate_proj, mlp.up_proj)):
            forwards |= {mlp: partial(_swiglu_forward, mlp)} if _untouched(mlp.act_fn) else {}
    with ExitStack() as stack:
        forwards |= liger_forwards(layer) if liger else {}
        for module in layer.modules():
            if bits_of(module) == 8:
                forwards[module] = partial(int8_forward, module)
            elif bits_of(module):  # on some CPUs it would repack its weights, for good, into a form without gradients
                stack.enter_context(swapped(module, "support_avx512bf16_for_cpu", False))
        for module, forward in forwards.items():
            stack.enter_context(swapped(module, "forward", forward))
        yield


def _plain_adapter(module: Any, autocast: bool, dtype: torch.dtype) -> str | None:
    """The name of the module's one active adapter, if it is ordinary LoRA on an ordinary or quantised linear layer."""
    kind = type(module)
    is_lora = kind is lora.Linear or (kind.__module__ == f"{lora.__name__}.bnb" and kind.__name__.startswith("Linear"))
    if not is_lora or module.disable_adapters or module.merged or not _untouched(module):
        return None
    names = [name for name in module.active_adapters if name in module.lora_A]
    if len(names) != 1 or names[0] in module.lora_variant:
        return None
    base, b = module.base_layer, module.lora_B[names[0]]
    is_packed = bits_of(base) or type(base) is PackedLinear
    ordinary = (is_packed or type(base) is nn.Linear) and type(b) is nn.Linear and b.bias is None
    same_dtype = autocast or b.weight.dtype == (dtype if is_packed else base.weight.dtype)
    return names[0] if ordinary and _untouched(base) and _untouched(b) and same_dtype else None


def _untouched(module: nn.Module) -> bool:
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return not any(hooks) and "forward" not in vars(module)


def _is_fresh(linear: nn.Module, adapters: Container[nn.Module]) -> bool:
    """Whether nothing else can hold on to its output."""
    return linear in adapters or (type(linear) is nn.Linear and _untouched(linear))


def _swiglu_forward(mlp: Any, x: Tensor) -> Tensor:
    gate, up = mlp.gate_proj(x), mlp.up_proj(x)
    has_graph = gate.requires_grad or up.requires_grad
    return mlp.down_proj(_Gated.apply(gate, up) if has_graph else silu(gate, inplace=True).mul_(up))


class _Gated(torch.autograd.Function):
    """silu(gate) * up, by autograd's own formulas. The gradients are written over the inputs."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = (x.detach() for x in ctx.saved_tensors)
        torch.ops.aten.silu_backward.grad_input(up.mul_(grad), gate, grad_input=up)
        return up, silu(gate, inplace=True).mul_(grad)


def _lora_forward(module: Any, name: str, x: Tensor) -> Tensor:
    rows = x.flatten(0, -2)  # autograd adds two gradients in place, and writes into a result, only if they are no views
    out, low = module.base_layer(rows), module.lora_A[name](module.lora_dropout[name](rows))
    out.addmm_(low.to(out.dtype), module.lora_B[name].weight.t().to(out.dtype), alpha=module.scaling[name])
    return out.unflatten(0, x.shape[:-1])


def _graph_only(linear: nn.Linear, x: Tensor) -> Tensor:
    with _MatmulsSkipped():
        return nn.Linear.forward(linear, x)


class _MatmulsSkipped(TorchDispatchMode):
    """Sits below autograd, which therefore records the usual backward."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            left, right = args[-2:]
            return left.new_full((left.shape[0], right.shape[1]), torch.nan)
        return func(*args, **kwargs or {})
