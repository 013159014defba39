"""Checks the keys of a JSON --rope_scaling, because transformers ignores an unknown key and uses the default value."""

from typing import Any

from longspan.utils.errors import Refused
from longspan.utils.text import did_you_mean

_SHARED = ("rope_type", "type", "factor", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
# Keys that some model families read, whatever the type of scaling.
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
    """Refuse unknown keys in the user's --rope_scaling. Do not use this on a checkpoint, whose model may add keys."""
    kind = str(rope.get("rope_type", rope.get("type")))
    if kind not in _OF_TYPES:  # an unknown type is refused later, with the model, unless transformers supports it
        return
    known = [*_SHARED, *_OF_TYPES[kind], *_OF_FAMILIES]
    for key in sorted(rope.keys() - known):
        remedy = did_you_mean(key, known) or " Remove it."
        raise Refused(f"--rope_scaling has the key {key!r}, which {kind} scaling does not read.{remedy}")
