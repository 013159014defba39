"""Route a stock layer's attention to the engine, through transformers' registries of attention and mask functions.

A model uses these functions only while the engine runs it.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import causal_mask_function

from longspan.attention.kernel import from_batched
from longspan.engine.hf.indexer import is_indexed
from longspan.utils.errors import Refused
from longspan.utils.swap import swapped

NAME = "longspan"
# With "flash" in the name, transformers passes sparse attention the selected keys and builds no mask.
_INDEXED_NAME = "longspan_flash"
NAMES = NAME, _INDEXED_NAME
_PASSED_THROUGH = {"position_ids", "cache_position", "input_ids"}  # tensor arguments that attention can ignore


class AttentionRequest(NamedTuple):
    """The arguments of one attention call. `q`, `k` and `v` are [tokens, heads, dim], all with the same dim."""

    module: nn.Module
    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    dropout: float = 0.0
    window: int | None = None  # sliding window: a query sees this many keys, counting its own
    chunk: int | None = None  # chunked attention: a query sees only keys in its own chunk of this many tokens
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]: attention sinks, each an extra softmax score with no value
    selection: Tensor | None = None  # [tokens, budget]: the only keys that each query sees, as in `sparse.py`


Attend = Callable[[AttentionRequest], Tensor]


@dataclass(frozen=True)
class Mask:
    """Stands in for an attention mask, so that no mask tensor is ever built.

    Every layer passes its mask to attention, so attention also finds the engine through the mask's `config`.
    """

    config: PreTrainedConfig
    window: int | None = None
    chunk: int | None = None

    def __getitem__(self, index: tuple[slice, ...]) -> "Mask":
        if not all(isinstance(x, slice) and not (x.start or x.stop or x.step) for x in index):
            raise Refused("its layers cut up the attention mask")
        return self

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise Refused(
            "A layer computes attention by itself, so its tiles would not see each other. If you copied the layer, "
            "give it the model's own config object again. Otherwise run the model without `longspan.prepare`."
        )


@contextmanager
def tiled_attention(config: PreTrainedConfig, attend: Attend | None = None) -> Iterator[None]:
    """Inside this context, the model's attention calls go to `attend`. `config` is the language model's config."""
    name = _INDEXED_NAME if is_indexed(config) else NAME
    AttentionInterface.register(name, _attention)
    AttentionMaskInterface.register(name, _describe_mask)
    with swapped(config, "_attn_implementation_internal", name), swapped(config, "_longspan_attend", attend):
        yield


def _describe_mask(
    *, mask_function: Callable[..., Any], config: PreTrainedConfig, local_size: int | None = None, **_: Any
) -> Mask:
    if mask_function is causal_mask_function:
        return Mask(config)
    is_joined = getattr(mask_function, "__name__", "") == "and_mask"
    parts: Any = inspect.getclosurevars(mask_function).nonlocals.get("mask_functions", ()) if is_joined else ()
    if len(parts) == 2 and parts[1] is causal_mask_function and local_size is not None:
        overlay = parts[0].__qualname__.partition(".")[0]
        if overlay == "sliding_window_overlay":
            return Mask(config, window=local_size)
        if overlay == "chunked_overlay":
            return Mask(config, chunk=local_size)
    raise Refused(f"This {config.model_type} model asks for a mask that is not causal, sliding or chunked.")


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    indices: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The attention function that transformers calls. As in eager attention, only the mask sets the window."""
    unknown = [name for name, x in others.items() if isinstance(x, Tensor) and name not in _PASSED_THROUGH]
    config = vars(module).get("config")
    mask = Mask(config) if attention_mask is None and indices is not None and config else attention_mask
    if unknown or not isinstance(mask, Mask):
        raise Refused(
            f"{type(module).__name__} passes attention {(unknown or ['a mask of its own'])[0]}, "
            "which tiles do not support."
        )
    if indices is not None and (dropout or softcap or mask is attention_mask):
        raise Refused(
            "Sparse attention does not support attention_dropout, a soft-cap or a mask. Set attention_dropout to 0 in "
            "the model's configuration, or run the model without `longspan.prepare`."
        )
    device, width = query.device.type, max(query.shape[-1], value.shape[-1])
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype
    # Fused kernels need keys and values of the same width. Padding with zeros does not change the result.
    q, k, v = (
        from_batched(x if x.shape[-1] == width else pad(x, (0, width - x.shape[-1]))).to(dtype)
        for x in (query, key, value)
    )
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    selection = None if indices is None else indices[0]
    request = AttentionRequest(module, q, k, v, scale, dropout, mask.window, mask.chunk, softcap, s_aux, selection)
    out = vars(mask.config)["_longspan_attend"](request)
    return (out if value.shape[-1] == width else out[..., : value.shape[-1]].contiguous()).unsqueeze(0), None
