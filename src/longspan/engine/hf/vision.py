"""Run a vision-language model's two halves apart: its tower on one image, and its decoder on one tile.

Such a model is a wrapper that embeds the tokens, writes an image's features over its placeholder tokens, and calls a
text decoder. Both halves run the wrapper's own `forward`, and meet at that call of the decoder.
"""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from longspan.batch.visual import Kind
from longspan.engine.hf.attention_interface import tiled_attention
from longspan.engine.hf.structure import backbone_of, decoder_of, text_config, text_parameters
from longspan.utils.errors import Refused
from longspan.utils.swap import swapped

TOKEN_TYPES: dict[Kind, int] = {"image": 1, "video": 2}  # as processors number them; text is 0
PIXELS: dict[Kind, str] = {"image": "pixel_values", "video": "pixel_values_videos"}
TYPE_ARGUMENTS = "mm_token_type_ids", "token_type_ids"
_ADDED = "deepstack_visual_embeds"  # the decoder's argument for features that it adds after its first layers
_ALIGNERS = "merger|projector|connector|adapter|aligner"  # names of an aligner that is kept inside its tower


class VisionParts(NamedTuple):
    tower: set[nn.Parameter]
    aligner: set[nn.Parameter]  # what maps the tower's output to the decoder's width


class TileVisuals(NamedTuple):
    """What the model needs to know about the images in some tokens."""

    types: Tensor  # [tokens]: see `TOKEN_TYPES`
    rows: Tensor  # the indices of the placeholder tokens
    features: Tensor | None  # [rows, hidden]; None if there are no placeholders


class _ReachedDecoder(Exception):
    pass


def has_tower(model: PreTrainedModel) -> bool:
    """Whether the model takes images. A few such models have only an aligner."""
    return PIXELS["image"] in argument_names(model) and any(vision_parts(model))


def vision_parts(model: PreTrainedModel) -> VisionParts:
    """Find the parameters that only images and videos pass through. An audio tower is in neither part."""
    text = text_parameters(model)
    own = {x: name for name, x in model.named_parameters() if x not in text and not re.search("audio|sound", name)}
    inside = (encoder := model.get_encoder(modality="image")) is not model and set(encoder.parameters())
    tower = {x for x, name in own.items() if inside and x in inside and not re.search(_ALIGNERS, name)}
    return VisionParts(tower, own.keys() - tower)


def placeholder_id(config: PreTrainedConfig, kind: Kind) -> Any:
    """The id of the tokens whose embeddings are replaced by features, or None if the model takes no such visuals."""
    return getattr(config, f"{kind}_token_id", None)


def tower_setting(model: PreTrainedModel, *names: str, default: int = 1) -> int:
    """The first of these numbers that the tower's config has, or else the wrapper's. Of a pair it is the first."""
    configs = getattr(model.config, "vision_config", None), model.config
    found = next(filter(None, (getattr(config, name, None) for config in configs for name in names)), default)
    return found[0] if isinstance(found, list | tuple) else found


def argument_names(model: PreTrainedModel) -> frozenset[str]:
    """The keywords that the model's `forward` names, or passes on to its backbone's."""
    return _names(type(model).forward) | _names(type(backbone_of(model)).forward)


@cache
def _names(forward: Any) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)


def types_argument(model: PreTrainedModel, types: Tensor) -> dict[str, Tensor]:
    """Return the token `types` under the keyword that the model has for them, if any."""
    return dict.fromkeys([name for name in TYPE_ARGUMENTS if name in argument_names(model)][:1], types)


def sees_both_ways(model: PreTrainedModel) -> bool:
    """Whether in some layers an image's tokens also attend to its later tokens, as Gemma's do."""
    is_asked = getattr(text_config(model), "use_bidirectional_attention", None) == "vision"
    return is_asked or argument_names(model).intersection(TYPE_ARGUMENTS) == {"token_type_ids"}


def has_grid_positions(model: PreTrainedModel) -> bool:
    """Whether an image's tokens have separate positions for time, height and width, as Qwen's do."""
    return hasattr(backbone_of(model), "get_rope_index")


def grid_positions(model: PreTrainedModel, ids: Tensor, types: Tensor, layouts: Sequence[Mapping[str, Any]]) -> Tensor:
    """Return the positions of one row, as [axes, tokens]. `layouts` has a `Visual.layout` for each of its visuals."""
    names = {name for layout in layouts for name in layout}
    joined = {name: torch.cat([torch.tensor(x[name], device="cpu") for x in layouts if name in x]) for name in names}
    return backbone_of(model).get_rope_index(ids[None], mm_token_type_ids=types[None], **joined)[0][:, 0]


def run_tower(model: PreTrainedModel, kind: Kind, inputs: Mapping[str, Tensor], count: int) -> Tensor:
    """Return the features of one visual with `count` placeholders, as [count, levels, hidden].

    Level 0 replaces the placeholders' embeddings. Level n, if there is one, is added to the output of layer n - 1.
    """
    found: list[Tensor] = []

    def record(*_: Any, inputs_embeds: Tensor, **others: Any) -> None:
        found.extend([inputs_embeds[0], *(others.get(_ADDED) or ())])
        raise _ReachedDecoder

    positions = torch.arange(count, device=inputs[PIXELS[kind]].device).unsqueeze(0)
    ones = torch.ones_like(positions)
    text = {"input_ids": ones * placeholder_id(model.config, kind), "position_ids": positions, "attention_mask": ones}
    text |= types_argument(model, ones * TOKEN_TYPES[kind])
    with suppress(_ReachedDecoder), tiled_attention(text_config(model)), swapped(decoder_of(model), "forward", record):
        try:
            type(model).forward(model, **text, **inputs, use_cache=False)
        except ValueError as error:
            raise Refused(
                f"The model cannot read the {kind} that has {count} placeholder tokens: {error}. "
                "Make the tokens and the pixels in one call of the model's own processor, and cut no image's tokens."
            ) from error
    return torch.stack(found, 1)


@contextmanager
def tower_apart(model: PreTrainedModel, modules: Sequence[nn.Module]) -> Iterator[None]:
    """Inside this context the features of `run_tower` have a graph only to the trained weights of `modules`."""

    def cut_leaf(_: nn.Module, __: Any, output: Any) -> Tensor | None:
        return output.detach() if type(output) is Tensor and output.is_leaf else None

    with ExitStack() as stack:
        stack.enter_context(model.get_input_embeddings().register_forward_hook(lambda _, __, x: x.detach()))
        for module in modules:
            if module._forward_hooks:  # `enable_input_require_grads` makes a frozen module's output a leaf
                stack.enter_context(module.register_forward_hook(cut_leaf))
            if getattr(module, "gradient_checkpointing", False):  # the engine recomputes the tower itself
                stack.enter_context(swapped(module, "gradient_checkpointing", False))
        yield


@contextmanager
def showing(model: PreTrainedModel, visuals: TileVisuals) -> Iterator[None]:
    """Inside this context the decoder gets the features in place of the placeholders' embeddings."""
    decoder = decoder_of(model)
    forward = decoder.forward

    def with_features(*args: Any, inputs_embeds: Tensor, **others: Any) -> Any:
        if visuals.features is not None:
            inputs_embeds = inputs_embeds.index_copy(1, visuals.rows, visuals.features[None].to(inputs_embeds.dtype))
        return forward(*args, inputs_embeds=inputs_embeds, **others)

    with swapped(decoder, "forward", with_features):
        yield
