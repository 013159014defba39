"""Reads a model's weight files a tensor at a time, or a part of a tensor at a time."""

import copy
import hashlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_NAME, cached_file

from longspan.models.source import SCORE, Source
from longspan.utils.errors import Refused, first_line

Box = tuple[slice, ...]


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
        loaded = (torch.load(file, "cpu", weights_only=True, mmap=is_zipfile(file)) for file in files)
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

    def __init__(self, name: str, model: PreTrainedModel, source: Source) -> None:
        """`name` is the folder or hub id to read: that of `source`, or a checkpoint that was trained from it."""
        self._name, self._model, self._source = name, model, source
        self._files = tensor_files(name, source.revision)
        self._pickled = {} if self._files else pickled_tensors(name, source.revision)
        self._files |= dict.fromkeys(self._pickled, name)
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
        loaded = {key for name in own for _, key, _ in self._sources.get(name, ())}
        self._unloaded = [] if source.is_classifier else sorted(set(self._keys()) - loaded)  # it needs no LM head
        vars(model)["_weight_conversions"] = [rule for rule in rules if rule.was_used()]  # saving reverses these

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def read(self, name: str, shape: torch.Size | None = None, box: Box = ()) -> Tensor:
        """Return the part `box` of the tensor `name`. Refuse if the whole tensor does not have `shape`."""
        if name == SCORE and self._source.has_new_head and name not in self._sources:
            return torch.zeros(self._source.config.num_labels, self._source.text.hidden_size, device="cpu")[box]
        if name not in self._sources:
            raise unfitting(self._name, [name])
        whole = self._joined(name, self._value)
        rows = self._source.stored_vocabulary, self._source.text.vocab_size
        if shape and whole.ndim and (len(whole), shape[0]) == rows:  # the adapter then replaces these rows
            whole = torch.cat([whole[: shape[0]], whole.new_zeros(max(shape[0] - len(whole), 0), *whole.shape[1:])])
        if shape not in (None, whole.shape):
            raise unfitting(self._name, [name])
        return whole[box]

    def beside(self, name: str) -> dict[str, Tensor]:
        """The quantisation state, such as scales, that bitsandbytes stores beside the matrix `name`."""
        return self._beside(self._sources[name][0][1] if name in self else name)

    def unloaded(self) -> dict[str, Tensor]:
        """The stored tensors that are no part of the model, by their stored keys."""
        values = {key: self._value(key).contiguous() for key in self._unloaded}
        return {key: x.clone() for key, x in values.items()} if self._pickled else values  # pickles may share memory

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

    def _beside(self, key: str) -> dict[str, Tensor]:
        return {x.removeprefix(f"{key}."): self._mapped(x).clone() for x in self._files if x.startswith(f"{key}.")}

    def _keys(self) -> Iterable[str]:
        return self._files

    def _value(self, key: str) -> Tensor:
        return self._mapped(key)

    def _mapped(self, key: str) -> Tensor:
        return self._pickled[key] if self._pickled else safe_open(self._files[key], "pt").get_slice(key)[...]
