"""Run the delta rule (the recurrence in linear attention) on the Triton kernels of flash-linear-attention (FLA)."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from torch import Tensor, nn

from longspan.engine.hf.delta_rule import DeltaRule, Rules, forward_with, plain_rules, rule_mixers

_ARGUMENTS = "g", "beta", "initial_state", "output_final_state", "use_qk_l2norm_in_kernel"


def mixer_forwards(layer: nn.Module, fla: bool) -> dict[nn.Module, Callable[..., Tensor]]:
    """Return a replacement `forward` for each of the layer's linear-attention modules that uses the delta rule.

    The replacement uses FLA's kernels if `fla` is true. Otherwise it uses plain PyTorch, even if FLA is installed.
    """
    rules_for = fla_rules if fla else plain_rules
    return {x: forward_with(x, rule, rules_for(rule)) for x, rule in rule_mixers(layer) if "forward" not in vars(x)}


def fla_rules(rule: DeltaRule) -> Rules:
    return Rules(*(partial(_call, path) for path in rule.variant.in_fla))


def _call(path: str, q: Tensor, k: Tensor, v: Tensor, **named: Any) -> tuple[Tensor, Tensor]:
    """Call the FLA function at `path`, with only the keyword arguments in `_ARGUMENTS`.

    The calling module also passes on its layer's keyword arguments, which FLA could mistake for its own settings.
    """
    module, name = path.split(".")
    return getattr(import_module(f"fla.ops.{module}"), name)(q, k, v, **{x: named[x] for x in _ARGUMENTS if x in named})
