"""A tiny model of each family that is tested with images, and the inputs that its processor would make."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from longspan.batch.row import Row
from longspan.batch.visual import Visual
from longspan.engine.hf.vision import vision_parts
from tests.families import GEMMA_4, LINEAR, MIXED, MROPE, SECTIONS, UNIFIED
from tests.helpers import gradients, tiny_config

IMAGE, VIDEO, BREAK = 90, 91, 92  # the placeholders, and a token between the parts of a visual
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 2}
_QWEN = {"hidden_size": 16, "intermediate_size": 24, "depth": 2, "num_heads": 2, "patch_size": 2, "out_hidden_size": 32}
_GEMMA_4 = GEMMA_4 | {"initializer_range": 0.1, "use_bidirectional_attention": "vision", "pad_token_id": 0}
# The text model's type and configuration, the tower's configuration, and the wrapper's. Windows end inside an image.
CONFIGS = {
    "smolvlm": ("llama", {}, _TOWER | {"image_size": 12}, {"scale_factor": 2, "pad_token_id": 0}),
    "mistral3": ("mistral", {"sliding_window": 11}, _TOWER | {"model_type": "pixtral", "head_dim": 8}, {}),
    "qwen2_5_vl": (
        "qwen2_5_vl_text",
        SECTIONS | MIXED | {"use_sliding_window": True},
        _QWEN | {"window_size": 8, "fullatt_block_indexes": [1]},
        {},
    ),
    "qwen3_vl": (
        "qwen3_vl_text",
        SECTIONS | {"num_hidden_layers": 3},
        _QWEN | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16},
        {},
    ),
    "qwen3_5": ("qwen3_5_text", LINEAR | {"rope_parameters": MROPE}, _QWEN | {"num_position_embeddings": 16}, {}),
    "gemma3": ("gemma3_text", MIXED, _TOWER | {"image_size": 12, "vision_use_head": False}, {"mm_tokens_per_image": 9}),
    "gemma4": (
        "gemma4_text",
        _GEMMA_4,
        _TOWER | {"head_dim": 8, "num_key_value_heads": 2, "pooling_kernel_size": 2, "position_embedding_size": 16},
        {},
    ),
    "gemma4_unified": (
        "gemma4_unified_text",
        UNIFIED,
        {"mm_embed_dim": 8, "output_proj_dims": 8, "mm_posemb_size": 8, "patch_size": 2, "pooling_kernel_size": 1},
        {},
    ),
}
QWEN = "qwen2_5_vl", "qwen3_vl", "qwen3_5"


def vision_model(family, trains="all", device="cpu"):
    """`trains` names what needs a gradient: all, or some of decoder, tower and aligner."""
    torch.manual_seed(0)
    kind, text, tower, more = CONFIGS[family]
    more = more | {"tie_word_embeddings": False, "image_token_id": IMAGE}
    more |= {"video_token_id": VIDEO} if family in QWEN or family == "gemma4" else {}
    text = tiny_config(kind, **text).to_dict()
    config = AutoConfig.for_model(family, text_config=text, vision_config=dict(tower), **more)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    parts = vision_parts(model)
    with torch.no_grad():
        for name, x in model.named_parameters():
            part = "tower" if x in parts.tower else "aligner" if x in parts.aligner else "decoder"
            x.requires_grad_(trains == "all" or part in trains)
            if name.endswith(("A_log", "dt_bias")):
                x.normal_(-1.5, 0.5)
            elif part != "decoder" and x.ndim > 1:
                x.normal_(std=x[0].numel() ** -0.5)
            elif x.ndim == 1:
                x.add_(torch.randn_like(x), alpha=0.2)
    return model.to(device).train()


class Picture(NamedTuple):
    """`height` and `width` count tokens, where the family's images can differ in size. A video has `frames`."""

    seed: int
    height: int = 3
    width: int = 3
    frames: int = 0


