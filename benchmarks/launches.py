"""Kernel launches and host waits of Qwen2.5-7B's shape, counted on the simulated GPU with the arithmetic left out."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

import longspan
from longspan.attention.check import Heads
from longspan.attention.select import choose_kernel
from longspan.engine.fused.liger_check import choose_liger
from longspan.engine.hf.structure import sizes_of
from longspan.engine.planner.meter import work_of
from longspan.engine.tiled import attention
from tests.simulated_gpu.card import card, library

SHAPE, TILE, MOST_LAUNCHES = Path(__file__).parent / "shapes/qwen2.5-7b", 4096, 170
DEVICE = torch.device("cuda", 0)
_NO_LAUNCH = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "set_"}
_MAY_WAIT = {"_local_scalar_dense", "nonzero", "equal", "masked_select"}


class Counting(TorchDispatchMode):
    """Each op on the device is a launch, and leaves its result unwritten. What could make the host wait does run."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.kind = "launches"

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        leaves = tree_leaves((args, kwargs))
        places = {x.device.type for x in leaves if isinstance(x, torch.Tensor) and (x.ndim or x.is_cuda)}
        places |= {x.type for x in leaves if isinstance(x, torch.device)}
        if "cuda" not in places or func.is_view or name in _NO_LAUNCH:
            return func(*args, **kwargs)
        self.counts[self.kind] += 1
        result = self._run(func, args, kwargs, places)
        if self.kind == "launches":
            work = work_of(func.overloadpacket, args, _tensors(leaves), _tensors(result))
            self.counts.update(flops=int(work.flops), moved=int(work.moved))
        return result

    def _run(self, func: Any, args: Any, kwargs: Any, places: set[str]) -> Any:
        if "cpu" in places or func.overloadpacket.__name__ in _MAY_WAIT:
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            return kwargs.get("out", kwargs.get("grad_input", args[0]))
        args, kwargs = tree_map_only(torch.Tensor, lambda x: _unwritten(x, "meta"), (args, kwargs))
        result = func(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        return tree_map_only(torch.Tensor, lambda x: _unwritten(x, DEVICE), result)

    def launch(self, *args: Any, **kwargs: Any) -> None:
        self.counts[self.kind] += 1
        self.counts["moved"] += sum(x.nbytes for x in _tensors((args, kwargs)))

    def in_attention(self, function: Callable[..., Any], *args: Any) -> Any:
        with mock.patch.object(self, "kind", "attention"):
            return function(*args)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _unwritten(x: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)


@contextmanager
def counted(kind: type[Counting] = Counting) -> Iterator[Counter[str]]:
    waits = card.waits
    with ExitStack() as stack:
        library.set_poison(False)  # memory that is never written takes no room
        stack.callback(library.set_poison, True)
        mode = stack.enter_context(kind())
        stack.enter_context(mock.patch("triton.runtime.jit.JITFunction.run", mode.launch))
        for name in ("attend", "attend_backward"):
            stack.enter_context(
                mock.patch.object(attention, name, partial(mode.in_attention, getattr(attention, name)))
            )
        yield mode.counts
    mode.counts["waits"] = card.waits - waits


def build(layers: int, dropout: float) -> Any:
    gc.collect()  # the last model
    config = AutoConfig.from_pretrained(SHAPE, num_hidden_layers=layers, layer_types=["full_attention"] * layers)
    with counted(), DEVICE:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        lora = LoraConfig(r=64, lora_dropout=dropout, target_modules="all-linear", task_type="CAUSAL_LM")
        return get_peft_model(model, lora, autocast_adapter_dtype=False).train()


def count_call(model: Any, tiles: int, labels_on: torch.device | str) -> Counter[str]:
    """Of a step's second call. As in `sft`, longspan is given its labels on the host."""
    ids = torch.zeros(1, tiles * TILE, dtype=torch.long)
    batch = {"input_ids": ids.to(DEVICE), "labels": ids.to(labels_on), "use_cache": False}
    for parameter in (x for x in model.parameters() if x.requires_grad):
        parameter.grad = torch.empty_like(parameter)
    with counted() as counts:
        model(**batch).loss.backward()
    return counts


def count_longspan(dropout: float, **settings: Any) -> tuple[int, int]:
    """Launches that one more layer adds for one more tile, and the most waits in a call."""
    found = {}
    for layers in (2, 3):
        model = longspan.prepare(build(layers, dropout), tile_size=TILE, attn_impl="flash_attention_2", **settings)
        found |= {(layers, tiles): count_call(model, tiles, "cpu") for tiles in (2, 3)}
    launches = sum((-1) ** (layers + tiles) * counts["launches"] for (layers, tiles), counts in found.items())
    return launches, max(counts["waits"] for counts in found.values())


class _NoAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*tensors)
        return tensors[0].new_empty(tensors[0].transpose(1, 2).shape)

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors))


def count_stock(dropout: float) -> int:
    """Launches that one more layer adds, on a row of one tile. Liger patches transformers for good."""
    from liger_kernel.transformers import apply_liger_kernel_to_qwen2

    AttentionInterface.register("uncounted", lambda _, q, k, v, *__, **___: (_NoAttention.apply(q, k, v), None))
    found = []
    for layers in (2, 3):
        model = build(layers, dropout)
        model.set_attn_implementation("uncounted")
        model.gradient_checkpointing_enable({"use_reentrant": False})
        apply_liger_kernel_to_qwen2(model=model.get_base_model(), fused_linear_cross_entropy=False)
        found.append(count_call(model, 1, DEVICE)["launches"])
    return found[1] - found[0]


def launches() -> Iterator[str]:
    config = AutoConfig.from_pretrained(SHAPE)  # the start-up checks need real numbers, and are remembered
    choose_kernel("flash_attention_2", Heads(DEVICE, torch.bfloat16, *sizes_of(config)[:3]))
    assert choose_liger(None, config, DEVICE, torch.bfloat16).is_on
    yield "| System | Launches, `lora_dropout` 0.05 | Without dropout | Host waits in a call |\n|---|--:|--:|--:|"
    systems = {
        "longspan, recomputed": {},
        "longspan, graph kept": {"keep_layers": 3},
        "longspan, recomputed, without Liger": {"use_liger_kernel": False},
    }
    for name, settings in systems.items():
        (usual, waits), (least, _) = count_longspan(0.05, **settings), count_longspan(0, **settings)
        yield f"| {name} | {usual} | {least} | {waits} |"
        if waits or (usual > MOST_LAUNCHES and not settings):
            yield f"Missed target: at most {MOST_LAUNCHES} launches, and no wait"
    yield f"| stock with Liger and checkpointing | {count_stock(0.05)} | {count_stock(0)} | |"
