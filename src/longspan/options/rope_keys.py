"""The keys of --rope_scaling as JSON. transformers passes over one that it does not know, and uses the default."""

from typing import Any

from longspan.utils.errors import Refused
from longspan.utils.text import did_you_mean

_SHARED = ("rope_type", "type", "factor", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
# Read by the code of some families, whatever the type.
_OF_FAMILIES = (
    *("mrope_section", "mrope_interleaved", "interleaved", "llama_4_scaling_beta", "max_position_embeddings"),
    *("alpha", "short_mscale", "long_mscale"),
)
_OF_TYPES = {
    "linear": (),
    "dynamic": (),
    "proportional": (),
    "yarn": ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    "longrope": ("attention_factor", "short_factor", "long_factor"),
    "llama3": ("low_freq_factor", "high_freq_factor"),
}


def check_rope_keys(rope: dict[str, Any]) -> None:
    """For what a user gives. A checkpoint's parameters may hold others, which came from its model."""
    kind = str(rope.get("rope_type", rope.get("type")))
    if kind not in _OF_TYPES:  # refused when the model is known, unless transformers has gained that type
        return
    known = [*_SHARED, *_OF_TYPES[kind], *_OF_FAMILIES]
    for key in sorted(rope.keys() - known):
        remedy = did_you_mean(key, known) or " Remove it."
        raise Refused(f"--rope_scaling has the key {key!r}, which {kind} scaling does not read.{remedy}")