def processed(family, picture):
    """The tokens and the tensors of one image or video."""
    seed, height, width, frames = picture
    noise = partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    count = height * width
    if family in QWEN:
        pixels, grid = noise(max(frames, 1) * 4 * count, 24), torch.tensor([[max(frames, 1), 2 * height, 2 * width]])
        if not frames:
            return [IMAGE] * count, {"pixel_values": pixels, "image_grid_thw": grid}
        video = {"pixel_values_videos": pixels, "video_grid_thw": grid}
        if family == "qwen2_5_vl":
            return [VIDEO] * count * frames, video | {"second_per_grid_ts": torch.tensor([0.75])}
        return ([BREAK, *[VIDEO] * count] * frames)[1:], video
    if family == "mistral3":
        sizes = torch.tensor([[4 * height, 4 * width]])
        return ([BREAK, *[IMAGE] * width] * height)[1:], {"pixel_values": noise(1, 3, *sizes[0]), "image_sizes": sizes}
    if family == "smolvlm":  # a tall image has two crops
        crops = 1 + (height > width)
        mask = torch.ones(1, crops, 12, 12, dtype=torch.long)
        inputs = {"pixel_values": noise(1, crops, 3, 12, 12), "pixel_attention_mask": mask}
        return ([BREAK, *[IMAGE] * 9] * crops)[1:], inputs
    if family == "gemma3":
        return [IMAGE] * 9, {"pixel_values": noise(1, 3, 12, 12)}
    pool = 2 if family == "gemma4" else 1
    places = torch.cartesian_prod(torch.arange(pool * height), torch.arange(pool * width)).flip(1)
    places = torch.cat([places, torch.full([16 * pool**2 - len(places), 2], -1)]).repeat(max(frames, 1), 1, 1)
    pixels = noise(*places.shape[:2], 12)
    if not frames:
        return [IMAGE] * count, {"pixel_values": pixels, "image_position_ids": places}
    video = {"pixel_values_videos": pixels, "video_position_ids": places}
    return ([BREAK, *[VIDEO] * count] * frames)[1:], video | {"num_frames_per_video": torch.tensor([frames])}


class Example(NamedTuple):
    ids: torch.Tensor
    labels: torch.Tensor
    visuals: list[tuple[Picture, range, dict]]


def example(family, *parts, seed=0):
    """A row from pictures and lengths of text. All its text is labelled. Its last part depends on `seed`."""
    ids, visuals = [], []
    for at, part in enumerate(parts):
        if isinstance(part, Picture):
            tokens, inputs = processed(family, part)
            visuals.append((part, range(len(ids), len(ids) + len(tokens)), inputs))
        else:
            tokens = np.random.default_rng([at, seed * (at == len(parts) - 1)]).integers(4, IMAGE, part).tolist()
        ids += tokens
    ids = torch.tensor(ids)
    return Example(ids, ids.where(ids < IMAGE, -100), visuals)


def batch_for(family, examples, side="right", device="cpu"):
    """The processor's output for these rows, with labels."""

    def padded(rows, value=0):
        return torch.nn.utils.rnn.pad_sequence(rows, True, value, side)

    ids = padded([x.ids for x in examples])
    batch = {"input_ids": ids, "labels": padded([x.labels for x in examples], -100)}
    batch["attention_mask"] = padded([torch.ones_like(x.ids) for x in examples])
    if family not in ("smolvlm", "mistral3"):
        batch["token_type_ids" if family == "gemma3" else "mm_token_type_ids"] = (ids == IMAGE) + 2 * (ids == VIDEO)
    each = [inputs for x in examples for *_, inputs in x.visuals]
    for name in {name for inputs in each for name in inputs}:
        tensors = [inputs[name] for inputs in each if name in inputs]
        if family == "smolvlm":
            rows = [[inputs[name][0] for *_, inputs in x.visuals] or [tensors[0][0, :0]] for x in examples]
            tensors = [torch.nn.utils.rnn.pad_sequence([torch.cat(row) for row in rows], True)]
        elif (family, name) == ("mistral3", "pixel_values"):
            tensors = [torch.nn.functional.pad(x, (0, 16 - x.shape[3], 0, 16 - x.shape[2])) for x in tensors]
        batch[name] = torch.cat(tensors)
    return {name: x.to(device) for name, x in batch.items()}


def row_of(each, loads=None):
    """The row as the data pipeline hands it over. A picture is added to the list `loads` when it is read."""

    def load(picture, inputs):
        if loads is not None:
            loads.append(picture)
        return {name: x.numpy() for name, x in inputs.items()}

    visuals = []
    for picture, tokens, inputs in each.visuals:
        layout = {name: x.numpy() for name, x in inputs.items() if "grid" in name}
        kind, digest = "video" if picture.frames else "image", hash(picture) % 2**63
        visuals.append(Visual(kind, digest, tokens, layout, partial(load, picture, inputs)))
    return Row(each.ids.int().numpy(), each.labels.int().numpy(), "", visuals=tuple(visuals))


def stock_step(family, model, examples):
    """(loss, gradients) of the stock model, one row at a time, averaged over all labelled tokens."""
    assert not hasattr(model, "_longspan")
    counts, total = [int((x.labels[1:] != -100).sum()) for x in examples], 0.0
    for each, count in zip(examples, counts, strict=True):
        loss = model(**batch_for(family, [each], device=model.device), use_cache=False).loss * count / sum(counts)
        if loss.requires_grad:
            loss.backward()
        total += loss.item()
    return total, gradients(model)


def stock_reply(family, model, each, count):
    """The stock model's greedy reply, and the logits of each of its tokens."""
    inputs = batch_for(family, [each], device=model.device)
    del inputs["labels"]
    settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    found = model.generate(**inputs, max_new_tokens=count, **settings, suppress_tokens=[IMAGE, VIDEO])
    return found.sequences[0, len(each.ids) :].tolist(), torch.cat(found.logits)
