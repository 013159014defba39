"""Tiny checkpoints with stacked experts, in FP8 and in MXFP4, each with a plain twin of dequantised weights.

The twins are made by bitsandbytes and transformers, with none of longspan's code.
"""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.families import family_model
from tests.helpers import byte_tokenizer, stock_model

SIZES = {"vocab_size": 260, "initializer_range": 0.15}
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
BLOCK = (8, 16)


def saved(model, folder):
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def plain_checkpoint(folder, family="qwen3_moe", **changes):
    experts = {"qwen3_moe": {"num_experts": 8}, "gpt_oss": {"num_local_experts": 8, "intermediate_size": 64}}
    return saved(family_model(family, **SIZES | experts.get(family, {}) | changes), folder)


def through_4_bits(origin, folder, experts=True, quant_type="nf4", nested=True, dtype=torch.float32, device="cpu"):
    """Round the weights to 4 bits and back, on `device`: bitsandbytes may round a scale differently on another."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    model = stock_model(origin, dtype=dtype)
    layers = model.model.layers
    matrices = [x.weight.data for x in layers.modules() if type(x) is torch.nn.Linear]
    stacks = [x.data for name, x in layers.named_parameters() if experts and name.endswith(tuple(EXPERTS))]
    matrices += [matrix for stack in stacks for matrix in stack]
    for matrix in matrices:
        # Flat, because with AVX-512 bitsandbytes 0.50 misreads rows that are not whole blocks of 64.
        packed = quantize_4bit(matrix.flatten().to(device), compress_statistics=nested, quant_type=quant_type)
        matrix.copy_(dequantize_4bit(*packed).view_as(matrix))
    return saved(model, folder)


def rewritten(origin, folder, tensors, quantization_config=None):
    shutil.copytree(origin, folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if quantization_config:
        config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization_config}
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def fp8_tensors(origin, block=BLOCK):
    """FP8 tensors as Qwen3 and DeepSeek-V3 store them, and their dequantised values. No `block` means one scale."""
    stored, values = (load_file(origin / "model.safetensors") for _ in range(2))
    for key in [x for x in stored if "_proj" in x and x.endswith(".weight")]:
        matrix, (height, width) = stored[key], block or stored[key].shape
        scales = torch.nn.functional.max_pool2d(matrix.abs()[None], (height, width), ceil_mode=True)[0] / 448
        each = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[: len(matrix), : matrix.shape[1]]
        stored[key] = (matrix / each).to(torch.float8_e4m3fn)
        stored[f"{key}_scale_inv"] = scales if block else scales.reshape(())
        values[key] = stored[key].float() * each
    return stored, values


def fp8_checkpoint(origin, folder, block=BLOCK, tensors=None):
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": block}
    return rewritten(origin, folder, tensors or fp8_tensors(origin, block)[0], config)


def mxfp4_checkpoint(origin, folder):
    """MXFP4 experts in gpt-oss's published format. The values are random, so every 4-bit code occurs."""
    tensors, generator = load_file(origin / "model.safetensors"), torch.Generator().manual_seed(0)
    for key in [x for x in tensors if x.endswith(tuple(EXPERTS))]:
        count, rows, columns = tensors.pop(key).shape
        shape, how = (count, columns, rows // 32), {"dtype": torch.uint8, "generator": generator}
        tensors[f"{key}_blocks"] = torch.randint(256, (*shape, 16), **how)
        tensors[f"{key}_scales"] = torch.randint(121, 125, shape, **how)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return rewritten(origin, folder, tensors, {"quant_method": "mxfp4", "modules_to_not_convert": skipped})


def dequantised_by_transformers(packed, origin, folder):
    config = AutoConfig.from_pretrained(packed)
    config.quantization_config["dequantize"] = True
    found = stock_model(packed, config=config)
    (model := stock_model(origin)).load_state_dict(found.state_dict())
    return saved(model, folder)
