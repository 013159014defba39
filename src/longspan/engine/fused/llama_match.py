"""Whether a model's part is one that the engine knows, and so may run in another way.

Most families copy Llama's norm and MLP to the letter.
"""

import functools
import inspect
from typing import Any

from torch import nn
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm


def has_hooks(module: nn.Module) -> bool:
    return any((module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks))


def is_untouched(module: nn.Module) -> bool:
    return not has_hooks(module) and "forward" not in vars(module)


def is_rms_norm(module: Any) -> bool:
    return _has_forward_of(module.__class__, LlamaRMSNorm)


def is_swiglu(module: Any) -> bool:
    return _has_forward_of(module.__class__, LlamaMLP) and type(module.act_fn).__name__ in ("SiLU", "SiLUActivation")


@functools.cache
def _has_forward_of(kind: Any, original: Any) -> bool:
    ours, theirs = (getattr(inspect.unwrap(x.forward), "__code__", None) for x in (kind, original))
    return all(getattr(ours, name, None) == getattr(theirs, name) for name in ("co_code", "co_names", "co_consts"))
