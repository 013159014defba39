"""The memory of a vision tower and of its features, by formula. A tower reads its grids, so it cannot be traced."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from longspan.batch.visual import Visual
from longspan.engine.hf.structure import text_config
from longspan.engine.hf.vision import argument_names, sees_both_ways, tower_setting, vision_parts
from longspan.engine.vision.inputs import VIDEO_PIECE

# Values that one of the tower's layers holds for a patch, in multiples of its width and of its MLP's. They are
# upper bounds on what `tests/engine/test_images.py` measures.
_PASSING, _KEPT = (14, 3), (16, 3)  # without and with an autograd graph
_NORM = 6  # further bytes for each value that passes through an RMS norm, which keeps it in fp32


class VisualSizes(NamedTuple):
    """What planning needs to know about a call's images and videos. The default is for text alone."""

    share: float = 0  # the fraction of the call's tokens that belong to visuals
    largest: int = 0  # the most tokens of one visual
    piece: int = 0  # the most tokens whose pixels the tower reads at once

    @classmethod
    def of(cls, visuals: Iterable[Visual], share: float = 1) -> "VisualSizes":
        largest = piece = 0
        for visual in visuals:
            count, grid = len(visual.tokens), visual.layout.get("video_grid_thw")
            own = count if grid is None else min(count, max(VIDEO_PIECE, count // int(grid[0, 0])))
            largest, piece = max(largest, count), max(piece, own)
        return cls(share if largest else 0, largest, piece)


class TowerMemory(NamedTuple):
    peak: float = 0  # bytes on the device while the tower runs, when no tile does
    features: float = 0  # bytes in the store for each of the call's tokens
    whole: int = 0  # the most tokens that must stay in one tile

    def with_gaps(self, tokens: int, tile: int) -> int:
        """At most how long a stream gets when no image may cross the edge of a tile of `tile` tokens."""
        return tokens if tokens <= tile else math.ceil(tokens * (1 + min(self.whole / max(tile - self.whole, 1), 1)))


def tower_memory(model: PreTrainedModel, sizes: VisualSizes) -> TowerMemory:
    """For a call with such visuals, under the present grad mode. `model` needs no weights."""
    if not sizes.largest:
        return TowerMemory()
    parts, size = vision_parts(model), model.dtype.itemsize
    trained = [x for x in parts.tower | parts.aligner if x.requires_grad and torch.is_grad_enabled()]
    added = getattr(getattr(model.config, "vision_config", None), "deepstack_visual_indexes", ())
    token = (1 + len(added)) * text_config(model).hidden_size
    patches = _patches(model, sizes.piece)
    width, mlp = tower_setting(model, "embed_dim", "hidden_size"), tower_setting(model, "intermediate_size")
    mlp = mlp if mlp > 1 else 4 * width
    kept = tower_setting(model, "depth", "num_hidden_layers") if parts.tower.intersection(trained) else 0
    values = sum(count * (x * width + y * mlp) for count, (x, y) in ((1, _PASSING), (kept, _KEPT)))
    norms = sum("RMSNorm" in type(x).__name__ for x in model.get_encoder(modality="image").modules()) if kept else 0
    # Eager attention holds the scores of every head. A tower without grids also builds a mask.
    is_eager = getattr(model.config, "vision_config", model.config)._attn_implementation == "eager"
    scores = tower_setting(model, "num_heads", "num_attention_heads") * (3 + 2 * kept) if is_eager else 0
    scores += 0 if "image_grid_thw" in argument_names(model) else 2
    pixels = 3 * tower_setting(model, "patch_size") ** 2 * tower_setting(model, "temporal_patch_size")
    peak = patches * (values * size + norms * width * _NORM + 2 * pixels * 4) + scores * 4 * patches**2
    peak += sizes.largest * token * (4 * size + (4 if trained else 0)) + sum((4 + size) * x.numel() for x in trained)
    features = sizes.share * token * size * (2 if trained else 1)
    return TowerMemory(peak, features, sizes.piece if sees_both_ways(model) else 0)


def _patches(model: PreTrainedModel, tokens: int) -> int:
    """How many patches the tower reads for `tokens` tokens."""
    each = tower_setting(model, "spatial_merge_size", "merge_size", "pooling_kernel_size", "scale_factor") ** 2
    whole = (tower_setting(model, "image_size") // tower_setting(model, "patch_size")) ** 2
    if "pixel_attention_mask" in argument_names(model) and whole:  # it reads one crop at a time
        return whole
    if (fixed := tower_setting(model, "mm_tokens_per_image", "image_seq_length")) > 1:
        each = max(each, whole // fixed)
    return tokens * each
