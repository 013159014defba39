"""Run a layer's stacked experts, as one more entry in transformers' registry of their implementations.

It computes what transformers' `grouped_mm` does, with the model's own activation, but with less work:

- The router's weights are applied before the last matrix and not after it. That is the same sum on a narrower tensor,
  and the backward pass then has no need of the experts' outputs.
- LoRA's two matrices are applied to the tokens. PEFT would add their product to all experts' weights in every call,
  and compute a gradient of that size.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.integrations.moe import ExpertsInterface, use_experts_implementation

from longspan.engine.fused.known_parts import has_hooks, is_untouched
from longspan.engine.fused.routes import FusedRoutes, LowRank, Routes
from longspan.engine.hf.dequantising import is_connected, weights_of
from longspan.engine.hf.structure import EXPERTS_NAME, count_experts
from longspan.utils.swap import swapped, swapped_item

# Families in which the experts' output is only added to other things, up to the end of the layer.
_END_IN_A_SUM = {"mixtral", "qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe_text", "gpt_oss", "deepseek_v3"}
_END_IN_A_SUM |= {"deepseek_v32"}
_MATRICES = "gate_up_proj", "up_proj", "down_proj"
# The switches that transformers has for experts, and that the code below does not know. They must be at their defaults.
_UNKNOWN = {"_is_expert_parallel": False} | {
    name: x.default
    for name, x in inspect.signature(use_experts_implementation).parameters.items()
    if name not in ("has_gate", "has_bias", "is_transposed", "is_concatenated")
}

MakeRoutes = Callable[[Tensor, int, bool], Routes]


class _Run(NamedTuple):
    """How a module's experts are run. It is the module's attribute `_longspan_run` inside `own_experts`."""

    routes: MakeRoutes
    graph_only: bool
    factors: dict[str, LowRank]  # by a weight's name


def is_stacked(module: nn.Module) -> bool:
    """Whether `module` holds experts whose implementation transformers looks up by name."""
    return "has_gate" in vars(module) and "is_transposed" in vars(module)


def usual_experts(root: nn.Module, config: PreTrainedConfig) -> list[nn.Module]:
    """Return the experts in `root`. Return none if any is of an unknown form, or the user chose an implementation."""
    is_wanted = count_experts(config) and config._experts_implementation == "auto"
    found = list(filter(is_stacked, root.modules())) if is_wanted else []
    return found if all(_is_usual(x) and _asks_the_registry(x, config) for x in found) else []


def expert_adapters(root: nn.Module) -> list[ParamWrapper]:
    """Return the LoRA layers on experts' matrices that can give their factors, which old versions of PEFT cannot."""
    found: Iterator[Any] = (x for x in root.modules() if type(x) is ParamWrapper and hasattr(x, "get_delta_factors"))
    return [x for x in found if x.parameter_name in _MATRICES and x.num_experts > 1 and is_stacked(x.get_base_layer())]


@contextmanager
def own_experts(root: Any, config: PreTrainedConfig, fused: bool, graph_only: bool = False) -> Iterator[None]:
    """Inside this context, the experts in `root` run `experts_forward` if they can, with `fused` on the fused kernels.

    With `graph_only`, `root` is a layer whose output is not needed, as in `fused_forwards`.
    """
    found, asked = usual_experts(root, config), config._experts_implementation
    # For a short tile with gradients off, auto would pick batched_mm on a GPU, which copies weights for each token.
    name = EXPERTS_NAME if found else "grouped_mm" if asked == "auto" else asked
    graph_only = graph_only and bool(found) and config.model_type in _END_IN_A_SUM and _is_unwatched(root)
    routes = FusedRoutes if fused else Routes
    ExpertsInterface.register(EXPERTS_NAME, experts_forward)
    with ExitStack() as stack:
        stack.enter_context(swapped(config, "_experts_implementation_internal", name))
        for experts in found:
            stack.enter_context(swapped(experts, "_longspan_run", _Run(routes, graph_only, {})))
        for adapter in expert_adapters(root) if found else ():
            stack.enter_context(swapped(adapter, "_activate_lora", partial(_as_factors, adapter)))
        yield


def experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, routes: MakeRoutes | None = None
) -> Tensor:
    """Return the experts' weighted sum for each token. `routes` overrides the choice that `own_experts` made."""
    run: _Run = vars(experts).get("_longspan_run") or _Run(Routes, False, {})
    first = "gate_up_proj" if experts.has_gate else "up_proj"
    dtype, count = experts.down_proj.dtype, len(experts.down_proj)
    routed = (routes or run.routes)(top_k_index, count, run.graph_only)

    def projected(x: Tensor, name: str, is_last: bool) -> Tensor:
        weight = getattr(experts, name)
        return routed.linear(x, weight if experts.is_transposed else weight.mT, run.factors.get(name), is_last)

    wide = projected(routed.of_tokens(hidden_states.to(dtype)), first, False)
    if experts.has_bias:
        wide.add_(getattr(experts, f"{first}_bias")[routed.of_slots(top_k_index)])
    narrow = experts._apply_gate(wide) if experts.has_gate else experts.act_fn(wide)
    del wide
    narrow = (narrow * routed.of_slots(top_k_weights).unsqueeze(1)).to(dtype)
    out = projected(narrow, "down_proj", True)
    if experts.has_bias:
        shares = out.new_zeros(len(out), count).scatter_add(1, top_k_index, top_k_weights.to(dtype))
        out = out.addmm(shares, experts.down_proj_bias)
    return out.to(hidden_states.dtype)


def _is_usual(experts: nn.Module) -> bool:
    is_known = all(vars(experts).get(name, default) == default for name, default in _UNKNOWN.items())
    parts = (x for name, x in experts.named_children() if name != "quantised")
    has_more_weights = any(True for part in parts for _ in part.parameters())
    return is_known and not has_more_weights and all(x.dtype.itemsize > 1 for x in weights_of(experts).values())


def _asks_the_registry(experts: Any, config: PreTrainedConfig) -> bool:
    """Whether a call is sure to reach `experts_forward`. A patched `forward` would miss LoRA's factors."""
    own = vars(experts).get("forward")
    is_ours = own is None or is_connected(experts) or getattr(own, "func", None) is experts_forward  # as in a trace
    return is_ours and experts.config is config and "get_interface" in type(experts).forward.__code__.co_names


def _is_unwatched(layer: Any) -> bool:
    """Whether the experts' output reaches nothing but the model's own code."""
    return is_untouched(layer) and is_untouched(layer.mlp) and not any(map(has_hooks, layer.mlp.experts.modules()))


@contextmanager
def _as_factors(adapter: Any, active: list[str]) -> Iterator[None]:
    """Stands in for the context in which PEFT adds an adapter to the weights. Several at once are left to PEFT."""
    names, factors = [x for x in active if x in adapter.lora_A], adapter.get_base_layer()._longspan_run.factors
    if len(names) == 1 and adapter.parameter_name not in factors:
        context = swapped_item(factors, adapter.parameter_name, _low_rank(adapter, names[0]))
    else:
        context = type(adapter)._activate_lora(adapter, active)
    with context:
        yield


def _low_rank(adapter: Any, name: str) -> LowRank:
    """Return views of an adapter's matrices, in the order of their use."""
    # PEFT casts them to the dtype of `get_param()`, which would cost their gradients two copies and their precision.
    with swapped(adapter, "get_param", lambda: adapter.lora_A[name].weight):
        left, right, scale = adapter.get_delta_factors(name)
    return LowRank(left, right, scale) if adapter.get_base_layer().is_transposed else LowRank(right.mT, left.mT, scale)
