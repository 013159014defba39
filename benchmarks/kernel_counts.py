"""What the fused kernels for sparse attention and for experts save, counted on the simulated GPU at real shapes."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.launches import DEVICE, Counting, counted
from longspan.attention import sparse as plain
from longspan.attention import sparse_fused as fused
from longspan.attention.blockwise import Page
from longspan.engine.fused.experts import own_experts

LENGTH, TILE, BUDGET, SAMPLED = 131072, 8192, 2048, 64
# Query heads, K/V heads, channels, and how many neighbouring keys are selected together.
SPARSE_SHAPES = {"Qwen4-MoE": (16, 2, 256, 4), "DeepSeek-V3.2": (128, 128, 192, 1)}
MOST_BYTES, MOST_LAUNCHES = 0.25, 20
_STACKS = ["experts.gate_up_proj", "experts.down_proj"]


class Traffic(Counting):
    """Also adds up the bytes of every launch, matmuls included. A grouped matmul counts as on a card before Hopper."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before, name = self.counts["launches"], func.overloadpacket.__name__
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if self.counts["launches"] == before:
            return result
        touched = tree_leaves((args, result))
        if name in ("index", "index_select"):
            touched = [result] * 2
        elif name in ("index_add_", "index_copy_"):  # only the rows that are named are written, and for a sum also read
            touched = [args[3]] * (3 if name == "index_add_" else 2)
        elif name.startswith("new_") or name.endswith("_like"):
            touched = [result]
        self._add(touched)
        if name == "_grouped_mm":
            self.counts.update(launches=len(args[2]) - 1, loops=1, flops=2 * args[0].numel() * args[1].shape[-1])
        return result

    def launch(self, *arguments: Any, **sizes: Any) -> None:
        super().launch()
        self._add([*arguments, arguments[2] if sizes.get("ADDS") else None])  # it then reads its output too
        self.counts["flops"] += 2 * len(arguments[3]) * sizes["INPUTS"] * sizes["OUTPUTS"]

    def _add(self, values: Any) -> None:
        tensors = (x for x in values if isinstance(x, Tensor))
        self.counts["bytes"] += sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)


def plain_bytes(heads: int, kv_heads: int, dim: int, keys: int) -> float:
    """For one query that chooses among `keys` keys, in a forward and a backward pass."""
    if kv_heads > 4:  # all heads move the same bytes, and these would not fit the card
        return plain_bytes(4 * heads // kv_heads, 4, dim, keys) * kv_heads / 4
    with counted(Traffic) as counts:
        q, k = (torch.empty(*x, dim, device=DEVICE, dtype=torch.bfloat16) for x in ((SAMPLED, heads), (keys, kv_heads)))
        pages = [Page(0, k, k, *torch.empty(2, *k.shape, device=DEVICE))]
        selection, kernel = torch.empty(SAMPLED, BUDGET, device=DEVICE, dtype=torch.int32), plain.SparseKernel()
        with mock.patch.object(Tensor, "tolist", lambda _: [0, keys - 1, BUDGET]):  # what `blocks` reads of the values
            out, lse = kernel.attend(q, pages, selection, 1)
            kernel.attend_backward(q, q, pages, out, lse, selection, 1)
    return counts["bytes"] / SAMPLED


def fused_bytes(heads: int, kv_heads: int, dim: int, run: int, keys: int) -> float:
    """Likewise, from the lists of a random selection, in which neighbours share few keys. No cache is counted on."""
    starts = torch.rand(SAMPLED, keys // run).topk(BUDGET // run).indices * run
    selection = (starts.unsqueeze(2) + torch.arange(run)).flatten(1)
    queries_each, keys_each = fused.block_sizes(heads // kv_heads)
    partners = sum(len(block.unique()) for block in selection.split(queries_each)) / SAMPLED
    listings = sum(len(row.unique()) for row in selection // keys_each) / SAMPLED

    def lists(entries: float) -> tuple[float, int]:
        """Masks are zeroed and read, the selection is read for each part of the page, and each pair sets a bit."""
        parts = math.ceil(entries * TILE / fused._PAIRS)
        return 16 * entries + BUDGET * (4 * parts + 16), parts

    by_query, parts = lists(LENGTH / queries_each)
    by_query += partners * (4 + kv_heads * (4 * dim + 12)) + math.ceil(parts * keys / LENGTH) * heads * dim * 12
    by_key = lists(LENGTH / keys_each)[0] + listings * (4 + heads * (4 * dim + 20)) + keys / TILE * kv_heads * dim * 20
    return 2 * by_query + by_key + heads * dim * 40  # the last: casts, zeros and `expected`, as in the plain kernel


def sparse() -> Iterator[str]:
    torch.manual_seed(0)
    yield f"| Shape | Plain, TB for a layer at {LENGTH:,} tokens | Fused | Share |\n|---|--:|--:|--:|"
    places = range(TILE // 2, LENGTH, TILE)  # the middle of each tile
    for name, (*heads, run) in SPARSE_SHAPES.items():
        before = sum(plain_bytes(*heads, keys) for keys in places) * TILE / 1e12
        after = sum(fused_bytes(*heads, run, keys) for keys in places) * TILE / 1e12
        yield f"| {name} | {before:.1f} | {after:.1f} | {after / before:.2f} |"
        if after > MOST_BYTES * before:
            yield f"Missed target: at most {MOST_BYTES} of the bytes"


def count_experts(tuning: str, is_fused: bool) -> list[Counter[str]]:
    """Count a tile's forward pass, its recomputation and its backward pass through one layer's experts."""
    config = AutoConfig.from_pretrained(Path(__file__).parent / "shapes/qwen3-30b-a3b", num_hidden_layers=1)
    with counted(), DEVICE:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(tuning == "trained")
        layer = model.model.layers[0]
        if tuning == "with LoRA":
            get_peft_model(model, LoraConfig(target_parameters=_STACKS))
        x, shares = (torch.empty(TILE, size, dtype=torch.bfloat16).requires_grad_() for size in (config.hidden_size, 8))
        chosen = torch.empty(TILE, 8, dtype=torch.long)
    model.set_experts_implementation("auto" if is_fused else "grouped_mm")
    found = []
    for is_again in (False, True):
        running = own_experts(layer, model.config, True, is_again) if is_fused else nullcontext()
        with running, torch.set_grad_enabled(is_again), counted(Traffic) as counts:
            out = layer.mlp.experts(x, chosen, shares)
        found.append(counts)
    with counted(Traffic) as counts:
        torch.autograd.grad(out, [x, shares, *(x for x in layer.mlp.experts.parameters() if x.requires_grad)], x)
    return [*found, counts]


def experts() -> Iterator[str]:
    yield "| Experts | Code | Launches: forward, again, backward | Waits | TFLOP | GB |\n|---|---|--:|--:|--:|--:|"
    for tuning, is_fused in itertools.product(("frozen", "with LoRA", "trained"), (False, True)):
        passes = count_experts(tuning, is_fused)
        launches, total = [x["launches"] for x in passes], sum(passes, Counter())
        waits, code = total["waits"] + total["loops"], "fused" if is_fused else "transformers"
        work = f"{total['flops'] / 1e12:.2f} | {total['bytes'] / 1e9:.1f}"
        yield f"| {tuning} | {code} | {', '.join(map(str, launches))} | {waits} | {work} |"
        if is_fused and (waits or max(launches) > MOST_LAUNCHES):
            yield f"Missed target: at most {MOST_LAUNCHES} launches in each pass, and no wait"
