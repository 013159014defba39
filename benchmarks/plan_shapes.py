"""The tests' families, with their mechanisms as they are and their sizes raised until they outweigh Python itself."""

from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging

from tests.families import FEATURES, bare_model

HEAD = 128
WORDS_PER_WIDTH = 16
COMMON = {"head_dim": HEAD, "max_position_embeddings": 4096, "initializer_range": 0.02, "pad_token_id": 0}
PATTERNS = ("layer_types", "layers_block_type", "indexer_types")


def own_sizes(width: int) -> dict[str, int]:
    """For the families that have these."""
    names = {
        "sliding_window attention_chunk_size floor_scale indexer_budget index_topk": 512,
        "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size": width // 2,
        "q_lora_rank kv_lora_rank": width // 4,
        "num_experts n_routed_experts": 8,
        "indexer_n_heads index_n_heads indexer_compress_ratio": 4,
        "linear_num_key_heads": width // HEAD // 2,
        "linear_num_value_heads": width // HEAD,
        "linear_key_head_dim linear_value_head_dim qk_nope_head_dim v_head_dim": HEAD,
        "indexer_head_dim index_head_dim hidden_size_per_layer_input": HEAD,
        "global_head_dim": 2 * HEAD,
        "qk_rope_head_dim hc_lowrank mamba_head_dim mamba_d_head": 64,
        "ssm_state_size mamba_d_state chunk_size mamba_chunk_size": 64,
        "mamba_num_heads mamba_n_heads": width // 64,
        "mamba_d_ssm": width,
        "n_groups": 2,
        "intermediate_size_mlp": 3 * width,
        "vocab_size_per_layer_input ngram_vocab_size_base": WORDS_PER_WIDTH * width,
    }
    return {name: size for several, size in names.items() for name in several.split()}


def sizes_for(family: str, width: int, repeats: int) -> dict[str, Any]:
    """Changes to the family's tiny configuration, whose layers are repeated so often."""
    tiny = FEATURES[family][0]
    sizes: dict[str, Any] = COMMON | {name: size for name, size in own_sizes(width).items() if name in tiny}
    sizes |= {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": WORDS_PER_WIDTH * width}
    sizes["num_attention_heads"] = max(4, width // HEAD)
    sizes |= {name: tiny[name] * repeats for name in PATTERNS if name in tiny}
    sizes["num_hidden_layers"] = tiny.get("num_hidden_layers", 2) * repeats
    if "kv_lora_rank" in tiny:  # latent attention has keys for every head, and rotates only a part of each
        sizes |= {"num_key_value_heads": sizes["num_attention_heads"], "head_dim": sizes["qk_rope_head_dim"]}
    if "mrope_section" in (rope := tiny.get("rope_parameters", {})):
        quarter = int(HEAD * rope.get("partial_rotary_factor", 1)) // 8
        sizes["rope_parameters"] = rope | {"mrope_section": [2 * quarter, quarter, quarter]}
    return sizes


def save_model(family: str, width: int, parameters: float, dtype: str, folder: Path) -> None:
    """With random weights, and as many layers as come nearest to so many `parameters`."""
    with torch.device("meta"):
        once, twice = (bare_model(family, **sizes_for(family, width, x)).num_parameters() for x in (1, 2))
    repeats = max(1, 1 + round((parameters - once) / (twice - once)))
    torch.manual_seed(0)
    logging.disable_progress_bar()
    bare_model(family, **sizes_for(family, width, repeats)).to(getattr(torch, dtype)).save_pretrained(folder)
