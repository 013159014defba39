"""Llama 4 scales its queries by their place in the row, which it counts from the length of its cache."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from longspan.utils.swap import swapped


def tempered_in(root: nn.Module) -> list[nn.Module]:
    """The attention modules that do so."""
    return [module for module in root.modules() if vars(module).get("attn_temperature_tuning")]


@contextmanager
def counting_from(modules: Sequence[nn.Module], depths: Tensor) -> Iterator[None]:
    """`depths` says for each token of the call how many come before it in its document."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(swapped(module, "forward", partial(_with_cache, module.forward, _Depths(depths))))
        yield


def _with_cache(forward: Callable[..., Any], stand_in: "_Depths", /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs | dict.fromkeys(kwargs.keys() & {"cache", "past_key_values"}, stand_in))


class _Depths:
    """A cache that keeps nothing, and has a length for each token."""

    def __init__(self, depths: Tensor) -> None:
        self._offsets = depths - torch.arange(len(depths), device=depths.device)

    def get_seq_length(self, *_: Any) -> Tensor:
        """The module adds each token's place in the call."""
        return self._offsets

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return k, v
