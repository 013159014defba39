"""Whether Liger's kernels run: only after they have matched plain PyTorch on this device, at the model's widths."""

import functools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedConfig
from transformers.models.llama import modeling_llama as llama

from longspan.attention.check import judge
from longspan.engine.fused import liger
from longspan.engine.hf.structure import Sizes, sizes_of
from longspan.errors import Refused

_TOKENS, _EPSILON = 3, 0.1

Function = Callable[..., Sequence[Tensor]]


class LigerChoice(NamedTuple):
    is_on: bool
    reason: str


def choose_liger(asked: bool | None, config: PreTrainedConfig, device: torch.device, dtype: torch.dtype) -> LigerChoice:
    """None stands for auto, which goes on without Liger where True is refused."""
    if asked is False:
        return LigerChoice(False, "set by use_liger_kernel")
    if asked:
        liger.check_liger(device.type)
    elif device.type != "cuda" or dtype == torch.float64:
        return LigerChoice(False, "auto: they need a GPU")
    elif not _is_installed():
        return LigerChoice(False, "auto: install the extra longspan[liger] for faster steps")
    text = config.get_text_config(decoder=True)
    if not (problem := _find_fault(device, dtype, text.hidden_size, text.vocab_size, sizes_of(config))):
        return LigerChoice(True, "norm, RoPE, SwiGLU and loss matched plain PyTorch")
    remedy = "Upgrade liger-kernel, and see that Triton finds a C compiler."
    if asked:
        raise Refused(f"Liger's {problem}. {remedy} Or leave out use_liger_kernel.")
    warnings.warn(f"Liger's {problem}, so its kernels are not used. {remedy}", stacklevel=1)
    return LigerChoice(False, f"auto: its {problem}")


@functools.cache
def _is_installed() -> bool:
    return find_spec("liger_kernel") is not None and os.environ.get("TRITON_INTERPRET") != "1"


@functools.cache
def _find_fault(device: torch.device, dtype: torch.dtype, hidden: int, vocabulary: int, sizes: Sizes) -> str | None:
    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        for name, fused, plain, shapes in _cases(hidden, vocabulary, sizes):
            inputs = [torch.randn(shape, generator=generator, device="cpu").to(dtype) for shape in shapes]
            wanted = plain(*(x.double() for x in inputs))
            run = functools.partial(_on_device, fused, inputs, device)
            if problem := judge(run, wanted, "plain PyTorch", dtype).problem:
                return f"{name} kernel {problem}"
    return None


def _on_device(function: Function, inputs: Sequence[Tensor], device: torch.device) -> Sequence[Tensor]:
    with torch.cuda.device(device if device.type == "cuda" else -1):
        return function(*(x.to(device, copy=True) for x in inputs))


def _cases(hidden: int, vocabulary: int, sizes: Sizes) -> Iterator[tuple[str, Function, Function, list[list[int]]]]:
    """Each kernel, what it should equal, and the shapes of their inputs."""

    def fused_norm(x: Tensor, weight: Tensor) -> list[Tensor]:
        return [liger.rms_norm(SimpleNamespace(weight=weight, variance_epsilon=_EPSILON), x)]

    def plain_norm(x: Tensor, weight: Tensor) -> list[Tensor]:
        return [functional.rms_norm(x, [hidden], weight, _EPSILON)]

    def turning(rotate: Function) -> Function:
        def turn(q: Tensor, k: Tensor) -> Sequence[Tensor]:
            angles = torch.arange(_TOKENS * sizes.head // 2, device=q.device).view(1, _TOKENS, -1).repeat(1, 1, 2)
            return rotate(q.transpose(1, 2), k.transpose(1, 2), angles.cos().to(q.dtype), angles.sin().to(q.dtype))

        return turn

    def fused_loss(logits: Tensor) -> list[Tensor]:
        weight = torch.full((), 0.5, device=logits.device)
        losses, guesses = liger.weighted_cross_entropy(logits, torch.arange(_TOKENS, device=logits.device), weight)
        return [losses, guesses + 1, logits]

    def plain_loss(logits: Tensor) -> list[Tensor]:
        losses = functional.cross_entropy(logits.requires_grad_(), torch.arange(_TOKENS), reduction="none")
        return [losses.detach(), logits.argmax(-1).double() + 1, *torch.autograd.grad(losses.sum() / 2, logits)]

    heads = [[1, _TOKENS, count, sizes.head] for count in (sizes.heads, sizes.kv_heads)]
    differentiable: list[tuple[str, Function, Function, list[list[int]]]] = [
        ("norm", fused_norm, plain_norm, [[_TOKENS, hidden], [hidden]]),
        ("SwiGLU", lambda *x: [liger.swiglu(*x)], lambda x, y: [functional.silu(x) * y], [[_TOKENS, sizes.mlp]] * 2),
        ("RoPE", turning(liger.rotate), turning(llama.apply_rotary_pos_emb), heads),
    ]
    for name, fused, plain, shapes in differentiable:
        yield name, _with_gradients(fused), _with_gradients(plain), shapes
    yield "loss", fused_loss, plain_loss, [[_TOKENS, vocabulary]]


def _with_gradients(function: Function) -> Function:
    def run(*inputs: Tensor) -> list[Tensor]:
        results = function(*(x.requires_grad_().clone() for x in inputs))  # some kernels write over their inputs
        generator = torch.Generator().manual_seed(1)
        weights = [torch.randn(x.shape, generator=generator, device="cpu").to(x) for x in results]
        return [*(x.detach().clone() for x in results), *torch.autograd.grad(results, inputs, weights)]

    return run
