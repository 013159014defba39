"""Tiny vision-language models with their families' real processors, and image, PDF and video files for them."""

import itertools
import json
from importlib.util import find_spec

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from tests.helpers import CHATML, tiny_config
from tests.visuals import CONFIGS

needs_torchvision = pytest.mark.skipif(not find_spec("torchvision"), reason="needs the `vision` extra")

_QWEN = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
_QWEN |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
_GEMMA = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
_SMOL = {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
_SMOL |= {f"row_{x}_{y}_token": f"<row_{x}_col_{y}>" for x, y in itertools.product("12", repeat=2)}
_SMOL |= {"global_image_token": "<global-img>", "end_token": "<end_of_utterance>"}
# Each family's special tokens, and what its chat template writes for an image.
_TOKENS = {
    "smolvlm": (_SMOL, "<image>"),
    "mistral3": ({"image_token": "[IMG]", "break_token": "[IMG_BREAK]", "end_token": "[IMG_END]"}, "[IMG]"),
    "gemma3": (_GEMMA, "<start_of_image>"),
    "gemma4": (_GEMMA | {f"{x}_token": f"<|{x}|>" for x in ("image", "audio", "boa", "eoa")}, "\n\n<|image|>\n\n"),
    **dict.fromkeys(["qwen2_5_vl", "qwen3_vl", "qwen3_5"], (_QWEN, "<|vision_start|><|image_pad|><|vision_end|>")),
}
FAMILIES = [pytest.param(x, marks=[needs_torchvision] * (x not in ("smolvlm", "gemma3"))) for x in _TOKENS]


def _template(image):
    marks = {"image": image, "video": image.replace("image", "video")}
    parts = "{% for x in m.content %}{{ x.text if x.type == 'text' else marks[x.type] }}{% endfor %}"
    return (
        f"{{% set marks = {marks!r} %}}{{% for m in messages %}}"
        f"{{{{ '<|im_start|>' + m.role + '\n' }}}}{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{parts}"
        "{% endif %}{{ '<|im_end|>\n' }}{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )


def _tokenizer(special):
    """One token per byte, except that up to three line breaks are one token, as they are for Gemma."""
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "ĊĊĊ"]
    core = Tokenizer(models.BPE({x: at for at, x in enumerate(alphabet)}, [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>", "<|im_end|>", *special.values()])
    ends = {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens=special, **ends)


def _processor(family, tokenizer):
    if family == "smolvlm":  # HuggingFaceTB/SmolVLM-256M-Instruct has this processor too
        sizes = {"size": {"longest_edge": 24}, "max_image_size": {"longest_edge": 12}}
        return transformers.Idefics3Processor(transformers.Idefics3ImageProcessorPil(**sizes), tokenizer, 9)
    if family == "mistral3":
        images = transformers.PixtralImageProcessorPil(size={"longest_edge": 16}, patch_size=2)
        return transformers.PixtralProcessor(images, tokenizer, patch_size=2, spatial_merge_size=2)
    if family == "gemma3":
        images = transformers.Gemma3ImageProcessorPil(size={"height": 12, "width": 12})
        return transformers.Gemma3Processor(images, tokenizer, image_seq_length=9)
    if family == "gemma4":
        sizes = {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70}
        images, videos = transformers.Gemma4ImageProcessor(**sizes), transformers.Gemma4VideoProcessor(**sizes)
        return transformers.Gemma4Processor(transformers.Gemma4AudioFeatureExtractor(), images, tokenizer, videos)
    sizes = {"patch_size": 2, "size": {"shortest_edge": 16, "longest_edge": 400}}
    images = transformers.Qwen2VLImageProcessor(**sizes)
    if family == "qwen2_5_vl":
        return transformers.Qwen2_5_VLProcessor(images, tokenizer, transformers.Qwen2VLVideoProcessor(**sizes))
    return transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor(**sizes))


def write_model(family, folder):
    """Qwen2.5-VL gets a template for images only in its processor, and one for text in its tokenizer."""
    special, image = _TOKENS[family]
    processor = _processor(family, tokenizer := _tokenizer(special))
    kind, text, tower, more = CONFIGS[family]
    more = more | {f"{x}_id": tokenizer.convert_tokens_to_ids(y) for x, y in special.items() if "row" not in x}
    text = tiny_config(kind, **text | {"vocab_size": 280, "eos_token_id": tokenizer.eos_token_id}).to_dict()
    text |= {"max_position_embeddings": 4096} | ({"vocab_size_per_layer_input": 280} if family == "gemma4" else {})
    tower = tower | ({"position_embedding_size": 64} if family == "gemma4" else {})
    config = AutoConfig.for_model(family, text_config=text, vision_config=tower, tie_word_embeddings=False, **more)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for name, x in model.named_parameters():
            if "language_model" not in name and "text_model" not in name and x.ndim > 1:
                x.normal_(std=x[0].numel() ** -0.5)
    model.save_pretrained(folder)
    processor.chat_template = tokenizer.chat_template = _template(image)
    processor.save_pretrained(folder)
    if family == "qwen2_5_vl":
        (folder / "chat_template.jinja").unlink()
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": processor.chat_template}))
        settings = json.loads((path := folder / "tokenizer_config.json").read_text())
        path.write_text(json.dumps(settings | {"chat_template": CHATML}))
    return folder


def noise(seed, width=16, height=12):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def write_images(folder, count=6):
    """Write 0.png, 1.png and so on. Even and odd ones differ in size."""
    for seed in range(count):
        noise(seed, 16 - 8 * (seed % 2)).save(folder / f"{seed}.png")


def write_scan(path, *seeds):
    first, *others = (noise(seed, 60, 80) for seed in seeds)
    first.save(path, save_all=True, append_images=others)
    return path


def write_video(path, count=20, rate=10):
    """Each frame is an even grey of ten times its number."""
    av = pytest.importorskip("av")
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate, width=32, height=16)
        for number in range(count):
            container.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (32, 16), (10 * number,) * 3))))
        container.mux(stream.encode())
    return path


def stock_inputs(processor, messages, **arguments):
    """The stock processor's output for messages whose content is a list of texts and PIL images."""

    def part(each):
        return {"type": "text", "text": each} if isinstance(each, str) else {"type": "image", "image": each}

    roles = itertools.cycle(["user", "assistant"])
    messages = [{"role": role, "content": list(map(part, x))} for x, role in zip(messages, roles, strict=False)]
    return processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt", **arguments)
