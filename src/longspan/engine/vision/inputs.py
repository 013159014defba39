"""Split a processor's output into single images and videos, and join single ones into a batch.

Processors lay out their pixels in a few ways, which are told apart by the names and shapes of the tensors.
"""

import math
import re
import zlib
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from longspan.batch.visual import Kind, Visual
from longspan.engine.hf.vision import PIXELS, TOKEN_TYPES, argument_names, placeholder_id, types_argument
from longspan.engine.vision.layout import token_types
from longspan.utils.errors import Refused

Inputs = dict[str, Tensor]  # the arguments of a model's `forward` that describe visuals

_LAYOUT = "image_grid_thw", "video_grid_thw", "second_per_grid_ts"
VIDEO_PIECE = 1024  # the tower reads as many frames of a video at once as give about this many tokens


class Piece(NamedTuple):
    inputs: Inputs
    tokens: int  # how many placeholders its features replace


def take_visuals(model: PreTrainedModel, ids: Tensor | None, arguments: dict[str, Any]) -> list[Visual]:
    """Remove the pixels from a call's `arguments`. Return its visuals, with their tokens in the flattened `ids`."""
    visuals: list[Visual] = []
    for kind in PIXELS:
        if arguments.get(PIXELS[kind]) is None or PIXELS[kind] not in argument_names(model):
            continue
        if ids is None:
            raise Refused(f"In tiles, {PIXELS[kind]} needs input_ids, not inputs_embeds.")
        names = [name for name in arguments if name in argument_names(model) and kind_of_argument(name) == kind]
        given = {name: torch.as_tensor(x) for name in names if (x := arguments.pop(name)) is not None}
        if given[PIXELS[kind]].requires_grad and torch.is_grad_enabled():
            raise Refused(f"In tiles, {PIXELS[kind]} gets no gradient. Detach it.")
        visuals += _visuals(model, kind, ids.flatten().cpu(), given)
    return sorted(visuals, key=lambda visual: visual.tokens.start)


def kind_of_argument(name: str) -> Kind | None:
    """The kind of visual that this argument of a model's `forward` describes, if any."""
    return "video" if re.search("video|second_per_grid", name) else "image" if re.search("pixel|image", name) else None


def stock_inputs(model: PreTrainedModel, ids: Tensor, visuals: Sequence[Sequence[Visual]]) -> Inputs:
    """What the stock model needs besides `ids`, whose rows are padded on the right and have these `visuals`."""
    if not any(visuals):
        return {}
    loaded = [loaded_inputs(model, visual) for each in visuals for visual in each]
    names = {name for inputs in loaded for name in inputs}
    joined = {name: _padded_cat([inputs[name] for inputs in loaded if name in inputs]) for name in names}
    types = torch.stack([token_types(model, row, each) for row, each in zip(ids.cpu(), visuals, strict=True)])
    return {name: x.to(ids.device) for name, x in (joined | types_argument(model, types)).items()}


def loaded_inputs(model: PreTrainedModel, visual: Visual) -> Inputs:
    return {name: torch.as_tensor(x) for name, x in visual.load().items() if name in argument_names(model)}


