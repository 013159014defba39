"""RoPE scaling, which lets a model take longer rows than it was built for."""

import json
import math
from typing import Any, Literal, NamedTuple

from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from longspan.engine.hf.embed_and_head import far_reaching_rope
from longspan.options.schema import WorkloadOptions
from longspan.utils.errors import Refused, first_line

_REPLY = 1024  # the room for a reply in a limit that an error suggests
_WITHOUT_LIMIT = ("default", "linear", "llama3")  # kinds of RoPE whose frequencies do not read max_position_embeddings


class Context(NamedTuple):
    limit: int | None  # the longest row that the model is made for, after scaling
    rope: dict[str, Any] | Literal["none"] | None  # the model's new RoPE parameters


def extend_context(config: PreTrainedConfig, options: WorkloadOptions) -> Context:
    """Apply `rope_scaling` and `max_model_len` to `config`, in place."""
    config = config.get_text_config(decoder=True)
    own = getattr(config, "max_position_embeddings", None)
    if options.rope_scaling in (None, "none") and (reach := _yarn_reach(config)):
        own = config.max_position_embeddings = reach
    if options.rope_scaling is None:
        most = dynamic_reach(config) or own
        if most and options.max_model_len and options.max_model_len > most:
            raise Refused(
                f"--max_model_len {options.max_model_len} is over the model's {most}. {way_to_extend(config)}"
            )
        return Context(options.max_model_len or own, None)

    present = far_reaching_rope(config)
    if not own or "rope_theta" not in present:
        if options.rope_scaling == "none":
            return extend_context(config, options.updated(rope_scaling=None))
        raise Refused(f"This {config.model_type} model has no rotary positions to scale. Leave out --rope_scaling.")
    if options.rope_scaling == "none":
        limit = options.max_model_len or max(own, options.max_length or 0)
        if present.get("rope_type", "default") in _WITHOUT_LIMIT or _yarn_reach(config):
            config.max_position_embeddings = max(own, limit)  # so that a server takes prompts of the trained length
        return Context(limit, "none")
    if isinstance(options.rope_scaling, str) and present.get("rope_type", "default") != "default":
        raise Refused(
            f"The model already scales positions ({present['rope_type']}), which --rope_scaling {options.rope_scaling} "
            "would undo. Leave the flag out, or give the whole new setting as JSON."
        )
    asked = options.rope_scaling
    rope: dict[str, Any] = {"rope_type": asked} if isinstance(asked, str) else dict(asked)
    rope.setdefault("rope_type", rope.pop("type", None))
    if not isinstance(rope["rope_type"], str) or rope["rope_type"] not in ROPE_INIT_FUNCTIONS:
        raise Refused(f"--rope_scaling needs a rope_type among {', '.join(ROPE_INIT_FUNCTIONS)}.")
    if "factor" not in rope:
        rope["factor"] = (options.max_model_len or options.max_length or own) / own
        if rope["factor"] <= 1:
            raise Refused(f"--rope_scaling needs a --max_model_len or --max_length above the model's {own}.")
    if type(rope.get("original_max_position_embeddings", own)) is not int:
        raise Refused("--rope_scaling needs a whole number as original_max_position_embeddings.")
    if type(rope["factor"]) not in (int, float) or not 1 <= rope["factor"] <= 10**9:
        raise Refused(f"--rope_scaling has the factor {rope['factor']!r}. Give a number of 1 or more, up to 1e9.")
    reach = round(rope["factor"] * rope.get("original_max_position_embeddings", own))
    if (options.max_model_len or 0) > max(reach, own):
        raise Refused(
            f"--max_model_len {options.max_model_len} is over the {reach} that a factor of {rope['factor']:g} reaches. "
            "Lower it, or give another --rope_scaling."
        )
    if rope["rope_type"] == "yarn":
        rope.setdefault("original_max_position_embeddings", own)
    kept = {key: present[key] for key in present if key.startswith(("rope_theta", "partial_rotary", "mrope"))}
    present.clear()
    present.update(kept | rope)
    limit = options.max_model_len or reach
    if rope["rope_type"] != "dynamic":  # dynamic scaling begins at max_position_embeddings, so that must stay
        config.max_position_embeddings = limit
    try:
        config.validate_rope()
    except (KeyError, TypeError, ValueError) as error:
        raise Refused(f"--rope_scaling is not valid: {first_line(error)}. See transformers' RoPE guide.") from error
    return Context(limit, dict(present))


