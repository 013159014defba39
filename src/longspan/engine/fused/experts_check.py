"""Decide whether experts run on the fused kernels of `routes.py`.

These must match plain PyTorch on this device, at the model's widths, and must not be slower.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from longspan.engine.fused.checking import FusedChoice, Race, checking_on, own_kernel_choice, race
from longspan.engine.fused.experts import MakeRoutes, experts_forward, usual_experts
from longspan.engine.fused.routes import FusedRoutes, Routes
from longspan.engine.hf.dequantising import weights_of
from longspan.engine.hf.structure import count_experts, layers_of, text_config
from longspan.engine.settings import TOKENS_PER_EXPERT

_FEW = 3  # tokens, which leave some experts without any
_MOST_EXPERTS, _MOST_WEIGHTS = 16, 2**27  # limits on the experts that are tried, and on the numbers in their matrices


@dataclass(frozen=True)
class Form:
    """What a check depends on. Modules of one form share its result."""

    kind: type
    shapes: tuple[tuple[str, tuple[int, ...]], ...]  # of one expert's weights, by name
    top_k: int
    settings: dict[str, Any] = field(compare=False)  # the module's other attributes, such as its activation

    @classmethod
    def of(cls, experts: Any) -> "Form":
        shapes = tuple((name, tuple(getattr(x, "ds_shape", x.shape)[1:])) for name, x in weights_of(experts).items())
        settings = {name: x for name, x in vars(experts).items() if not name.startswith("_") and name != "forward"}
        settings |= {name: x for name, x in experts.named_children() if name != "quantised"}
        return cls(type(experts), shapes, getattr(experts.config, "num_experts_per_tok", 2), settings)

    def sample(self, device: torch.device, dtype: torch.dtype) -> Any:
        """Return a module of this form with a few experts, and random weights."""
        size = sum(torch.Size(shape).numel() for _, shape in self.shapes)
        count, generator = min(max(_MOST_WEIGHTS // size, 2), _MOST_EXPERTS), torch.Generator(device).manual_seed(0)
        experts: Any = object.__new__(self.kind)
        vars(experts).update(self.settings, num_experts=count)
        for name, shape in self.shapes:
            values = torch.randn(count, *shape, generator=generator, device=device, dtype=dtype)
            vars(experts)[name] = values.mul_(max(shape) ** -0.5).requires_grad_()
        return experts


def choose_experts(model: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> FusedChoice | None:
    """Decide for a model whose weights are in `dtype`. Return None if it has no experts."""
    if not count_experts(config := text_config(model)):
        return None
    if not (found := usual_experts(layers_of(model), config)):
        return FusedChoice(False, "the model or its experts_implementation needs transformers' own code")
    return own_kernel_choice("expert", device, dtype, functools.partial(race_experts, Form.of(found[0]), device, dtype))


@functools.cache
def race_experts(form: Form, device: torch.device, dtype: torch.dtype) -> Race:
    """Check the kernels on a few tokens. Then check and time them on as many for each expert as a tile gives it."""
    with checking_on(device):
        experts = form.sample(device, dtype)
        top_k = min(form.top_k, experts.num_experts)
        few, many = (_run_on(experts, form, x, top_k) for x in (_FEW, TOKENS_PER_EXPERT * experts.num_experts // top_k))
        return race(FusedRoutes, Routes, few, many, dtype)


def _run_on(experts: Any, form: Form, tokens: int, top_k: int) -> Callable[[MakeRoutes], list[Tensor]]:
    """Return a function that runs the experts on random tokens, and returns its output and all gradients."""
    down, weights = experts.down_proj, [getattr(experts, name) for name, _ in form.shapes]
    draw = functools.partial(torch.randn, generator=torch.Generator(down.device).manual_seed(1), device=down.device)
    x, grad = draw(2, tokens, down.shape[2 if experts.is_transposed else 1], dtype=down.dtype)
    shares, chosen = draw(tokens, len(down)).softmax(1).topk(top_k)
    x, shares = x.detach().requires_grad_(), shares.to(x.dtype).requires_grad_()

    def run(routes: MakeRoutes) -> list[Tensor]:
        out = experts_forward(experts, x, chosen, shares, routes)
        return [out.detach(), *torch.autograd.grad(out, [x, shares, *weights], grad)]

    return run
