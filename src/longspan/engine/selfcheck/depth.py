"""Reduce a model's number of layers, while keeping at least one layer of each kind."""

import re
from contextlib import suppress
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from longspan.engine.hf.structure import layers_of, text_config
from longspan.engine.selfcheck.tiny_config import weightless, with_text


def shallower(model: PreTrainedModel) -> PreTrainedModel:
    """Return a weightless model with only the first layers of `model`, or `model` itself if none can be dropped.

    It has the fewest layers that include every kind of layer, with at least one more after the last kind first appears.
    """
    kinds, text = _kinds(model), text_config(model)
    for depth in range(max(map(kinds.index, kinds)) + 2, len(kinds)):
        with suppress(Exception):  # a config can reject a number of layers with any exception
            cut = weightless(type(model), with_text(model.config, type(text).from_dict(_cut(text, depth))))
            if set(_kinds(cut)) == set(kinds):  # a layer's kind may depend on its distance from the last layer
                return cut
    return model


def _kinds(model: PreTrainedModel) -> list[str]:
    """Return a string per layer, equal for layers with the same modules, shapes, settings and per-layer config."""
    layers, values = layers_of(model), text_config(model).to_dict()
    lists = [x for name, x in values.items() if _has_one_each(x, len(layers)) and not _names_layers(name, x)]
    return [repr((_described(layer), [x[depth] for x in lists])) for depth, layer in enumerate(layers)]


def _described(layer: nn.Module) -> list[object]:
    found: list[object] = [(name, x.shape) for name, x in layer.named_parameters()]
    for module in layer.modules():
        settings = {name: x for name, x in vars(module).items() if isinstance(x, int | float | str | None)}
        found += [type(module), {name: x for name, x in settings.items() if not re.search("layer_(id|ind|num)", name)}]
    return found


def _cut(text: PreTrainedConfig, depth: int) -> dict[str, Any]:
    cut = text.to_dict()
    for name, value in cut.items():
        if name == text.attribute_map.get("num_hidden_layers", "num_hidden_layers"):
            cut[name] = depth
        elif name == "per_layer_config":
            cut[name] = {index: x for index, x in value.items() if int(index) < depth}
        elif _has_one_each(value, text.num_hidden_layers):
            cut[name] = value[:depth]
        elif _names_layers(name, value):
            cut[name] = [index for index in value if index < depth]
    return cut


def _has_one_each(value: object, depth: int) -> bool:
    return isinstance(value, list) and len(value) == depth


def _names_layers(name: str, value: object) -> bool:
    """Whether the config entry `name` looks like a list of layer indices."""
    is_numbers = isinstance(value, list) and all(type(x) is int for x in value) and len(set(value)) == len(value)
    return is_numbers and bool(re.search("layer|idx", name))
