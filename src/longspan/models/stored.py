"""Reads and writes a model's weight files a tensor at a time, or a part of a tensor at a time."""

import copy
import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_NAME, cached_file

from longspan.utils.errors import Refused, first_line
from longspan.utils.swap import swapped
from longspan.utils.terminal import without_progress_bars

Box = tuple[slice, ...]

_LEAST_FILE, _MOST_FILE = 2**26, 2**31


def tensor_files(name: str, revision: str | None = None) -> dict[str, str]:
    """The file of each tensor in a folder or on the hub. Empty if the weights are not in safetensors."""
    try:
        files = _weight_files(name, revision, SAFE_WEIGHTS_NAME)
        return {key: file for file in files for key in safe_open(file, "pt").keys()}  # noqa: SIM118
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        raise unreadable(name, error) from error


def pickled_tensors(name: str, revision: str | None = None) -> dict[str, Tensor]:
    """All tensors of a model that is stored as pytorch_model.bin, memory-mapped from its files."""
    try:
        if not (files := _weight_files(name, revision, WEIGHTS_NAME)):
            raise FileNotFoundError(f"there is no {SAFE_WEIGHTS_NAME}")
        loaded = (torch.load(file, "cpu", weights_only=True, mmap=True) for file in files)
        return {key: x for tensors in loaded for key, x in tensors.items()}
    except (OSError, RuntimeError, UnpicklingError, ValueError, KeyError) as error:
        raise unreadable(name, error) from error


def _weight_files(name: str, revision: str | None, single: str) -> list[str]:
    """The path of the weight file `single`, or else the paths of the shards that its index file lists."""

    def find(file: str) -> str | None:
        return cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)

    if found := find(single):
        return [found]
    index = find(f"{single}.index.json")
    files = sorted(set(json.loads(Path(index).read_text())["weight_map"].values())) if index else []
    return [cached_file(name, file, revision=revision) for file in files]


def save_whole(model: PreTrainedModel, folder: Path) -> None:
    # transformers 5.17 refuses to save settings that it loads, such as a temperature without do_sample.
    with without_progress_bars(), swapped(model, "generation_config", GenerationConfig()):
        model.save_pretrained(folder)
    model.generation_config.to_json_file(folder / "generation_config.json")


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:
        if type(error) is not Exception:
            raise
        raise OSError(first_line(error)) from error  # `tokenizers` raises a bare Exception for a full disk


def copy_processors(name: str, folder: Path, revision: str | None = None) -> None:
    """Copy a vision model's processor files to `folder`. Its users need them, though text training does not."""
    if "vision_config" not in json.loads((folder / "config.json").read_text()):
        return
    for file in ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"):
        with suppress(OSError):
            shutil.copyfile(cached_file(name, file, revision=revision), folder / file)


def unreadable(name: str, error: BaseException) -> Refused:
    return Refused(f"Cannot read the weights of {name}: {first_line(error)}. Download them again.")


def unfitting(name: str, keys: list[str]) -> Refused:
    return Refused(
        f"The weights of {name} do not fit its config.json: {len(keys)} are missing or of another shape, "
        f"such as {keys[0]}. Use a whole causal language model."
    )


def weight_files(name: str, revision: str | None = None) -> list[str]:
    """The paths of the weight files that loading reads: safetensors if there are any, or else PyTorch's .bin files."""
    try:
        return _weight_files(name, revision, SAFE_WEIGHTS_NAME) or _weight_files(name, revision, WEIGHTS_NAME)
    except (OSError, ValueError, KeyError) as error:
        raise unreadable(name, error) from error


def fingerprint(name: str, revision: str | None = None) -> str | None:
    """A quick hash of one corner of every tensor. It misses changes elsewhere in a tensor."""
    digest, files = hashlib.sha256(), tensor_files(name, revision)
    for key, file in sorted(files.items()):
        stored = safe_open(file, "pt").get_slice(key)
        corner = stored[tuple(slice(0, 8) for _ in stored.get_shape())]
        digest.update(key.encode() + corner.float().numpy().tobytes())
    return digest.hexdigest() if files else None


def written_config(name: str, revision: str | None = None) -> dict[str, Any]:
    """The raw content of config.json. A parsed configuration would gain keys with each version of transformers."""
    written = json.loads(Path(cached_file(name, CONFIG_NAME, revision=revision)).read_bytes())
    return {key: value for key, value in written.items() if key not in ("transformers_version", "_name_or_path")}


