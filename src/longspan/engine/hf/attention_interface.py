"""Route a stock layer's attention to the engine, through transformers' registries of attention and mask functions.

A model uses these functions only while the engine runs it.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import causal_mask_function

from longspan.attention.blockwise import BothWays
from longspan.attention.kernel import from_batched
from longspan.engine.hf.indexer import is_indexed
from longspan.utils.errors import Refused
from longspan.utils.swap import swapped

NAME = "longspan"
# With "flash" in the name, transformers passes sparse attention the selected keys and builds no mask.
_INDEXED_NAME = "longspan_flash"
NAMES = NAME, _INDEXED_NAME
_JOINS = "and_masks", "or_masks"
# Tensor arguments that attention can ignore.
_PASSED_THROUGH = {"position_ids", "cache_position", "input_ids", "mm_token_type_ids"}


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
    both_ways: BothWays | None = None  # whether an image's tokens also see its later tokens


Attend = Callable[[AttentionRequest], Tensor]


@dataclass(frozen=True)
class Mask:
    """Stands in for an attention mask, so that no mask tensor is ever built.

    Every layer passes its mask to attention, so attention also finds the engine through the mask's `config`.
    """

    config: PreTrainedConfig
    window: int | None = None
    chunk: int | None = None
    both_ways: BothWays | None = None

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
    """Read a mask off the functions that transformers has built it from."""
    if mask_function is causal_mask_function:
        return Mask(config)
    parts: Any = _closure(mask_function).get("mask_functions", ()) if _maker(mask_function) in _JOINS else ()
    match _maker(mask_function), *map(_maker, parts):
        case "and_masks", "sliding_window_overlay", "causal_mask_function" if local_size is not None:
            return Mask(config, window=local_size)
        case "and_masks", "chunked_overlay", "causal_mask_function" if local_size is not None:
            return Mask(config, chunk=local_size)
        case "or_masks", _, "blockwise_overlay":
            if not (mask := _describe_mask(mask_function=parts[0], config=config, local_size=local_size)).chunk:
                return replace(mask, both_ways=BothWays.WHOLE)
        case "and_masks", "or_masks", "sliding_window_overlay":
            if not _describe_mask(mask_function=parts[0], config=config).window:
                return Mask(config, _closure(parts[1])["sliding_window"], both_ways=BothWays.IN_WINDOW)
    raise Refused(f"This {config.model_type} model asks for a mask that is not causal, sliding or chunked.")


def _maker(function: Callable[..., Any]) -> str:
    """The name of the function that has made this mask function."""
    return getattr(function, "__qualname__", "").partition(".")[0]


def _closure(function: Callable[..., Any]) -> Mapping[str, Any]:
    return inspect.getclosurevars(function).nonlocals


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
    out = vars(mask.config)["_longspan_attend"](request._replace(both_ways=mask.both_ways))
    return (out if value.shape[-1] == width else out[..., : value.shape[-1]].contiguous()).unsqueeze(0), None
