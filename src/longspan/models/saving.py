"""Writes a model's folder, so that it loads wherever its base model does and holds all that the base held.

transformers 5 writes a config.json that transformers 4 misreads without an error. So the base's own config.json is
kept, and only what has changed is written into it.
"""

import copy
import json
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from longspan.engine.hf.structure import is_classifier
from longspan.engine.hf.support import stock_class
from longspan.runs.manifest import write_json
from longspan.utils.swap import swapped
from longspan.utils.terminal import without_progress_bars

# The settings of a language model that training or merging may change, besides its RoPE parameters.
CHANGEABLE = ("max_position_embeddings", "vocab_size", "tie_word_embeddings", "router_aux_loss_coef", "pad_token_id")
OF_HEAD = ("id2label", "label2id", "problem_type")
COMPANIONS = ("LICENSE*", "NOTICE*", "USE_POLICY*", "*processor_config.json")
CODE = "*.py"
_MOST_FILE = 2**31


def layer_of(name: str) -> str:
    """The numbered layer that a tensor is in, such as model.layers.3, or else the tensor's own name."""
    parts = name.split(".")
    return ".".join(parts[: next((at + 1 for at, part in enumerate(parts) if part.isdigit()), None)])


class WeightWriter:
    """Writes a model's weights as `save_pretrained` does, but is given them a few at a time."""

    def __init__(self, folder: Path, model: PreTrainedModel, room: int) -> None:
        """About `room` bytes of tensors are collected in CPU memory, and then written as one file."""
        self._folder, self._model, self._room = folder, model, min(room, _MOST_FILE)
        self._waiting: dict[str, Tensor] = {}
        self._files: list[Path] = []

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        """Add tensors to write. Pass all of a layer's tensors together, because saving may join or split them."""
        if sum(x.nbytes for x in (*self._waiting.values(), *tensors.values())) > self._room:
            self._write()
        for key, x in revert_weight_conversion(self._model, dict(tensors)).items():
            is_part = x.nbytes != x.untyped_storage().nbytes()  # safetensors refuses tensors that share memory
            self._waiting[key] = x.to("cpu", copy=is_part).contiguous()

    def close(self) -> None:
        self._write()
        if len(self._files) == 1:
            self._files[0].rename(self._folder / SAFE_WEIGHTS_NAME)
        else:
            _write_index(self._folder, self._files)

    def _write(self) -> None:
        if self._waiting:
            self._files.append(self._folder / f"model-{len(self._files) + 1:05}.safetensors")
            save_file(self._waiting, self._files[-1], {"format": "pt"})
            self._waiting = {}


def save_weights(model: PreTrainedModel, folder: Path) -> None:
    # transformers 5.17 refuses to save settings that it loads, such as a temperature without do_sample.
    with without_progress_bars(), swapped(model, "generation_config", GenerationConfig()):
        model.save_pretrained(folder)


def add_unloaded(folder: Path, tensors: dict[str, Tensor]) -> None:
    """Add the base's tensors that transformers does not load, such as the layers for multi-token prediction."""
    if not tensors:
        return
    if (folder / SAFE_WEIGHTS_NAME).exists():  # loaders would read this file alone, and not the index
        (folder / SAFE_WEIGHTS_NAME).rename(folder / "model-00001.safetensors")
    save_file(tensors, folder / "model-unloaded.safetensors", {"format": "pt"})
    _write_index(folder, sorted(folder.glob("model-*.safetensors")))


def _write_index(folder: Path, files: list[Path]) -> None:
    places = {key: file.name for file in files for key in safe_open(file, "pt").keys()}  # noqa: SIM118
    size = sum(file.stat().st_size for file in files)
    write_json(folder / SAFE_WEIGHTS_INDEX_NAME, {"metadata": {"total_size": size}, "weight_map": places})


