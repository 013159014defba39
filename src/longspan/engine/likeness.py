"""Whether a model's part is Llama's in all but name. Most families copy its norm and its MLP to the letter."""

import functools
import inspect
from typing import Any

from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm


def is_rms_norm(module: Any) -> bool:
    return _has_forward_of(module.__class__, LlamaRMSNorm)


def is_swiglu(module: Any) -> bool:
    return _has_forward_of(module.__class__, LlamaMLP) and type(module.act_fn).__name__ in ("SiLU", "SiLUActivation")


@functools.cache
def _has_forward_of(kind: Any, original: Any) -> bool:
    ours, theirs = (getattr(inspect.unwrap(x.forward), "__code__", None) for x in (kind, original))
    return all(getattr(ours, name, None) == getattr(theirs, name) for name in ("co_code", "co_names", "co_consts"))
