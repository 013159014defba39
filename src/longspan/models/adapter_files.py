"""Reads a PEFT adapter for a model that is not quite the one that it was saved from.

Its trainer may have resized the vocabulary, or have loaded only the language model of a model with a vision tower.
"""

import re
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from peft import PeftConfig, load_peft_weights
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from safetensors import SafetensorError
from torch import Tensor
from transformers import PreTrainedModel

from longspan.engine.hf.structure import decoder_of, head_of, text_config
from longspan.utils.errors import Refused, first_line

_PREFIX = "base_model.model."
_ADDED_BY_PEFT = re.compile(
    r"^base_model\.model\.|\.(base_layer|original_module|token_adapter|modules_to_save\.default)(?=\.)"
)


def base_name(name: str) -> str:
    """The name that a parameter of an adapted model had before PEFT wrapped its module."""
    return _ADDED_BY_PEFT.sub("", name)


def read_tensors(folder: str) -> dict[str, Tensor]:
    if not any(Path(folder).glob("adapter_model.*")):
        raise Refused(f"{folder} has no adapter_model.safetensors. Copy the adapter again.")
    try:
        return load_peft_weights(folder, device="cpu")
    except (OSError, SafetensorError, UnpicklingError, RuntimeError, ValueError) as error:
        raise Refused(f"Cannot read the adapter in {folder}: {first_line(error)}. Copy it again.") from error


class AdapterFiles:
    """An adapter's tensors and configuration, with the module names of `model`, which must not be adapted yet."""

    def __init__(self, folder: str, model: PreTrainedModel) -> None:
        self._folder, self._model = folder, model
        self._paths = {module: name for name, module in model.named_modules()}
        self.tensors = read_tensors(folder)
        self.key_mapping = self._find_key_mapping()
        if self.key_mapping:
            self.tensors = {_PREFIX + self._renamed(key.removeprefix(_PREFIX)): x for key, x in self.tensors.items()}

    def config(self) -> PeftConfig:
        config: Any = PeftConfig.from_pretrained(self._folder)
        if not self.key_mapping:
            return config
        # Targets and ranks may be given by regular expressions, which cannot be renamed. So list what they matched.
        inner = decoder_of(self._model).named_modules(prefix="model")
        names = [*(name for name, _ in inner), self._paths[head_of(self._model)]]
        config.target_modules = {self._renamed(name) for name in names if check_target_module_exists(config, name)}
        config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
        names += [name for name, _ in decoder_of(self._model).named_parameters(prefix="model")]
        for field in ("rank_pattern", "alpha_pattern"):
            if pattern := getattr(config, field, None):
                keys = {self._renamed(name): get_pattern_key(list(pattern), name) for name in names}
                setattr(config, field, {name: pattern[key] for name, key in keys.items() if key in pattern})
        if getattr(config, "target_parameters", None):
            config.target_parameters = list(map(self._renamed, config.target_parameters))
        if getattr(config, "modules_to_save", None):
            endings = tuple(f".{name}" for name in config.modules_to_save)
            config.modules_to_save = [self._renamed(name) for name in names if f".{name}".endswith(endings)]
        return config

    def vocabulary(self) -> int | None:
        """The number of rows of the embedding and the head that the adapter holds whole, or None if it has neither."""
        ends = [self._model.get_input_embeddings(), self._model.get_output_embeddings()]
        ends[1] = ends[1] or ends[0]  # a classifier has no LM head
        shapes = {base_name(key): x.shape for key, x in self.tensors.items()}
        rows = {self._paths[x]: shape[0] for x in ends if (shape := shapes.get(f"{self._paths[x]}.weight"))}
        if not rows:
            return None
        size, own = max(rows.values()), text_config(self._model).vocab_size
        if size > own and len(rows) == 1 and ends[0].weight is not ends[1].weight:
            (lacking,) = {self._paths[x] for x in ends} - rows.keys()
            raise Refused(
                f"The adapter in {self._folder} was trained with {size:,} tokens where its base model has {own:,}, "
                f"but it does not hold the resized {lacking}. Give the resized model as --model."
            )
        return size

    def _find_key_mapping(self) -> dict[str, str]:
        """PEFT's `key_mapping` for an adapter of AutoModelForCausalLM, whose decoder is always called `model`."""
        decoder = self._paths[decoder_of(self._model)]
        in_model = [key for key in self.tensors if key.startswith(f"{_PREFIX}model.")]
        children = tuple(f"{_PREFIX}model.{name}." for name, _ in decoder_of(self._model).named_children())
        is_text_only = decoder != "model" and in_model and all(key.startswith(children) for key in in_model)
        return {r"^model\.": f"{decoder}."} if is_text_only else {}

    def _renamed(self, name: str) -> str:
        ((pattern, decoder),) = self.key_mapping.items()
        return re.sub(pattern, decoder, name)
