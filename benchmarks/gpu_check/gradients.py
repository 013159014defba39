"""Half-precision gradients of two layers, with the default kernels, against the stock model's in fp32.

Its argument is the kind of model: `dense` (the default), `hybrid` or `experts`.
"""

import copy
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import longspan
from benchmarks.gpu_check import FAILED, INCOMPLETE, PASSED, finish
from benchmarks.gpu_check.machine import DEVICE, DTYPE, IS_REAL, SHAPE, TILE
from benchmarks.gpu_check.model import build, kernel_faults, random_row
from longspan.attention.check import Heads
from longspan.attention.select import choose_kernel
from longspan.engine.fused.checking import INSTALL
from longspan.engine.fused.fla_check import choose_fla
from longspan.engine.fused.liger_check import choose_liger
from longspan.engine.hf.delta_rule import forward_with, rule_mixers
from longspan.engine.hf.structure import layers_of, sizes_of
from longspan.sizing.report import describe_recurrence

ROWS = {"round": [2 * TILE], "ragged": [2 * TILE + TILE * 7 // 8], "packed": [TILE // 5, TILE * 9 // 4, 3, TILE // 3]}
SETTINGS = {"recomputed": {"keep_layers": 0}, "kept": {"keep_layers": 2}, "offloaded": {"offload": "cpu"}}
SETTINGS |= {"one input held": {"keep_inputs": 1, "offload": "cpu"}}
# Against the stock model's own distance from fp32 in this dtype: of all gradients together, and of any one tensor.
MOST, MOST_OF_ONE = 1.5, 2.0
_NARROW = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
_NARROW |= {"head_dim": 16, "initializer_range": 0.1}
# Each kind's shape, the changes that leave it two layers, and those for a rehearsal.
KINDS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "dense": (SHAPE, {"layer_types": ["full_attention"] * 2}, {}),
    "hybrid": (
        "qwen3.5-9b",
        {"layer_types": ["linear_attention", "full_attention"]},
        _NARROW | {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 16},
    ),
    "experts": ("qwen3-30b-a3b", {}, _NARROW | {"moe_intermediate_size": 16, "num_experts": 16}),
}
SCALE = 1024.0  # which keeps fp16 gradients in range

Gradients = dict[str, Tensor]


def stock_gradients(model: Any, rows: Sequence[Tensor]) -> Gradients:
    count = sum(row.numel() - 1 for row in rows)
    for row in rows:
        (model(input_ids=row, labels=row, num_items_in_batch=count, use_cache=False).loss * SCALE).backward()
    return _taken(model)


def tiled_gradients(model: Any, rows: Sequence[Tensor], **settings: Any) -> Gradients:
    ids = torch.cat(list(rows), 1)
    positions = torch.cat([torch.arange(row.numel(), device=DEVICE) for row in rows]).unsqueeze(0)
    longspan.prepare(model, tile_size=TILE, **settings)
    (model(input_ids=ids, labels=ids.where(positions > 0, -100), position_ids=positions).loss * SCALE).backward()
    return _taken(longspan.unprepare(model))


def _taken(model: Any) -> Gradients:
    found = {name: x.grad.double() for name, x in model.named_parameters() if x.requires_grad}
    model.zero_grad()
    return found


def compare(model: Any, exact: Any, case: str) -> bool:
    rows = [random_row(model, length) for length in ROWS[case]]
    wanted = stock_gradients(exact, rows)
    norm = torch.stack([x.norm() for x in wanted.values()]).norm()

    def errors(found: Gradients) -> Tensor:
        return torch.stack([(found[name] - x).norm() for name, x in wanted.items()]) / norm

    theirs, passes = errors(stock_gradients(model, rows)), True
    for name, settings in SETTINGS.items():
        ours = errors(tiled_gradients(model, rows, **settings))
        worst = (ours / theirs).max()
        is_close = bool(ours.norm() <= MOST * theirs.norm() and worst <= MOST_OF_ONE)
        cells = " + ".join(map(str, ROWS[case])), name, f"{ours.norm():.1e}", f"{theirs.norm():.1e}", f"{worst:.2f}"
        print(f"| {case} | {' | '.join(cells)} | {'yes' if is_close else 'NO'} |")
        passes &= is_close
    return passes


def main(kind: str = "dense") -> int:
    shape, changes, narrow = KINDS[kind]
    # With 7B's vocabulary the stock model's fp32 logits alone would fill a 24 GB card.
    model = build(shape, num_hidden_layers=2, vocab_size=4 * TILE, **changes, **{} if IS_REAL else narrow)
    exact = copy.deepcopy(model).float()
    exact.set_attn_implementation(_ungrouped_sdpa())
    exact.gradient_checkpointing_enable({"use_reentrant": False})
    for mixer, rule in (each for layer in layers_of(exact.get_base_model()) for each in rule_mixers(layer)):
        mixer.forward = forward_with(mixer, rule, rule.plain)  # FLA would round the reference to TF32
    with kernel_faults() as faults:
        kernel, reason = choose_kernel("auto", Heads(DEVICE, DTYPE, *sizes_of(model.config)[:3]))
        liger = choose_liger(None, model.config, DEVICE, DTYPE)
        print(f"Attention: {kernel.name} ({reason}). Liger: {'on' if liger.is_on else 'off'} ({liger.reason}).\n")
        if fla := choose_fla(model.get_base_model(), DEVICE, DTYPE):
            print(f"Recurrence: {describe_recurrence(fla)}.\n")
        print(f"Errors in {DTYPE}, relative to the stock model's gradients in fp32.\n")
        print("| Row | Tokens | Activations | longspan | Stock | Worst tensor, over stock's | Passes |")
        print("|---|---|---|--:|--:|--:|---|")
        passes = [compare(model, exact, case) for case in (ROWS if kind == "dense" else list(ROWS)[-1:])]
    return FAILED if faults or not all(passes) else INCOMPLETE if fla and fla.reason == INSTALL else PASSED


def _ungrouped_sdpa() -> str:
    """In fp32 no fused CUDA kernel takes grouped heads, and transformers' SDPA would hold all scores."""
    from transformers import AttentionInterface

    def attend(_: Any, q: Tensor, k: Tensor, v: Tensor, *__: Any, scaling: float, **___: Any) -> tuple[Tensor, None]:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling)
        return out.transpose(1, 2).contiguous(), None

    AttentionInterface.register("ungrouped", attend)
    return "ungrouped"


if __name__ == "__main__":
    finish(main(*sys.argv[1:]))
