"""Rules that shrink each number in a model's config for the self-check. A number's role is guessed from its name.

Head counts are divided by one factor, head widths by another, and the hidden size by both. So if hidden size = heads x
head width, that still holds. Other sizes are capped. A number with an unknown name may be a token count at which some
feature turns on, so it is capped at 8, which the short test rows exceed.
"""

import math
import re
from collections.abc import Collection, Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

VOCABULARY = 96
_FEWEST_HEADS, _NARROWEST_HEAD, _NARROWEST_MODEL = 4, 16, 48
_THRESHOLD, _INDEXER_HEADS = 8, 16


class Role(Enum):
    KEPT = auto()
    VOCABULARY = auto()
    HEADS = auto()
    INDEXER_HEADS = auto()
    GROUPS = auto()  # a number of head groups, such as K/V heads, which must divide the number of heads
    HEAD_WIDTH = auto()
    WIDTH = auto()


_MODEL_WIDTH = r"hidden_size|n_embd|d_model|emb_dim"
# The first pattern that matches a whole name gives its role, or its cap.
_ROLES: dict[str, Role | int] = {
    r".*vocab(_size.*)?": Role.VOCABULARY,
    r".*_per_layer_input": 32,
    r"index(er)?_(n|num)_heads": Role.INDEXER_HEADS,
    r".*(key_value|kv|kv_n|key)_heads|(mamba_)?n_?groups|num_query_groups": Role.GROUPS,
    r".*heads(_per_layer)?|n_head": Role.HEADS,
    r".*layer.*|.*(_interval|_pattern|_step|_replace|_period|_offset|theta)|num_(dense_)?blocks": Role.KEPT,
    r".*head_?(dim|size)|.*(d|dim)_head|kv_channels|rotary_dim|query_pre_attn_scalar": Role.HEAD_WIDTH,
    _MODEL_WIDTH + r"|(attention|out)_hidden_size|.*embed(ding)?(_proj)?_(dim|size)|.*d_ssm|lru_width": Role.WIDTH,
    r"max_(position_embeddings|seq_len.*|target_positions)|n_positions|n_ctx|(seq|model_max)_length": 128,
    # Sparse attention selects 8 keys, or 2 blocks of 4. The sizes are chosen so that no block or chunk ends exactly
    # where the self-check's first tile does.
    r".*(topk_blocks|(local|sink)_tokens)": 2,
    r"index(er)?_(topk|budget)": _THRESHOLD,
    r".*(compress|kpool|block_size|chunk).*": 4,
    r".*window.*": 5,
    r".*(experts_per_tok.*|top_?k(_experts)?|moe_k)": 2,
    r"n_group|topk_group|num_expert_group|.*shared_experts?": 1,
    r".*experts?(_num)?": 4,
    r".*(intermediate|ffn|ff|mlp|inner|hidden).*|.*rank": 32,
}


class Shrink(NamedTuple):
    """Which of a config's sizes to shrink."""

    heads: bool = True
    head_widths: bool = True
    kept: Collection[str] = ()  # names of numbers that stay as they are


class _Divisors(NamedTuple):
    heads: int = 1
    head_width: int = 1
    counts: Collection[int] = ()  # the original head counts
    width: int = 0  # the original hidden size


def shrink_values(values: dict[str, Any], text: dict[str, Any], shrink: Shrink) -> dict[str, Any]:
    """Return the config dict `values` with small sizes, by factors that come from the language model's config `text`.

    `values` is either `text` itself, or the multimodal config that contains it.
    """
    return _shrunk(values, shrink, _divisors(text, shrink) or _Divisors())


def _shrunk(values: dict[str, Any], shrink: Shrink, by: _Divisors) -> dict[str, Any]:
    return {name: _value(str(name), x, shrink, by) for name, x in values.items() if name != "quantization_config"}


def capped_names(values: dict[str, Any]) -> list[str]:
    """Return the names of the integers in `values` that shrinking would lower to a fixed cap."""
    caps = {name: _role(name) for name, value in values.items() if type(value) is int}
    return [name for name, cap in caps.items() if isinstance(cap, int) and values[name] > cap]


def _role(name: str) -> Role | int:
    return next((role for pattern, role in _ROLES.items() if re.fullmatch(pattern, name)), _THRESHOLD)


