"""CPU time of a tiled step of a narrowed Qwen3-30B-A3B, with transformers' code for the experts and with longspan's."""

import time
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

import longspan
from benchmarks.gpu_check.model import SHAPES

SIZES = {"hidden_size": 512, "moe_intermediate_size": 192, "num_attention_heads": 8, "num_key_value_heads": 1}
SIZES |= {"num_hidden_layers": 2, "vocab_size": 2048}
TOKENS, TILE, REPEATS = 2048, 1024, 3
ON_ATTENTION: dict[str, Any] = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
ON_EXPERTS = ON_ATTENTION | {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def seconds(lora: dict[str, Any] | None) -> list[float]:
    """Return the least time with each implementation. They take turns."""
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(SHAPES / "qwen3-30b-a3b", **SIZES)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(**lora)) if lora else model
    longspan.prepare(model.train(), tile_size=TILE, keep_layers=0, keep_attention=True, offload="none")
    ids, times = torch.randint(config.vocab_size, (1, TOKENS)), []
    for implementation in ("grouped_mm", "auto") * REPEATS:
        model.set_experts_implementation(implementation)
        start = time.process_time()
        model(input_ids=ids, labels=ids).loss.backward()
        times.append(time.process_time() - start)
    return [min(times[::2]), min(times[1::2])]


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Experts | transformers' code, s | longspan's, s |\n|---|--:|--:|")
    for name, lora in (("frozen", ON_ATTENTION), ("with LoRA", ON_EXPERTS), ("trained", None)):
        print(f"| {name} | {' | '.join(f'{x:.2f}' for x in seconds(lora))} |", flush=True)
