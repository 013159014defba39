"""A small copy of a model with a working vision tower, and random images or videos that its stock code takes.

A config does not say how its processor lays out pixels. So the usual layouts are tried in turn.
"""

import copy
import re
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from longspan.batch.visual import Kind
from longspan.engine.hf.structure import backbone_of, text_config
from longspan.engine.hf.vision import (
    PIXELS,
    TOKEN_TYPES,
    TYPE_ARGUMENTS,
    argument_names,
    placeholder_id,
    tower_setting,
    types_argument,
)
from longspan.engine.selfcheck.depth import shallower
from longspan.engine.selfcheck.sizes import VOCABULARY
from longspan.engine.selfcheck.small_copy import NotSmall, small_config
from longspan.engine.selfcheck.tiny_config import small_model, weightless, with_text
from longspan.engine.vision.inputs import Inputs, kind_of_argument
from longspan.utils.errors import first_line

_DEPTHS, _HEADS = r"depth|num_(hidden_)?layers", r"num_(attention_|key_value_)?heads"
_TEXT = VOCABULARY - 8  # ids from here on are kept for placeholders and other special tokens
_PADDING = "pixel_attention_mask", "pixel_mask"  # these go to the tower alone, and can be left out
_TEXT_WIDTHS = "hidden_size", "out_hidden_size", "text_hidden_size"


class Picture(NamedTuple):
    """The size of a random visual, in tokens, for a family whose visuals can differ in size."""

    height: int
    width: int
    frames: int = 1  # for a video