def check_positions(config: PreTrainedConfig, longest: int, options: WorkloadOptions) -> None:
    """Refuse rows longer than the model is made for. `options` must come from a `Blueprint`."""
    config = config.get_text_config(decoder=True)
    limit = max(options.max_model_len or 0, dynamic_reach(config) or 0)
    if limit and longest > limit:
        remedy = "Raise --max_model_len." if options.rope_scaling else way_to_extend(config)
        raise Refused(
            f"The longest row has {longest:,} tokens, and the model is made for {limit:,}. {remedy} "
            f"To shorten the rows instead, set --max_length {limit} and a --truncation_strategy."
        )


def takes_any_length(config: PreTrainedConfig) -> bool:
    """Whether the model has rotary positions. Learned position embeddings cannot go past the end of their table."""
    return "rope_theta" in far_reaching_rope(config.get_text_config(decoder=True))


def way_to_extend(config: PreTrainedConfig) -> str:
    if not takes_any_length(config):
        return "Its positions cannot be extended."
    stretching = "--rope_scaling yarn" if takes_yarn(config) else "--rope_scaling as JSON with a larger factor"
    return f"Add {stretching} to stretch its positions, or --rope_scaling none to leave them as they are."


def dynamic_reach(config: PreTrainedConfig) -> int | None:
    """The length that dynamic RoPE scaling is made for, or None for other kinds of RoPE.

    Unlike other scalings, dynamic scaling leaves the unscaled limit in `max_position_embeddings`.
    """
    rope = far_reaching_rope(config)
    return round(rope["factor"] * config.max_position_embeddings) if rope.get("rope_type") == "dynamic" else None


def _yarn_reach(config: PreTrainedConfig) -> int | None:
    """The length that the model's own YaRN is made for, or None if it has none.

    Qwen's instructions add YaRN to config.json, and leave the unscaled limit in `max_position_embeddings`.
    """
    rope = far_reaching_rope(config)
    if rope.get("rope_type") != "yarn" or not rope.get("factor"):
        return None
    return max(round(rope["factor"] * rope["original_max_position_embeddings"]), config.max_position_embeddings)


def way_to_fit(config: PreTrainedConfig, options: WorkloadOptions, tokens: int) -> str:
    """The remedy for a prompt of `tokens` tokens that is over the limit. `options` must come from a `Blueprint`."""
    config, scaling, length = config.get_text_config(decoder=True), options.rope_scaling, tokens + _REPLY
    own = dynamic_reach(config) or getattr(config, "max_position_embeddings", None)
    most = (options.max_model_len if scaling else own) or length
    if tokens < most:
        length = min(length, most)
        flags = "" if tokens < (options.max_model_len or length) else f"--max_model_len {length} "
    elif isinstance(scaling, dict):
        larger = scaling | {"factor": float(math.ceil(scaling["factor"] * length / most))}
        flags = f"--rope_scaling '{json.dumps(larger)}' --max_model_len {length} "
    elif takes_any_length(config):
        flags = f"--rope_scaling {'yarn' if takes_yarn(config) and not scaling else 'none'} --max_model_len {length} "
    else:
        return "Shorten it: this model's positions cannot be extended"
    return f"Shorten it, or set {flags}--max_length {length}"


def takes_yarn(config: PreTrainedConfig) -> bool:
    """Whether `--rope_scaling yarn` can extend this model: it has rotary positions, and does not scale them yet."""
    rope = far_reaching_rope(config.get_text_config(decoder=True))
    return "rope_theta" in rope and rope.get("rope_type", "default") == "default"