def _numbers(values: dict[str, Any], role: Role) -> Iterator[int]:
    """Yield the config's positive integers that have this `role`, including per-layer overrides."""
    for each in (values, *(values.get("per_layer_config") or {}).values()):
        for name, value in each.items():
            if _role(str(name)) is role and name != "query_pre_attn_scalar":
                yield from (x for x in (value if isinstance(value, list) else [value]) if type(x) is int and x > 0)


def _divisors(values: dict[str, Any], shrink: Shrink) -> _Divisors | None:
    """Choose the factors by which to divide head counts and head widths. None if `values` is not a model's config."""
    width = next((x for name, x in values.items() if re.fullmatch(_MODEL_WIDTH, str(name))), None)
    counts, head_widths = list(_numbers(values, Role.HEADS)), list(_numbers(values, Role.HEAD_WIDTH))
    if type(width) is not int or not (counts or ("model_type" in values and "vocab_size" in values)):
        return None
    counts = counts or [1]
    head = values.get("head_dim") or width // (values.get("num_attention_heads") or counts[0])
    rope = values.get("rope_parameters") or {}
    ropes = [rope, *(x for x in rope.values() if isinstance(x, dict))]
    head_widths += [head, *(int(head * (x.get("partial_rotary_factor") or 1)) for x in ropes)]
    heads = head_width = 1
    if shrink.heads:
        heads = _common_divisor(counts, min(counts) // _FEWEST_HEADS)
    if shrink.head_widths:
        most = min(max(head_widths) // _NARROWEST_HEAD, width // heads // _NARROWEST_MODEL)
        head_width = _common_divisor(head_widths, most)
    return _Divisors(heads, head_width, counts, width)


def _common_divisor(numbers: list[int], most: int) -> int:
    """Return the largest common divisor of `numbers`, up to `most`, that leaves even numbers even.

    RoPE rotates pairs of channels, and heads must still divide into two groups.
    """
    common = math.gcd(*(x if x % 2 else x // 2 for x in numbers))
    return max((x for x in range(1, most + 1) if common % x == 0), default=1)


def _value(name: str, value: Any, shrink: Shrink, by: _Divisors) -> Any:
    if name in shrink.kept or name in ("id2label", "label2id"):
        return value
    if isinstance(value, dict):
        return _shrunk(value, shrink, _divisors(value, shrink) or by)
    if re.fullmatch(r".*token_(id|index)s?|.*_index", name) and "layer" not in name:
        return value if value is None else [1] if isinstance(value, list) else VOCABULARY - 1
    if re.search(r"dropout|pdrop|jitter|layerdrop", name) and isinstance(value, float):
        return 0.0
    if re.search(r"softcap|soft_cap|clip_qkv", name) and value:
        return 1.0
    if name in ("short_factor", "long_factor") and value:  # one for each rotary frequency
        return value[:: by.head_width]
    if name == "mrope_section" and value:  # how many RoPE frequencies each section gets
        firsts = [x // by.head_width for x in value[:-1]]
        return [*firsts, sum(value) // by.head_width - sum(firsts)]
    role = _role(name)
    return [_number(x, role, by) for x in value] if isinstance(value, list) else _number(value, role, by)


def _number(x: Any, role: Role | int, by: _Divisors) -> Any:
    if type(x) is not int or x <= 0 or role is Role.KEPT:
        return x
    if isinstance(role, int):
        return min(x, role)
    if role is Role.VOCABULARY:
        return VOCABULARY
    if role is Role.HEAD_WIDTH:
        return max(x // by.head_width, 1)
    if role is Role.WIDTH:
        # Some configs require the head count to divide the hidden size, even if they set a separate head width.
        # The experts' grouped matmuls need each matrix row to be a multiple of 16 bytes.
        unit = math.lcm(4, *(count // by.heads for count in by.counts if x == by.width and x % count == 0))
        return math.ceil(x / (by.heads * by.head_width * unit)) * unit
    if by.heads == 1:
        return x
    if role is Role.INDEXER_HEADS:  # with few heads, many keys score exactly 0, and ties break unpredictably
        return _INDEXER_HEADS
    return max(x // by.heads, 1) if role is Role.HEADS or x in by.counts else math.gcd(x, 2)
