"""Build each model type from transformers' default configuration, and complete the defaults that do not run."""

import copy
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedModel

from longspan.models.source import Source

_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
_INDEXER |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_COMPASS = {"rope_parameters": {"full_attention": _ROPE}}
_GLM_4V = {"text_config": {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [8, 12, 12]}}}
# Values that are missing or inconsistent in a default configuration. A real checkpoint's config.json supplies them.
FILLED: dict[str, dict[str, Any]] = {
    "aya_vision": {"vision_config": {"model_type": "siglip_vision_model"}},
    "cohere_compass": {"text_config": _COMPASS},
    "cohere_compass_text": _COMPASS,
    "dbrx": {"attn_config": {"kv_n_heads": 8, "clip_qkv": 8.0, "rope_theta": 500000.0}},
    "deepseek_ocr2": {"text_config": {"mlp_layer_types": ["dense", *["sparse"] * 31], "num_experts_per_tok": 6}},
    "emu3": {"vocabulary_map": {"<image>": 151643, "<|extra_200|>": 151846}},
    "gemma4": {"vision_config": {}},
    "gemma4_unified": {"vision_config": {}},
    "glm46v": _GLM_4V,
    "glm4v": _GLM_4V,
    "glm4v_moe": {"text_config": {"head_dim": 128}},
    "glmga": _GLM_4V,
    "hunyuan_vl": {"text_config": {"head_dim": 128, "rope_parameters": _ROPE | {"mrope_section": [16] * 4}}},
    "qwen3_omni_moe_thinker": {"text_config": {"head_dim": 128}},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 64, "moe_topk": 8},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "4/8"},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
}


def default_model(family: str) -> PreTrainedModel:
    """Build a model of this type without weights, as the class that the commands would load."""
    config = AutoConfig.for_model(family, **copy.deepcopy(FILLED.get(family, {})))
    with torch.device("meta"):
        return Source(family, config, None).auto_class.from_config(config)