class StoredWeights:
    """Reads a checkpoint's tensors by the names they have in `model`, which may differ from the stored keys.

    A file is memory-mapped for one read only, so that its pages do not stay resident.
    """

    def __init__(self, name: str, model: PreTrainedModel, revision: str | None = None) -> None:
        self._name, self._model, self._files = name, model, self._find_files(name, revision)
        if not self._files:
            raise Refused(
                f"{name} has no safetensors weights, so a rank cannot read only its share. "
                "Load it with transformers and save it again with `save_pretrained`."
            )
        rules, own = get_model_conversion_mapping(model), model.state_dict()
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        self._converters = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        # A tensor is stored under one key, or is made from several, as a layer's experts are.
        self._sources: dict[str, list[tuple[str, str, str | None]]] = {}
        for key in sorted(self._keys(), key=loading.dot_natural_key):
            target, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, own)
            if target not in own and key in own:
                target, pattern = key, None
            outputs = self._converters[pattern].target_patterns if pattern else [target]
            for output in outputs:
                self._sources.setdefault(target.replace(outputs[0], output), []).append((target, key, pattern))
        vars(model)["_weight_conversions"] = [rule for rule in rules if rule.was_used()]  # saving reverses these

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def read(self, name: str, shape: torch.Size | None = None, box: Box = ()) -> Tensor:
        """Return the part `box` of the tensor `name`. Refuse if the whole tensor does not have `shape`."""
        if name not in self._sources:
            raise unfitting(self._name, [name])
        whole = self._joined(name, self._value)
        if shape not in (None, whole.shape):
            raise unfitting(self._name, [name])
        return whole[box]

    def beside(self, name: str) -> dict[str, Tensor]:
        """The quantisation state, such as scales, that bitsandbytes stores beside the matrix `name`."""
        key = self._sources[name][0][1] if name in self else name
        return {x.removeprefix(f"{key}."): self._mapped(x).clone() for x in self._files if x.startswith(f"{key}.")}

    def is_joined(self, name: str) -> bool:
        """Whether `name` is joined from several stored tensors, so that `read` gives a copy, not a file view."""
        return len(self._sources.get(name, ())) > 1

    def _joined(self, name: str, value: Callable[[str], Tensor]) -> Tensor:
        """Assemble the tensor `name` from its stored keys, as transformers does. `value` reads one key."""
        first, key, pattern = self._sources[name][0]
        if not pattern:
            return value(key)
        converter = copy.deepcopy(self._converters[pattern])
        for source in self._sources[name]:
            converter.add_tensor(*source, value(source[1]))
        whole = converter.convert(first, model=self._model, config=self._model.config)[name]
        return whole[0] if isinstance(whole, list) else whole

    def _find_files(self, name: str, revision: str | None) -> dict[str, str]:
        return tensor_files(name, revision)

    def _keys(self) -> Iterable[str]:
        return self._files

    def _value(self, key: str) -> Tensor:
        return self._mapped(key)

    def _mapped(self, key: str) -> Tensor:
        return safe_open(self._files[key], "pt").get_slice(key)[...]


class WeightWriter:
    """Writes a whole model as `save_pretrained` does, but is given its tensors a few at a time."""

    def __init__(self, folder: Path, model: PreTrainedModel, room: int) -> None:
        """About `room` bytes of tensors are collected in CPU memory, and then written as one file."""
        self._folder, self._model, self._room = folder, model, min(max(room, _LEAST_FILE), _MOST_FILE)
        self._waiting: dict[str, Tensor] = {}
        self._files: dict[str, str] = {}
        self._bytes = 0

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        """Add tensors to write. Pass all of a module's tensors together, because saving may join or split them."""
        stored = loading.revert_weight_conversion(self._model, dict(tensors))
        self._waiting |= {
            key: x.to("cpu", memory_format=torch.contiguous_format, copy=True) for key, x in stored.items()
        }
        if sum(x.nbytes for x in self._waiting.values()) > self._room:
            self._write()

    def close(self) -> None:
        if not self._files:
            save_file(self._waiting, self._folder / SAFE_WEIGHTS_NAME, {"format": "pt"})
            return
        self._write()
        index: dict[str, Any] = {"metadata": {"total_size": self._bytes}, "weight_map": self._files}
        (self._folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2) + "\n")

    def _write(self) -> None:
        if self._waiting:
            name = f"model-{len(set(self._files.values())) + 1:05}.safetensors"
            save_file(self._waiting, self._folder / name, {"format": "pt"})
            self._files |= dict.fromkeys(self._waiting, name)
            self._bytes += sum(x.nbytes for x in self._waiting.values())
            self._waiting = {}
