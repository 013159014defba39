"""Decide whether to use Liger. Its kernels must first match plain PyTorch on this device, at the model's widths."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedConfig
from transformers.models.llama import modeling_llama as llama

from longspan.engine.fused import liger
from longspan.engine.fused.checking import INSTALL, Function, FusedChoice, find_problem, is_installed, with_gradients
from longspan.engine.fused.known_parts import NormForm
from longspan.engine.hf.structure import Sizes, sizes_of
from longspan.utils.errors import Refused
from longspan.utils.notices import notify

_TOKENS = 3
_NORMS = NormForm(0.1, 0.0, "llama"), NormForm(0.1, 1.0, "gemma")
_MANY_ROWS = 2**15  # From this many rows on, Liger uses a different kernel for narrow inputs, such as a per-head norm.

Case = tuple[str, Function, Function, list[list[int]]]  # (kernel's name, kernel, plain reference, input shapes)


def choose_liger(asked: bool | None, config: PreTrainedConfig, device: torch.device, dtype: torch.dtype) -> FusedChoice:
    """Decide whether to use Liger. `asked` is the `use_liger_kernel` option, where None means auto.

    If Liger cannot run or fails its check, auto continues without it, while True raises `Refused`.
    """
    if asked is False:
        return FusedChoice(False, "set by use_liger_kernel")
    if asked:
        liger.check_liger(device.type)
    elif device.type != "cuda" or dtype == torch.float64:
        return FusedChoice(False, "auto: they need a GPU")
    elif not is_installed("liger_kernel"):
        return FusedChoice(False, INSTALL)
    text = config.get_text_config(decoder=True)
    if not (problem := _find_fault(device, dtype, text.hidden_size, text.vocab_size, sizes_of(config))):
        return FusedChoice(True, "norm, RoPE, SwiGLU and loss matched plain PyTorch")
    remedy = "Upgrade liger-kernel, and make sure that Triton can find a C compiler."
    if asked:
        raise Refused(f"Liger's {problem}. {remedy} Or leave out use_liger_kernel.")
    notify(f"Liger's {problem}, so its kernels are not used. {remedy}")
    return FusedChoice(False, f"auto: its {problem}")


@functools.cache
def _find_fault(device: torch.device, dtype: torch.dtype, hidden: int, vocabulary: int, sizes: Sizes) -> str | None:
    generator = torch.Generator().manual_seed(0)
    norms = [[_TOKENS, hidden], [_MANY_ROWS if device.type == "cuda" else _TOKENS, sizes.head]]
    for name, fused, plain, shapes in (*_norm_cases(norms), *_other_cases(vocabulary, sizes)):
        inputs = [torch.randn(shape, generator=generator, device="cpu").to(dtype) for shape in shapes]
        if problem := find_problem(fused, plain, inputs, device, dtype):
            return f"{name} kernel {problem}"
    return None


def _norm_cases(shapes: Sequence[list[int]]) -> Iterator[Case]:
    def fused(form: NormForm, x: Tensor, weight: Tensor) -> list[Tensor]:
        return [liger.rms_norm(x, weight, form)]

    def plain(form: NormForm, x: Tensor, weight: Tensor) -> list[Tensor]:
        return [functional.rms_norm(x, weight.shape, form.offset + weight, form.epsilon)]

    for form, shape in itertools.product(_NORMS, shapes):
        ours, theirs = (with_gradients(functools.partial(norm, form)) for norm in (fused, plain))
        yield "norm", ours, theirs, [shape, shape[1:]]


def _other_cases(vocabulary: int, sizes: Sizes) -> Iterator[Case]:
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
    differentiable: list[Case] = [
        ("SwiGLU", lambda *x: [liger.swiglu(*x)], lambda x, y: [functional.silu(x) * y], [[_TOKENS, sizes.mlp]] * 2),
        ("RoPE", turning(liger.rotate), turning(llama.apply_rotary_pos_emb), heads),
    ]
    for name, fused, plain, shapes in differentiable:
        yield name, with_gradients(fused), with_gradients(plain), shapes
    yield "loss", fused_loss, plain_loss, [[_TOKENS, vocabulary]]