def save_settings(model: PreTrainedModel, dtype: torch.dtype, of_base: dict[str, Any], folder: Path) -> None:
    """Write config.json and generation_config.json. `of_base` is the content of the base model's config.json."""
    written, name = _with_changes(of_base, model.config), str(dtype).removeprefix("torch.")
    for part in (written, *(x for x in written.values() if isinstance(x, dict))):
        part.pop("quantization_config", None)
        part |= {key: name for key in ("dtype", "torch_dtype") if part is written or key in part}
    written |= {"architectures": [stock_class(model).__name__], "transformers_version": transformers.__version__}
    if is_classifier(model):
        written |= {key: getattr(model.config, key) for key in OF_HEAD}
    else:
        model.generation_config.to_json_file(folder / GENERATION_CONFIG_NAME)
    write_json(folder / CONFIG_NAME, written)


def _with_changes(of_base: dict[str, Any], config: PreTrainedConfig) -> dict[str, Any]:
    def parsed(content: dict[str, Any]) -> PreTrainedConfig:
        with TemporaryDirectory() as folder:  # only reading a file decodes values such as infinity
            write_json(Path(folder, CONFIG_NAME), content)
            return type(config).from_pretrained(folder).get_text_config(decoder=True)

    written, before, now = copy.deepcopy(of_base), parsed(of_base), config.get_text_config(decoder=True)
    nested = next((name for name in config.sub_configs if getattr(config, name, None) is now), None)
    text = written.get(nested or "") or written
    for key in (x for x in CHANGEABLE if getattr(now, x, None) != getattr(before, x, None)):
        text[type(now).attribute_map.get(key, key)] = getattr(now, key)
        written |= {key: getattr(now, key)} if key in written else {}
    if text is not written and hasattr(config, "tie_word_embeddings"):
        written["tie_word_embeddings"] = config.tie_word_embeddings
    if not (rope := getattr(now, "rope_parameters", None)):
        return written
    is_in_old_form = "rope_parameters" not in text and rope_of(now) == rope_of(before)
    text |= {"rope_parameters": rope} | (old := {} if is_in_old_form else _for_transformers_4(rope))
    with suppress(KeyError):
        if not old or rope_of(parsed(written)) == rope_of(now):
            return written
    for key in old:  # they cannot describe the RoPE of this family, such as Gemma 4
        del text[key]
    return written


def rope_of(config: PreTrainedConfig) -> dict[str, Any]:
    """The RoPE parameters, without `type`, which is the older name of `rope_type`."""

    def cleaned(rope: dict[str, Any]) -> dict[str, Any]:
        return {key: cleaned(x) if isinstance(x, dict) else x for key, x in rope.items() if key != "type"}

    return cleaned(getattr(config, "rope_parameters", None) or {})


def _for_transformers_4(rope: dict[str, Any]) -> dict[str, Any]:
    scaling = dict(rope.get("full_attention") or rope)
    keys = {name: scaling.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in scaling}
    if local := (rope.get("sliding_attention") or {}).get("rope_theta"):
        keys["rope_local_base_freq"] = local
    if "rope_type" not in scaling:
        return {}
    is_scaled = scaling["rope_type"] != "default" or "mrope_section" in scaling
    return keys | {"rope_scaling": {"type": scaling["rope_type"]} | scaling if is_scaled else None}


def copy_companions(base: Path, folder: Path) -> None:
    """Copy the licence, a vision model's processor and the model's own code. `folder` must have its config.json."""
    has_code = any(b'"auto_map"' in path.read_bytes() for path in folder.glob("*config.json"))
    copy_matching(base, folder, [*COMPANIONS, CODE] if has_code else COMPANIONS)


def set_image_size(folder: Path, size: dict[str, int]) -> None:
    """Change the `size` to which the image processor in `folder` scales images."""
    for path in (folder / "preprocessor_config.json", folder / "processor_config.json"):
        settings = json.loads(path.read_bytes()) if path.exists() else {}
        if own := settings if path.name.startswith("pre") else settings.get("image_processor"):
            older = {"min_pixels": size.get("shortest_edge"), "max_pixels": size["longest_edge"]}  # these would win
            own |= {"size": size} | {name: value for name, value in older.items() if name in own}
            write_json(path, settings)


def copy_matching(origin: Path, folder: Path, patterns: Iterable[str]) -> None:
    for path in (path for pattern in patterns for path in origin.glob(pattern) if path.is_file()):
        with suppress(FileNotFoundError):  # a long run must not fail because its base model has been deleted
            shutil.copyfile(path, folder / path.name)
