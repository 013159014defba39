"""The dimensions of well-known checkpoints, as changes to transformers' default configurations.

They were recalled, not copied from the published config.json files. As a rough check, the table that `models.py` writes
gives each model's parameter count, which should match its name: 8.0B for Llama 3.1 8B.
"""

from typing import Any


def _sizes(layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, vocabulary: int, **more: Any) -> dict:
    names = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
    return dict(zip(names.split(), (layers, hidden, mlp, heads, kv_heads, vocabulary), strict=True)) | more


_MROPE = {"rope_type": "default", "rope_theta": 1e6}
_QWEN_3_MOE = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_QWEN_2_5_VL = {
    "text_config": _sizes(28, 3584, 18944, 28, 4, 152064, rope_parameters=_MROPE | {"mrope_section": [16, 24, 24]}),
    "vision_config": {"hidden_size": 1280},
}
_QWEN_3_VL = {
    "text_config": _sizes(36, 4096, 12288, 32, 8, 151936, rope_parameters=_MROPE | {"mrope_section": [24, 20, 20]}),
    "vision_config": {"out_hidden_size": 4096},
}
_GEMMA_3 = {
    "text_config": _sizes(62, 5376, 21504, 32, 16, 262208, head_dim=128, sliding_window=1024),
    "vision_config": {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
    },
}
_FALCON_H1 = {"head_dim": 128, "mamba_d_ssm": 3072, "mamba_n_heads": 24, "mamba_d_head": 128, "mamba_rms_norm": True}
_NEMOTRON_H = {"hybrid_override_pattern": "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"}

# For each checkpoint's name: its model type, and the values that differ from that type's default configuration.
PUBLISHED: dict[str, tuple[str, dict[str, Any]]] = {
    "Llama 3.1 8B": ("llama", _sizes(32, 4096, 14336, 32, 8, 128256)),
    "Llama 3.3 70B": ("llama", _sizes(80, 8192, 28672, 64, 8, 128256)),
    "Llama 4 Scout": ("llama4", {}),
    "Qwen2.5 7B": ("qwen2", _sizes(28, 3584, 18944, 28, 4, 152064)),
    "Qwen2.5-VL 7B": ("qwen2_5_vl", _QWEN_2_5_VL),
    "Qwen3 8B": ("qwen3", _sizes(36, 4096, 12288, 32, 8, 151936)),
    "Qwen3-30B-A3B": ("qwen3_moe", _sizes(48, 2048, 6144, 32, 4, 151936, **_QWEN_3_MOE)),
    "Qwen3-VL 8B": ("qwen3_vl", _QWEN_3_VL),
    "Qwen3.5 9B": ("qwen3_5", {}),
    "Qwen4†": ("qwen4", {}),
    "Qwen4-MoE†": ("qwen4_moe", {}),
    "Gemma 3 27B": ("gemma3", _GEMMA_3),
    "Gemma 4, unified†": ("gemma4_unified", {}),
    "Mistral Small 3.1 24B": ("mistral3", {}),
    "gpt-oss 20B": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),
    "Nemotron-H 8B": ("nemotron_h", _NEMOTRON_H),
    "Falcon-H1 7B": ("falcon_h1", _sizes(44, 3072, 12288, 12, 2, 130049, **_FALCON_H1)),
    "DeepSeek-V3.2": ("deepseek_v32", {}),
}
