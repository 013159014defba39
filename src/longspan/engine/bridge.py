"""The engine's entry in transformers' attention registries, which a model uses only while the engine runs it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import causal_mask_function

from longspan.attention.kernel import from_batched
from longspan.engine.swap import swapped
from longspan.errors import Refused

NAME = "longspan"

# (q, k, v, scale, dropout) -> output, all [tokens, heads, dim]. A layer is given one as its `longspan_attend` keyword.
Attend = Callable[[Tensor, Tensor, Tensor, float, float], Tensor]


class _Causal:
    """Stands for a causal mask, so that none is ever built."""


@contextmanager
def tiled_attention(config: PreTrainedConfig) -> Iterator[None]:
    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, _describe_mask)
    with swapped(config, "_attn_implementation_internal", NAME):
        yield


def _describe_mask(*, mask_function: Callable[..., Any], config: PreTrainedConfig, **_: Any) -> _Causal:
    if mask_function is not causal_mask_function:
        raise Refused(f"This {config.model_type} model asks for a mask other than the causal one. Run it unprepared.")
    return _Causal()


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    longspan_attend: Attend,
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, _Causal) or sliding_window is not None:
        raise Refused(f"{type(module).__name__} asks for more than causal attention. Run the model unprepared.")
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype
    q, k, v = (from_batched(x).to(dtype) for x in (query, key, value))
    return longspan_attend(q, k, v, scaling, dropout).unsqueeze(0), None