class SmallTower(NamedTuple):
    """A small config, and the layout of pixels that its model takes."""

    model_class: type[PreTrainedModel]
    config: PreTrainedConfig
    kind: Kind
    layout: int  # an index into `_layouts`
    splits_frames: bool  # whether text, such as a timestamp, comes between the frames of a video

    def model(self, seed: int = 0) -> PreTrainedModel:
        return small_model(self.model_class, self.config, seed, has_tower=True)

    def row(self, model: PreTrainedModel, parts: Sequence[int | Picture], seed: int = 0) -> Inputs:
        """The processor's output for one row of pictures and of so many tokens of text."""
        generator, ids, visuals = torch.Generator().manual_seed(seed), [], []
        placeholder = placeholder_id(model.config, self.kind)
        for part in parts:
            if isinstance(part, Picture):
                visuals.append(inputs := _layouts(model, self.kind, part, generator)[self.layout])
                count = _count_features(model, self.kind, inputs)
                runs = part.frames if self.splits_frames else 1
                ids += ([2, *[placeholder] * (count // runs)] * runs)[1:]
            else:
                ids += torch.randint(2, _TEXT, [part], generator=generator).tolist()
        row = {name: torch.cat([x[name] for x in visuals]) for name in visuals[0]}
        row["input_ids"] = torch.tensor([ids])
        return row | types_argument(model, (row["input_ids"] == placeholder) * TOKEN_TYPES[self.kind])


def small_tower(model_class: type[PreTrainedModel], config: PreTrainedConfig, kind: Kind) -> SmallTower:
    """Return the smallest copy whose stock code runs on a row with such visuals, or raise `NotSmall`."""
    if not isinstance(getattr(config, "vision_config", None), PreTrainedConfig):
        raise NotSmall("it has no vision_config")
    text = text_config(shallower(weightless(model_class, small_config(model_class, config))))
    reasons = []
    for narrows, crops in ((True, True), (True, False), (False, True)):
        try:
            small = _shrunk(config, text, narrows, crops)
            model = small_model(model_class, small, has_tower=True)
        except Exception as error:  # a model can reject small sizes with any exception
            reasons.append(first_line(error))
            continue
        layouts = range(len(_layouts(model, kind, Picture(1, 1), torch.Generator())))
        for layout, splits_frames in product(layouts, [False, True] if kind == "video" else [False]):
            found = SmallTower(model_class, small, kind, layout, splits_frames)
            try:
                with torch.no_grad():
                    row = found.row(model, [2, Picture(2, 3, 2), 2, Picture(3, 2, 3), 2])
                    if model(**row, use_cache=False).logits.isfinite().all():
                        return found
            except Exception as error:
                reasons.append(first_line(error))
    raise NotSmall("; ".join([*dict.fromkeys(reasons)][:2]) or "its logits are not finite")


def _shrunk(config: PreTrainedConfig, text: PreTrainedConfig, narrows: bool, crops: bool) -> PreTrainedConfig:
    """Give the tower two layers. `narrows` also leaves it two heads, and `crops` makes its images 12 patches wide."""
    small, width = with_text(config, copy.deepcopy(text)), config.get_text_config(decoder=True).hidden_size
    vars(small).pop("quantization_config", None)
    tower = vars(small.vision_config)
    own = "embed_dim" if "embed_dim" in tower else "hidden_size"
    heads = next((x for name, x in tower.items() if re.fullmatch(_HEADS, name) and isinstance(x, int)), 1)
    divisor, tower_width = heads // 2 if narrows and heads % 2 == 0 else 1, tower.get(own)

    def value(name: str, x: Any) -> Any:
        if isinstance(x, list | tuple) and re.search(r"layer|index|indices", name):
            return type(x)(range(2) if type(next(iter(x), 0)) is int else x)[: min(len(x), 2)]
        if isinstance(x, float) and "drop" in name:  # such as dropout, or stochastic depth
            return 0.0
        if type(x) is not int:
            return x
        if re.fullmatch(_DEPTHS, name) or name.endswith("feature_layer"):
            return max(min(x, 2), -2)
        if name != own and (name in _TEXT_WIDTHS or x == width):
            return text.hidden_size
        if x == tower_width or re.fullmatch(_HEADS, name):
            return max(x // divisor, 1)
        if name == "mm_tokens_per_image" and crops:
            return 9
        if name == "image_size" and crops and type(tower.get("patch_size")) is int:
            return 12 * tower["patch_size"]
        return min(x, 32) if narrows and "intermediate" in name else VOCABULARY if name == "vocab_size" else x

    for values in (tower, vars(small)):
        values.update({name: value(name, x) for name, x in values.items()})
    special = [name for name in vars(small) if re.fullmatch(r".*_token_(id|index)", name)]
    for name in special:
        setattr(small, name, VOCABULARY - 1)
    for offset, kind in enumerate(PIXELS):
        if hasattr(small, f"{kind}_token_id"):
            setattr(small, f"{kind}_token_id", _TEXT + offset)
    return small


def _layouts(model: PreTrainedModel, kind: Kind, picture: Picture, generator: torch.Generator) -> list[Inputs]:
    """Return one random visual in each of the layouts that the model's arguments allow."""
    size, names = partial(tower_setting, model), {x for x in argument_names(model) if kind_of_argument(x) == kind}
    patch, frames = size("patch_size", default=16), picture.frames if kind == "video" else 1
    merge = size("spatial_merge_size", "merge_size", "merge_kernel_size", "pooling_kernel_size")
    height, width, side = picture.height * merge, picture.width * merge, size("image_size", default=12 * patch)
    given: dict[str, Any] = {"second_per_grid_ts": [0.75], "num_frames_per_video": [frames]}
    if f"{kind}_grid_thw" in names:
        given[f"{kind}_grid_thw"], count = [[frames, height, width]], frames * height * width
        depth = size("temporal_patch_size")
        shapes = [(count, 3 * depth * patch**2), (count, 3 * patch**2), (count, 3, patch, patch)]
    elif f"{kind}_position_ids" in names:
        places = [[x, y] for y in range(height) for x in range(width)]
        given[f"{kind}_position_ids"] = [places + [[-1, -1]] * (16 * merge**2 - len(places))] * frames
        shapes = [(frames, 16 * merge**2, 3 * x**2) for x in (patch, patch * merge)]
    else:
        shapes = [(frames, 3, side, side), (1, frames, 3, side, side)]
        given["image_sizes"] = [[side, side]]
    names |= {x for x in argument_names(model) if "token_type" in x}
    if unknown := sorted(names - {*given, PIXELS[kind], *TYPE_ARGUMENTS, *_PADDING}):
        raise NotSmall(f"it also takes `{unknown[0]}`")
    others = {name: torch.tensor(x) for name, x in given.items() if name in names}
    each = [others, {}] if others.keys() == {"image_sizes"} else [others]  # only some towers take the sizes
    return [x | {PIXELS[kind]: torch.rand(shape, generator=generator)} for x in each for shape in shapes]


def _count_features(model: PreTrainedModel, kind: Kind, inputs: Inputs) -> int:
    owner = backbone_of(model) if hasattr(backbone_of(model), f"get_{kind}_features") else model
    with torch.no_grad():
        output = getattr(owner, f"get_{kind}_features")(**inputs, return_dict=True)
    features = output.last_hidden_state if output.pooler_output is None else output.pooler_output
    return sum(x.shape[:-1].numel() for x in ([features] if isinstance(features, Tensor) else features))
