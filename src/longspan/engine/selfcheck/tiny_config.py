"""A configuration's small relative, with the same layers and switches, and every threshold within a short row."""

import copy
import re
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

VOCABULARY = 96
_HEAD = 16
# The first pattern that matches a whole name gives its value.
_SIZES: dict[str, Any] = {
    r".*vocab_size.*": VOCABULARY,
    r".*(hidden_layers|n_layers?|_layers|layer_id.*|_layer|_interval|_pattern|_step|_replace|_period|_offset)": None,
    r"hidden_size|n_embd|d_model|embedding_size|word_embed_proj_dim|out_hidden_size": 64,
    r"(max_position_embeddings|n_positions|n_ctx|max_seq_len.*|seq_length|max_target_positions)": 128,
    r"qk_head_dim": _HEAD,
    r"qk_(nope|rope)_head_dim|rotary_dim": _HEAD // 2,
    r"mamba_(d_head|head_dim)": 2 * _HEAD,
    r".*head_(dim|size).*|kv_channels|query_pre_attn_scalar": _HEAD,
    r".*(key_value|kv|key)_heads.*": 2,
    r".*heads?(_per_layer)?|n_head": 4,
    r".*(experts_per_tok.*|top_?k(_experts)?|moe_k)": 2,
    r"n_groups?|topk_group|mamba_n_groups|.*shared_experts?": 1,
    r".*experts?(_num)?": 4,
    r".*(intermediate|ffn|ff|mlp|inner|hidden).*|.*lora_rank": 32,
    r".*(window|chunk).*": 5,
}
_THRESHOLD = 8  # any other whole number above this may be a length at which something begins


def shrunk(config: PreTrainedConfig) -> PreTrainedConfig:
    """It may not make a valid model, for a family whose sizes are related in ways that their names do not tell."""
    values = _shrunk(config.to_dict(), config)
    return type(config).from_dict(copy.deepcopy(values))


def small_model(kind: type[PreTrainedModel], config: PreTrainedConfig, seed: int = 0) -> PreTrainedModel:
    """In fp32 with eager attention. Its weights are large enough that a wrong mask or a lost state shows."""
    generator = torch.Generator().manual_seed(seed)
    with torch.device("meta"):
        if kind._from_config(copy.deepcopy(config), attn_implementation="eager").num_parameters() > 5e7:
            raise ValueError("it stays large")
    with torch.device("cpu"), torch.random.fork_rng([]):
        model = kind._from_config(copy.deepcopy(config), attn_implementation="eager", dtype=torch.float32)
    # Each layer adds little to the hidden states, or a deep stack would blow rounding up into a difference.
    depth = getattr(config.get_text_config(), "num_hidden_layers", 1)
    ending_in_norms = tuple(
        name.split("post_feedforward")[0] for name in model.state_dict() if "post_feedforward" in name
    )
    norms, matrices = r"post_(attention|feedforward)_layernorm\.weight$", r"(o|out|down)_proj(\.weight)?$"
    with torch.no_grad():
        for name, x in model.named_parameters():
            noise = torch.randn(x.shape, generator=generator, device="cpu")
            if name.endswith(("A_log", "dt_bias")):  # a state that fades within a token would hide its loss
                x.copy_(noise / 2 - 1)
            else:
                x.copy_(noise * x.shape[-1] ** -0.5 if x.ndim > 1 else x + noise / 5)
            x /= 2 * depth if re.search(norms if name.startswith(ending_in_norms) else matrices, name) else 1
    return model.train()


def _shrunk(values: dict[str, Any], config: Any = None) -> dict[str, Any]:
    small = {name: _value(str(name), value) for name, value in values.items() if name != "quantization_config"}
    for name in ("num_key_value_heads", "num_kv_heads"):
        if values.get(name) and values[name] == values.get("num_attention_heads"):
            small[name] = small["num_attention_heads"]
    if "qk_rope_head_dim" in values and values.get("head_dim") == values["qk_rope_head_dim"]:
        small["head_dim"] = small["qk_rope_head_dim"]
    return small


def _value(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return value if name in ("id2label", "label2id") else _shrunk(value)
    if re.fullmatch(r".*token_(id|index)s?|.*_index", name):
        return value if value is None else [1] if isinstance(value, list) else VOCABULARY - 1
    if re.search(r"dropout|pdrop|jitter|layerdrop", name) and isinstance(value, float):
        return 0.0
    if re.search(r"softcap|soft_cap|clip_qkv", name) and value:
        return 1.0
    if name in ("short_factor", "long_factor", "mrope_section") and value:
        return {"mrope_section": [1, 1, 0]}.get(name, value[: _HEAD // 2])
    if "theta" in name:
        return value
    size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), _THRESHOLD)

    def cut(x: Any) -> Any:
        is_size = type(x) is int and size is not None and x > 0
        return x if not is_size else size if size in (64, VOCABULARY) else min(x, size)

    is_indices = "layer" in name and "per_layer" not in name
    if not isinstance(value, list):
        return cut(value)
    return value if is_indices else list(map(cut, value))
