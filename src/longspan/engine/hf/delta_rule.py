"""The delta rule, which is the recurrence inside the linear attention of Qwen3.5, Qwen4 and Kimi.

A linear-attention module (a mixer) calls the rule through two global functions in its source file. transformers points
those at flash-linear-attention (FLA) whenever that package imports, without testing it. The engine instead runs the
mixer's `forward` with those two globals replaced by functions that it chooses.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from longspan.utils.swap import with_globals

# Takes q and k [1, tokens, key heads, key size], v [1, tokens, value heads, value size], the log decay `g`, the
# write strength `beta` and `initial_state`. Returns the output, shaped like v, and the fp32 state after it.
Rule = Callable[..., tuple[Tensor, Tensor]]


class Rules(NamedTuple):
    chunked: Rule  # for several tokens
    recurrent: Rule  # for one token, in generation


class Variant(NamedTuple):
    globals: tuple[str, str]  # the names of the chunked and the recurrent function in transformers
    in_fla: tuple[str, str]  # their names in `fla.ops`
    decays_by_channel: bool  # whether the decay `g` has a value per key channel, instead of one per head


_VARIANTS = (
    Variant(
        ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"),
        ("gated_delta_rule.chunk_gated_delta_rule", "gated_delta_rule.fused_recurrent_gated_delta_rule"),
        decays_by_channel=False,
    ),
    Variant(
        ("chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"),
        ("kda.chunk_kda", "kda.fused_recurrent_kda"),
        decays_by_channel=True,
    ),
)


class RuleHeads(NamedTuple):
    keys: int
    values: int  # a multiple of `keys`
    key_size: int
    value_size: int

    def share(self, keys: int) -> "RuleHeads":
        """Return the head counts for `keys` key heads, together with the value heads that belong to them."""
        return self._replace(keys=keys, values=self.values // self.keys * keys)


class DeltaRule(NamedTuple):
    """The delta-rule functions that one class of linear-attention module calls."""

    variant: Variant
    plain: Rules  # transformers' implementations in plain PyTorch

    def sample(self, heads: RuleHeads, tokens: int, dtype: torch.dtype) -> list[Tensor]:
        """Return random q, k, v, g and beta on the CPU. The decay is slow, so the state affects even the last token."""
        draw = functools.partial(torch.randn, 1, tokens, generator=torch.Generator().manual_seed(0), device="cpu")
        q, k = draw(heads.keys, heads.key_size), draw(heads.keys, heads.key_size)
        v, beta = draw(heads.values, heads.value_size), draw(heads.values).sigmoid()
        g = -draw(heads.values, *[heads.key_size] * self.variant.decays_by_channel).abs() / tokens
        return [q.to(dtype), k.to(dtype), v.to(dtype), g.float(), beta.to(dtype)]


def rule_mixers(layer: nn.Module) -> Iterator[tuple[nn.Module, DeltaRule]]:
    child: Any
    for child in layer.children():
        if rule := _rule_of(child.__class__):
            yield child, rule


def heads_of(mixer: Any) -> RuleHeads:
    if hasattr(mixer, "num_k_heads"):
        return RuleHeads(mixer.num_k_heads, mixer.num_v_heads, mixer.head_k_dim, mixer.head_v_dim)
    return RuleHeads(mixer.num_heads, mixer.num_heads, mixer.head_dim, mixer.head_dim)


def forward_with(mixer: nn.Module, rule: DeltaRule, rules: Rules) -> Callable[..., Tensor]:
    """Return the mixer's stock `forward`, changed to call `rules` for the delta rule."""
    names = dict(zip(rule.variant.globals, rules, strict=True))
    return MethodType(with_globals(inspect.unwrap(type(mixer).forward), names), mixer)


def plain_rules(rule: DeltaRule) -> Rules:
    return rule.plain._replace(chunked=functools.partial(_in_pieces, rule.plain.chunked))


def piece_size(device_type: str) -> int:
    """The most tokens in one call of the plain rule. On a GPU, smaller pieces would cost too many launches."""
    return 256 if device_type == "cpu" else 1024


def _in_pieces(
    rule: Rule, q: Tensor, k: Tensor, v: Tensor, *, g: Tensor, beta: Tensor, initial_state: Tensor | None, **named: Any
) -> tuple[Tensor, Tensor]:
    """Run the plain `rule` on one piece of the tokens at a time, carrying the state from piece to piece.

    For every 64 tokens, the plain rule's backward pass fills a gradient the size of its whole input. Its time is
    therefore quadratic in the input's length. Running in pieces makes the time linear.
    """
    if q.shape[1] <= (piece := piece_size(q.device.type)):
        return rule(q, k, v, g=g, beta=beta, initial_state=initial_state, **named)
    outputs, named["output_final_state"], state = [], True, initial_state
    for *qkv, decay, strength in zip(*(x.split(piece, 1) for x in (q, k, v, g, beta)), strict=True):
        output, state = rule(*qkv, g=decay, beta=strength, initial_state=state, **named)
        outputs.append(output)
    assert state is not None
    return torch.cat(outputs, 1), state


@functools.cache
def _rule_of(kind: Any) -> DeltaRule | None:
    """Return the delta rule that the module class `kind` calls, or None.

    Only transformers' own classes are recognised. Remote code could use the same function names for something else.
    """
    if not kind.__module__.startswith("transformers.models."):
        return None
    forward = inspect.unwrap(kind.forward)
    for variant in _VARIANTS:
        if set(variant.globals) <= set(forward.__code__.co_names):
            return DeltaRule(variant, Rules(*(_undecorated(forward.__globals__[x]) for x in variant.globals)))
    return None


def _undecorated(function: Any) -> Rule:
    """Return the plain function behind transformers' decorators.

    If the `kernels` package is installed, the function is also wrapped in a module whose `forward` calls it.
    """
    if isinstance(function, nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function)
