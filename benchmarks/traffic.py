"""What a layer costs besides its attention kernel or delta rule, counted on the simulated GPU: a dense and a hybrid."""

import gc
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

import longspan
from benchmarks.launches import DEVICE, SHAPE, TILE, count_call, counted
from longspan.attention.check import Heads
from longspan.attention.select import choose_kernel
from longspan.engine.fused.liger_check import choose_liger
from longspan.engine.hf.structure import sizes_of
from tests.simulated_gpu import fla

LAYERS = [("qwen2.5-7b", "full_attention"), ("qwen3.5-9b", "full_attention"), ("qwen3.5-9b", "linear_attention")]


class _NoRule(torch.autograd.Function):
    """Makes only the copies that FLA makes of tensors that are not contiguous."""

    @staticmethod
    def forward(ctx: Any, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.save_for_backward(*(whole := [x.contiguous() for x in inputs]))
        return torch.empty_like(whole[2]), torch.empty_like(whole[5])

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor, ...]:
        grad.contiguous()
        return tuple(map(torch.empty_like, ctx.saved_tensors))


def count_layer(shape: str, kind: str) -> Counter[str]:
    """What one more layer of `kind` adds for one more tile."""
    total: Counter[str] = Counter()
    for layers in (2, 3):
        gc.collect()  # the last model
        kinds = [kind] * (layers - 1) + ["full_attention"]
        config = AutoConfig.from_pretrained(SHAPE.parent / shape, num_hidden_layers=layers, layer_types=kinds)
        choose_kernel("flash_attention_2", Heads(DEVICE, torch.bfloat16, *sizes_of(config)[:3]))
        assert choose_liger(None, config, DEVICE, torch.bfloat16).is_on  # the checks need real numbers
        with counted(), DEVICE:
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            lora = LoraConfig(r=8, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM")
            model = get_peft_model(model, lora, autocast_adapter_dtype=False).train()
        longspan.prepare(model, TILE, attn_impl="flash_attention_2")
        for tiles in (2, 3):
            (total.subtract if (layers + tiles) % 2 else total.update)(count_call(model, tiles, "cpu"))
        del model
    return total


def traffic() -> Iterator[str]:
    yield "| Layer | Launches for a tile | MFLOP for a token | KiB moved for a token |\n|---|--:|--:|--:|"
    with mock.patch.object(fla, "Kernel", _NoRule), mock.patch("longspan.engine.fused.fla_check._find_fault") as fault:
        fault.return_value = None
        for shape, kind in LAYERS:
            counts = count_layer(shape, kind)
            each = f"{counts['flops'] / TILE / 1e6:,.0f} | {counts['moved'] / TILE / 1024:,.0f}"
            yield f"| {shape}, {kind.replace('_', ' ')} | {counts['launches']} | {each} |"
