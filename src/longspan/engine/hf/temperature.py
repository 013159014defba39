"""Give Llama 4 the right token positions in tiles.

Llama 4 scales each query by its position in the row (attention temperature tuning). It works out that position from the
length of its KV cache, so it is given a fake cache.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from longspan.utils.swap import swapped


def tempered_in(root: nn.Module) -> list[nn.Module]:
    """Return the attention modules in `root` that scale queries by position."""
    return [module for module in root.modules() if vars(module).get("attn_temperature_tuning")]


@contextmanager
def counting_from(modules: Sequence[nn.Module], depths: Tensor) -> Iterator[None]:
    """Inside this context, `modules` take each token's position in its document from `depths`."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(swapped(module, "forward", partial(_with_cache, module.forward, _Depths(depths))))
        yield


def _with_cache(forward: Callable[..., Any], stand_in: "_Depths", /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs | dict.fromkeys(kwargs.keys() & {"cache", "past_key_values"}, stand_in))


class _Depths:
    """A fake KV cache that stores nothing, and reports a separate length for each token."""

    def __init__(self, depths: Tensor) -> None:
        self._offsets = depths - torch.arange(len(depths), device=depths.device)

    def get_seq_length(self, *_: Any) -> Tensor:
        """Return each token's position minus its index in the call. The attention module adds the index back."""
        return self._offsets

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return k, v
