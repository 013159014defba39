"""Run the parts of a model before its first layer (the embedding) and after its last (the final norm and head).

These parts differ between model families. To avoid copying their code, the model's own `forward` is run with stand-ins
in place of its layers.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from longspan.engine.hf.attention_interface import Attend, tiled_attention
from longspan.engine.hf.layer_results import Returned, stand_in_result
from longspan.engine.hf.structure import backbone_of, decoder_of, is_classifier, stack_of, text_config, text_only
from longspan.engine.hf.vision import TileVisuals, showing, types_argument
from longspan.utils.errors import Refused
from longspan.utils.swap import swapped


class Arguments(NamedTuple):
    """What the model passes to a layer besides the hidden states."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def map(self, change: Callable[[int | str, Any], Any]) -> "Arguments":
        """Return new arguments, with each replaced by `change(its index or keyword, its value)`."""
        args = tuple(change(*each) for each in enumerate(self.args))
        return Arguments(args, {name: change(name, value) for name, value in self.kwargs.items()})


class _ReachedLastLayer(Exception):
    pass


class _StandIn:
    """Replaces a layer with `call`. It exposes the layer's attributes, but runs none of the layer's hooks."""

    def __init__(self, layer: nn.Module, depth: int, call: Callable[..., Tensor]) -> None:
        self._layer, self._depth, self._call = layer, depth, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, Returned) and x.depth != self._depth - 1 for x in (*args, *kwargs.values())):
            raise Refused("a layer's result is used by a layer other than the next one")
        return stand_in_result(self._layer, self._depth, self._call(*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


def run_embedding(
    model: PreTrainedModel, tokens: Tensor, positions: Tensor, visuals: TileVisuals | None = None
) -> tuple[Tensor, list[Arguments]]:
    """Embed `tokens` (ids or embeddings). Return the first layer's input and every layer's other arguments.

    `positions` are [tokens], or [axes, tokens] for a model that gives images positions in a grid. The first layer's
    input is [1, tokens, hidden].
    """
    inputs: list[Tensor] = []
    calls: list[Arguments] = []
    count = text_config(model).num_hidden_layers

    def record(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        inputs.append(hidden_states)
        calls.append(Arguments(args, kwargs))
        if len(calls) == count:
            raise _ReachedLastLayer
        return hidden_states

    with suppress(_ReachedLastLayer), _standing_in(model, record):
        run_stock(model, tokens, positions, visuals=visuals)
    if len(calls) < count:
        raise Refused(f"{type(model).__name__} does not call its layers in turn.")
    return inputs[0], calls


def run_head(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    """Return the logits, [tokens, vocabulary or classes], for the last layer's output, [tokens, hidden].

    The model's `forward` also runs the embedding, so it is given one dummy token.
    """
    if is_classifier(model):  # its `forward` would return the logits of one token only
        return model.score(run_final_norm(model, hidden))
    zero = hidden.new_zeros(1, dtype=torch.long)
    with _standing_in(model, lambda *_, **__: hidden.unsqueeze(0)):
        return run_stock(model, zero, zero).flatten(0, -2)


def run_final_norm(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    """Return the backbone's `last_hidden_state` for the last layer's output. Both are [tokens, hidden]."""
    zero = hidden.new_zeros(1, dtype=torch.long)
    with _standing_in(model, lambda *_, **__: hidden.unsqueeze(0)):
        return _own_forward(model, backbone_of(model), zero, zero).last_hidden_state.flatten(0, -2)


def run_stock(
    model: PreTrainedModel,
    tokens: Tensor,
    positions: Tensor,
    attend: Attend | None = None,
    visuals: TileVisuals | None = None,
) -> Tensor:
    """The logits from the class's own `forward`, with the engine's attention."""
    return _own_forward(model, model, tokens, positions, attend, visuals).logits


def _own_forward(
    model: PreTrainedModel,
    module: nn.Module,
    tokens: Tensor,
    positions: Tensor,
    attend: Attend | None = None,
    visuals: TileVisuals | None = None,
) -> Any:
    config = text_config(model)
    inputs = showing(model, visuals) if visuals else text_only(config)
    with tiled_attention(config, attend), swapped(config, "output_router_logits", False), inputs:
        return type(module).forward(
            module,
            **{"inputs_embeds" if tokens.is_floating_point() else "input_ids": tokens.unsqueeze(0)},
            **(types_argument(model, visuals.types.unsqueeze(0)) if visuals else {}),
            position_ids=positions.unsqueeze(-2),
            # With a mask, transformers does not search the positions for packed documents.
            attention_mask=positions.new_ones(1, len(tokens), dtype=torch.bool),
            use_cache=False,
            return_dict=True,
        )


def follows_length(rope_type: Any) -> bool:
    """Whether the RoPE frequencies depend on the row's length. `rope_type` may be a dict by kind of layer."""
    kinds = rope_type.values() if isinstance(rope_type, dict) else [rope_type]
    return any(kind in ("dynamic", "longrope") for kind in kinds)


def steady_length(config: PreTrainedConfig) -> int | None:
    """Return the row length beyond which the RoPE frequencies change, or None if they never do."""
    rope = far_reaching_rope(config)
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    return config.max_position_embeddings if rope.get("rope_type") == "dynamic" else None


def rope_class(config: PreTrainedConfig, length: int) -> int:
    """Return a key for grouping rows by `length`: rows with the same key get the same RoPE frequencies."""
    if length <= (steady_length(config) or length):
        return 0
    return 1 if far_reaching_rope(config)["rope_type"] == "longrope" else length


def far_reaching_rope(config: PreTrainedConfig) -> dict[str, Any]:
    """Return the RoPE parameters of the full-attention layers. Sliding-window layers need no RoPE scaling."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("full_attention", rope)


@contextmanager
def whole_row_frequencies(model: PreTrainedModel, last_position: int) -> Iterator[None]:
    """Inside this context, every tile gets the RoPE frequencies of the whole batch.

    Dynamic and longrope scaling depend on the largest position in a call. So `last_position` is appended to the
    positions of every call, and removed from the result.
    """

    def whole(forward: Callable[..., Any]) -> Callable[..., Any]:
        def run(x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
            # Reset with a short call first. Otherwise dynamic scaling keeps the frequencies of an earlier, longer row.
            forward(x, torch.zeros_like(position_ids[..., :1]), *args, **kwargs)
            tables = forward(x, nn.functional.pad(position_ids, (0, 1), value=last_position), *args, **kwargs)
            return tuple(table[..., :-1, :] for table in tables)

        return run

    with ExitStack() as stack:
        for rotary in decoder_of(model).children():
            if follows_length(getattr(rotary, "rope_type", None)):
                stack.enter_context(swapped(rotary, "forward", whole(rotary.forward)))
        yield


def _standing_in(model: PreTrainedModel, call: Callable[..., Tensor]) -> Any:
    owner, name, layers = stack_of(model)
    return swapped(owner, name, [_StandIn(layer, depth, call) for depth, layer in enumerate(layers)])
