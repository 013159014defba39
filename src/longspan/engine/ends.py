"""The two ends of a model, run by its own `forward` with stand-ins where its layers are.

What comes before the first layer and after the last differs from family to family. This way none of it is copied.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from longspan.engine.bridge import tiled_attention
from longspan.engine.swap import swapped


class Arguments(NamedTuple):
    """What the model passes to a layer besides the hidden states."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _ReachedLastLayer(Exception):
    pass


def run_front(model: PreTrainedModel, tokens: Tensor, positions: Tensor) -> tuple[Tensor, list[Arguments]]:
    """The first layer's input, [1, tokens, hidden], and every layer's arguments, for token ids or embeddings."""
    inputs: list[Tensor] = []
    calls: list[Arguments] = []

    def record(hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        inputs.append(hidden)
        calls.append(Arguments(args, kwargs))
        if len(calls) == model.config.num_hidden_layers:
            raise _ReachedLastLayer
        return hidden

    with suppress(_ReachedLastLayer):
        _run(model, record, tokens, positions)
    return inputs[0], calls


def run_back(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    """The logits, [tokens, vocabulary], for the last layer's output, [tokens, hidden]."""
    positions = hidden.new_zeros(len(hidden), dtype=torch.long)
    return _run(model, lambda *_, **__: hidden.unsqueeze(0), hidden.detach(), positions).logits.squeeze(0)


@contextmanager
def whole_row_frequencies(model: PreTrainedModel, last_position: int) -> Iterator[None]:
    """Show the rotary module the batch's last position in every call: dynamic and longrope scaling depend on it."""
    rotary = model.base_model.rotary_emb

    def append(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden, positions = *args, *kwargs.values()
        return (hidden, nn.functional.pad(positions, (0, 1), value=last_position)), {}

    def remove(module: nn.Module, args: tuple[Any, ...], tables: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(table[:, :-1] for table in tables)

    with ExitStack() as hooks:
        if rotary.rope_type in ("dynamic", "longrope"):
            # Dynamic scaling keeps the frequencies of an earlier, longer row until it sees a short one.
            rotary(rotary.inv_freq, rotary.inv_freq.new_zeros(1, 1, dtype=torch.long))
            hooks.enter_context(rotary.register_forward_pre_hook(append, with_kwargs=True))
            hooks.enter_context(rotary.register_forward_hook(remove))
        yield


def _run(model: PreTrainedModel, stand_in: Callable[..., Tensor], tokens: Tensor, positions: Tensor) -> Any:
    backbone = model.base_model
    with tiled_attention(model.config), swapped(backbone, "layers", [stand_in] * len(backbone.layers)):
        return type(model).forward(
            model,
            **{"inputs_embeds" if tokens.is_floating_point() else "input_ids": tokens.unsqueeze(0)},
            position_ids=positions.unsqueeze(0),
            # With a mask, transformers does not search the positions for packed documents.
            attention_mask=torch.ones_like(positions, dtype=torch.bool).unsqueeze(0),
            use_cache=False,
            return_dict=True,
        )