def pieces_of(model: PreTrainedModel, kind: Kind, inputs: Inputs, tokens: int) -> list[Piece]:
    """Cut one visual into what the tower reads at once: a few frames of a video, or one crop of a large image."""
    if _has_crops(model, kind, inputs):
        crops = _crops(inputs)
        return (
            [Piece(crop, tokens // len(crops)) for crop in crops]
            if not tokens % len(crops)
            else [Piece(inputs, tokens)]
        )
    grid = inputs.get("video_grid_thw")
    if grid is None or len(grid) != 1 or tokens % (frames := int(grid[0, 0])):
        return [Piece(inputs, tokens)]
    step = max(min(VIDEO_PIECE * frames // tokens, frames // 2), 1)
    pieces = []
    for pixels in inputs[PIXELS[kind]].unflatten(0, (frames, -1)).split(step):
        own = {PIXELS[kind]: pixels.flatten(0, 1), "video_grid_thw": pad(grid[:, 1:], (1, 0), value=len(pixels))}
        pieces.append(Piece(inputs | own, tokens // frames * len(pixels)))
    return pieces


def _visuals(model: PreTrainedModel, kind: Kind, ids: Tensor, given: Inputs) -> list[Visual]:
    each = _crops(given) if _has_crops(model, kind, given) else _split(kind, given)
    places = (ids == placeholder_id(model.config, kind)).nonzero().flatten()
    edges = pairwise(accumulate(_token_counts(kind, each, places), initial=0))
    visuals = []
    for inputs, digest, (first, last) in zip(each, _digests(kind, each), edges, strict=True):
        layout = {name: inputs[name].cpu().numpy() for name in _LAYOUT if name in inputs}
        tokens = range(int(places[first]), int(places[last - 1]) + 1)
        visuals.append(Visual(kind, digest, tokens, layout, partial(_unchanged, inputs, _versions(inputs))))
    return visuals


def _unchanged(inputs: Inputs, versions: list[int]) -> Inputs:
    if _versions(inputs) != versions:
        raise Refused(
            "The pixels changed between the forward and the backward pass, so the tower cannot be recomputed. "
            "Call backward() before writing to that tensor."
        )
    return inputs


def _versions(inputs: Inputs) -> list[int]:
    return [x._version for x in inputs.values() if not x.is_inference()]


def _has_crops(model: PreTrainedModel, kind: Kind, inputs: Inputs) -> bool:
    """Whether the pixels are [rows, crops, channels, height, width], and the tower reads each crop by itself."""
    return inputs[PIXELS[kind]].ndim == 5 and "pixel_attention_mask" in argument_names(model)


def _crops(inputs: Inputs) -> list[Inputs]:
    """Return each crop as a batch of one. Crops that are all zeros only pad a row, and are left out."""
    real = inputs[PIXELS["image"]].flatten(2).any(2).nonzero().tolist()
    return [{name: x[row, crop][None, None] for name, x in inputs.items()} for row, crop in real]


def _split(kind: Kind, inputs: Inputs) -> list[Inputs]:
    """A tensor has either one entry for each visual, or the patches or frames of all visuals one after another."""
    if (grid := inputs.get(f"{kind}_grid_thw")) is not None:
        sizes = grid.prod(-1).tolist()
    elif (frames := inputs.get("num_frames_per_video")) is not None:
        sizes = frames.tolist()
    else:
        sizes = [1] * len(inputs[PIXELS[kind]])
    if odd := [name for name, x in inputs.items() if not x.ndim or len(x) not in (sum(sizes), len(sizes))]:
        raise Refused(f"`{odd[0]}` does not divide into {len(sizes)} {kind}s. Pass the processor's output as it is.")
    parts = [x.split(sizes if len(x) == sum(sizes) else 1) for x in inputs.values()]
    return [dict(zip(inputs, each, strict=True)) for each in zip(*parts, strict=True)]


def _token_counts(kind: Kind, visuals: Sequence[Inputs], places: Tensor) -> list[int]:
    """Divide the placeholders at `places` among the visuals. The model checks each count when its tower runs."""
    runs = (places - torch.arange(len(places), device="cpu")).unique_consecutive(return_counts=True)[1]
    if len(runs) == len(visuals):
        return runs.tolist()
    areas = [_area(kind, inputs) for inputs in visuals]
    if not (len(places) and areas) or any(area * len(places) % sum(areas) for area in areas):
        raise Refused(
            f"input_ids has {len(places)} {kind} tokens, which do not fit the {len(visuals)} {kind}s in "
            f"{PIXELS[kind]}. Pass the processor's output as it is, and cut no {kind}'s tokens."
        )
    return [area * len(places) // sum(areas) for area in areas]


def _area(kind: Kind, inputs: Inputs) -> int:
    """A number in proportion to one visual's tokens."""
    if (positions := inputs.get(f"{kind}_position_ids")) is not None:
        return int((positions[..., 0] >= 0).sum())
    sizes = inputs.get(f"{kind}_grid_thw", inputs.get(f"{kind}_sizes"))
    return 1 if sizes is None else math.prod(sizes.flatten().tolist())


def _digests(kind: Kind, visuals: Sequence[Inputs]) -> list[int]:
    """Give equal visuals equal numbers, and all others different ones.

    Hashing would copy every pixel from the device. So a checksum finds the candidates, and these are compared.
    """
    seen: dict[int, Inputs] = {}
    digests = []
    for inputs in visuals:
        sums = [x.contiguous().view(torch.int16).sum(dtype=torch.int16) for x in inputs.values() if x.itemsize > 1]
        digest = zlib.crc32(repr([int(x) for x in sums]).encode()) + (TOKEN_TYPES[kind] << 32)
        while not all(map(torch.equal, seen.setdefault(digest, inputs).values(), inputs.values())):
            digest += 1
        digests.append(digest)
    return digests


def _padded_cat(tensors: Sequence[Tensor]) -> Tensor:
    """Join along the first dimension, with zeros where the other dimensions differ, as processors do."""
    most = [max(sizes) for sizes in zip(*(x.shape[1:] for x in tensors), strict=True)]
    padded = []
    for x in tensors:
        missing = [whole - own for whole, own in zip(most, x.shape[1:], strict=True)]
        padded.append(pad(x, [count for each in reversed(missing) for count in (0, each)]))
    return torch.cat(padded)
