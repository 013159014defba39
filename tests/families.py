"""A tiny model of each tested family, with its features turned up, and what switches each of them off."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.helpers import VOCABULARY, tiny_config, with_lora

WIDE = {"sliding_window": 500}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARED = {"shared_expert_intermediate_size": 16}
LINEAR = {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "num_hidden_layers": 3}
LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 4}
LINEAR |= {"head_dim": 16, "initializer_range": 0.1}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
GEMMA_4 = {"num_hidden_layers": 5, "num_kv_shared_layers": 3, "global_head_dim": 16, "sliding_window": 5}
GEMMA_4 |= {"layer_types": ["sliding_attention", "full_attention", *["sliding_attention"] * 2, "full_attention"]}
GEMMA_4 |= {"vocab_size_per_layer_input": VOCABULARY, "final_logit_softcapping": 2.0}
# With narrow per-layer inputs, the stock model's own fp32 gradients are as far from fp64's as the tolerance allows.
GEMMA_4 |= {"hidden_size_per_layer_input": 16}
LATENT = {"q_lora_rank": 12, "kv_lora_rank": 10, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 6}
LATENT |= {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4}
GPT_2 = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "scale_attn_by_inverse_layer_idx": True}
CHUNKED = {"attention_chunk_size": 6, "floor_scale": 4, "attn_scale": 0.5, "no_rope_layer_interval": 2}
CHUNKED |= {"num_local_experts": 2, "intermediate_size_mlp": 16}
# With few heads an indexer gives many keys a score of exactly 0, and top-k may break such ties either way.
QWEN_4 = LINEAR | {"layer_types": ["indexed_attention", "linear_attention", "indexed_attention"], "hc_lowrank": 8}
QWEN_4 |= {"indexer_n_heads": 24, "indexer_head_dim": 8, "indexer_budget": 6, "indexer_compress_ratio": 3}
QWEN_4 |= {"rope_parameters": MROPE, "hc_count": 2}
NGRAMS = {"ple_layer_ids": [2], "ngram_vocab_size_base": 50, "heads_per_ngram": 2, "eos_token_id": 3}
NGRAMS |= {"split_ngram_parts": 2}
INDEXED = EXPERTS | LATENT | {"index_n_heads": 24, "index_head_dim": 12, "index_topk": 5}
NEMOTRON_H = {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"], "num_hidden_layers": 4}
NEMOTRON_H |= {"mamba_num_heads": 6, "mamba_head_dim": 4, "n_groups": 3, "ssm_state_size": 4, "chunk_size": 3}
NEMOTRON_H |= {"n_routed_experts": 4, "moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 16}
FALCON_H1 = {"mamba_d_ssm": 16, "mamba_n_heads": 4, "mamba_d_head": 4, "mamba_d_state": 4, "mamba_chunk_size": 3}
FALCON_H1 |= {"ssm_in_multiplier": 1.5, "ssm_out_multiplier": 0.7, "attention_out_multiplier": 0.7}
QWEN_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32, "depth": 1}
VISION = {
    "gemma3": {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "image_size": 8, "patch_size": 4},
    "mistral3": {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "head_dim": 8},
    "gemma4_unified": {"mm_embed_dim": 8, "output_proj_dims": 8, "mm_posemb_size": 4, "patch_size": 2},
    "qwen3_vl": QWEN_VISION | {"deepstack_visual_indexes": [0]},
    **dict.fromkeys(["qwen3_5", "qwen4", "qwen4_moe", "qwen2_5_vl"], QWEN_VISION),
}
UNIFIED = MIXED | {"global_head_dim": 16, "use_bidirectional_attention": "vision", "initializer_range": 0.1}
UNIFIED |= {"pad_token_id": 0}
SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}

# The configuration, and changes to it that each switch one feature off.
FEATURES = {
    "llama": (
        {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 100.0}},
        [{"rope_parameters": None}],
    ),
    "qwen2": ({"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}, [WIDE]),
    "qwen3": ({"use_sliding_window": True, "sliding_window": 1, "max_window_layers": 1}, [WIDE]),
    "mistral": ({"sliding_window": 11}, [WIDE]),
    "phi3": ({"sliding_window": 5}, [WIDE]),
    "olmo2": ({"rms_norm_eps": 0.5}, [{"rms_norm_eps": 1e-6}]),
    "glm4": ({"partial_rotary_factor": 0.5}, [{"partial_rotary_factor": 1.0}]),
    "gpt2": (GPT_2, [{"scale_attn_by_inverse_layer_idx": False}]),
    "granite": (
        {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2},
        [
            {f"{name}": 1.0}
            for name in ("embedding_multiplier", "logits_scaling", "residual_multiplier", "attention_multiplier")
        ],
    ),
    "cohere": ({"logit_scale": 0.5, "use_qk_norm": True}, [{"logit_scale": 1.0}, {"use_qk_norm": False}]),
    "gemma2": (
        MIXED | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 30},
        [WIDE, {"attn_logit_softcapping": None}, {"final_logit_softcapping": None}, {"query_pre_attn_scalar": 8}],
    ),
    "gemma3_text": (MIXED | {"query_pre_attn_scalar": 12}, [WIDE, {"query_pre_attn_scalar": 8}]),
    "gemma3": (MIXED | {"query_pre_attn_scalar": 12}, [WIDE]),
    "gemma4_text": (
        GEMMA_4 | {"initializer_range": 0.1},
        [WIDE, {"num_kv_shared_layers": 0}, {"hidden_size_per_layer_input": 0}, {"final_logit_softcapping": None}],
    ),
    "gpt_oss": (MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2}, [WIDE]),
    "deepseek_v3": (EXPERTS | LATENT, [{"rope_interleave": False}]),
    "mixtral": ({"num_local_experts": 4, "sliding_window": 9}, [WIDE, {"num_experts_per_tok": 1}]),
    "qwen2_moe": (EXPERTS | SHARED | MIXED | {"use_sliding_window": True}, [WIDE]),
    "qwen3_moe": (EXPERTS | {"norm_topk_prob": True}, [{"norm_topk_prob": False}]),
    "qwen3_next": (EXPERTS | SHARED | LINEAR, [{"linear_conv_kernel_dim": 1}]),
    "qwen3_5_text": (LINEAR | {"rope_parameters": MROPE}, [{"linear_conv_kernel_dim": 1}]),
    "qwen3_5": (LINEAR | {"rope_parameters": MROPE}, [{"linear_conv_kernel_dim": 1}]),
    "qwen3_5_moe_text": (EXPERTS | SHARED | LINEAR | {"rope_parameters": MROPE}, [{"linear_conv_kernel_dim": 1}]),
    "llama4_text": (CHUNKED, [{"attention_chunk_size": 500}, {"attn_temperature_tuning": False}]),
    "qwen4_text": (QWEN_4, [{"indexer_budget": 600}, {"indexer_compress_ratio": 1}]),
    "qwen4": (QWEN_4, [{"indexer_budget": 600}]),
    "qwen4_moe_text": (EXPERTS | SHARED | QWEN_4 | NGRAMS, [{"indexer_budget": 600}, {"ple_layer_ids": []}]),
    "qwen4_moe": (EXPERTS | SHARED | QWEN_4 | NGRAMS, [{"ple_layer_ids": []}]),
    "qwen4_exp_text": (EXPERTS | SHARED | QWEN_4 | {"indexer_kv_heads": 1}, [{"indexer_budget": 600}]),
    "deepseek_v32": (INDEXED, [{"index_topk": 500}]),
    "glm_moe_dsa": (
        INDEXED | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
        [{"index_topk": 500}, {"indexer_types": ["full"] * 3}],
    ),
    "nemotron_h": (NEMOTRON_H, [{"conv_kernel": 1}]),
    "falcon_h1": (FALCON_H1, [{"ssm_out_multiplier": 0.0}, {"attention_out_multiplier": 0.0}]),
    "qwen3_vl": (SECTIONS, [{"rope_parameters": SECTIONS["rope_parameters"] | {"rope_theta": 1e6}}]),
    "qwen2_5_vl": (SECTIONS | MIXED | {"use_sliding_window": True}, [WIDE]),
    "mistral3": ({"sliding_window": 11}, [WIDE]),
    "gemma4_unified": (UNIFIED, [WIDE]),
}


def bare_model(family, **changes):
    """As transformers initialises it."""
    changes, kind = FEATURES[family][0] | changes, AutoModelForCausalLM
    text = "mistral" if family == "mistral3" else f"{family}_text"
    config = tiny_config(text if family in VISION else family, **changes)
    if family in VISION:
        vision = VISION[family] | {"num_hidden_layers": 1}
        more = {"mm_tokens_per_image": 4, "tie_word_embeddings": False}
        config = AutoConfig.for_model(family, text_config=config.to_dict(), vision_config=vision, **more)
        kind = AutoModelForImageTextToText
    return kind.from_config(config, attn_implementation="eager")


def family_model(family, lora=False, device="cpu", **changes):
    torch.manual_seed(0)
    model = bare_model(family, **changes)
    with torch.no_grad():
        for name, x in model.named_parameters():
            if name.endswith(("A_log", "dt_bias")):  # a state that lasts for several tiles
                x.normal_(-1.5, 0.5)
            elif x.ndim == 1 or not x.any():
                x.add_(torch.randn_like(x), alpha=1 if "sinks" in name else 0.2)
    names = [n for n, x in model.get_decoder().named_modules() if type(x).__name__ in ("Linear", "Conv1D")]
    targets = {name.rpartition(".")[2] for name in names} - {"gate"}
    targets -= {"out_proj"} if family in ("nemotron_h", "falcon_h1") else set()  # which PEFT refuses
    return (with_lora(model, target_modules=sorted(targets)) if lora else model).to(device).train()
