"""The chat templates that the trl package carries, each with a byte tokenizer that has its special tokens."""

import re
from importlib.util import find_spec
from pathlib import Path

from tests.helpers import byte_tokenizer

FOLDER = Path(find_spec("trl").submodule_search_locations[0], "chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
# By how a template's name begins: the end-of-text token, and then the other tokens that its models stop on.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "diffusion_gemma": ["<eos>", "<turn|>", "<|tool_response>"],
    "gemma4": ["<eos>", "<turn|>", "<|tool_response>"],
    "gemma": ["<eos>", "<end_of_turn>"],
    "glm": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["<eos>", "</assistant>"],
    "llama3": ["<|eot_id|>", "<|eom_id|>"],
    "llava": ["</s>"],
    "mistral": ["</s>"],
    "muse": ["<|eot|>"],
    "olmo3": ["<|endoftext|>", "<|im_end|>"],
    "phi3": ["<|endoftext|>", "<|end|>"],
    "phi4_mini": ["<|endoftext|>", "<|end|>"],
    "smolvlm": ["<end_of_utterance>"],
    "": ["<|im_end|>"],
}
_SPECIAL = re.compile(r"<\|[\w/]+\|?>|<\w+\|>|<｜[^｜<>]+｜>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>")


def published(name):
    """Return the tokenizer for a template, and the ids of its stop tokens."""
    template = (FOLDER / f"{name}.jinja").read_text()
    stops = next(stops for start, stops in STOPS.items() if name.startswith(start))
    tokenizer = byte_tokenizer(template)
    tokenizer.add_special_tokens({"additional_special_tokens": sorted({*_SPECIAL.findall(template), *stops})})
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    tokenizer.eos_token = stops[0]
    return tokenizer, tokenizer.convert_tokens_to_ids(stops)
