"""Whether a base model is still the one that a checkpoint was trained on, by its weights and its config.json."""

import json
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from longspan.launch.world import World
from longspan.models.source import Source
from longspan.models.stored import fingerprint, tensor_files, unreadable, weight_files, written_config
from longspan.runs.names import STATE
from longspan.runs.stored import read_checkpoint_json
from longspan.utils.errors import Refused
from longspan.utils.notices import notify
from longspan.utils.text import some

_CHUNK, _MOST_THREADS = 2**20, 8
# Keys of config.json that do not affect the model's output at inference. Dropout keys are ignored too.
_HARMLESS = {
    *("architectures", "attn_implementation", "dtype", "torch_dtype", "initializer_range", "transformers_version"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "use_cache", "return_dict", "output_attentions"),
    *("output_hidden_states", "output_router_logits", "router_aux_loss_coef", "router_jitter_noise"),
}


class _Stretch(NamedTuple):
    """A range of bytes in a weight file: one tensor, or the whole file if it is not safetensors."""

    label: str
    file: Path
    start: int
    size: int


def weights_hash(source: Source, world: World | None = None) -> str | None:
    """A hash of every byte of the model's tensors, or None if there are no weight files.

    For safetensors, it does not depend on how the tensors are split into files. A machine's ranks share the reading.
    """
    world = world or World()
    rank_info = world.rank_info
    try:
        stretches = list(_stretches(source))
        with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
            own = sum(pool.map(_hash, stretches[rank_info.local_rank :: rank_info.local_ranks]))
    except OSError as error:
        raise unreadable(source.name, error) from error
    parts = world.everyone.gather((rank_info.first_local, own))
    total = sum(part for machine, part in parts if machine == rank_info.first_local)
    return f"{total % 2**128:032x}" if stretches else None


def check_base(source: Source, adapter: Path, is_named: bool, weights: str | None = None) -> None:
    """Refuse a base model that `adapter` was not trained on.

    If the user named the model with --model (`is_named`), give a note instead. `weights` is the `weights_hash` of
    `source`, if the caller has it already.
    """
    state = read_checkpoint_json(adapter / STATE)
    weights = weights or (weights_hash(source) if state.get("weights") else None)
    if change := find_change(source, weights, state, adapter):
        if not is_named:
            raise Refused(
                f"{change} Give the base model that the adapter was trained on as --model. "
                f"To use the changed model anyway, add --model {source.name}."
            )
        notify(change)


def find_change(source: Source, weights: str | None, state: Mapping[str, Any], checkpoint: object) -> str | None:
    """A sentence on how the base model has changed since `checkpoint` was trained, or None if it has not.

    `weights` is the `weights_hash` of `source`, and `state` is the content of the checkpoint's state.json.
    """
    if state.get("weights"):
        differs = weights not in (None, state["weights"])
    else:  # longspan 0.1 recorded only the quicker `fingerprint`
        differs = bool(state.get("model")) and fingerprint(source.name, source.revision) not in (None, state["model"])
    if differs:
        return f"The weights of {source.name} differ from those that {checkpoint} was trained on."
    written = written_config(source.name, source.revision)
    if state.get("config") in (None, written):
        return None
    before, now = (dict(_settings(_parsed(source, each))) for each in (state["config"], written))
    if changed := sorted(key for key in before.keys() | now.keys() if before.get(key) != now.get(key)):
        said = [f"{key} was {json.dumps(before.get(key), default=str)[:40]}" for key in changed]
        return f"The config.json of {source.name} has changed since {checkpoint} was trained: {some(said)}."
    return None


def _parsed(source: Source, written: dict[str, Any]) -> dict[str, Any]:
    """Normalise a config.json through its class, so that keys renamed by another transformers version still match."""
    with suppress(Exception):  # a class may reject another model's values in any way
        return type(source.config).from_dict(json.loads(json.dumps(written))).to_dict()
    return written


def _settings(config: Mapping[str, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _settings(value, f"{above}{key}.")
        elif not (key in _HARMLESS or str(key).startswith("_") or "dropout" in str(key) or str(key).endswith("pdrop")):
            yield f"{above}{key}", value


def _stretches(source: Source) -> Iterator[_Stretch]:
    is_safe = bool(tensor_files(source.name, source.revision))  # this call also refuses a damaged header
    for file in map(Path, weight_files(source.name, source.revision)):
        if not is_safe:
            yield _Stretch("", file, 0, file.stat().st_size)
            continue
        with file.open("rb") as stream:
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            header.pop("__metadata__", None)
            for key, about in sorted(header.items()):
                start, stop = about["data_offsets"]
                yield _Stretch(f"{key} {about['dtype']} {about['shape']}", file, stream.tell() + start, stop - start)


def _hash(stretch: _Stretch) -> int:
    """Hash a range of a file. It is read, not memory-mapped, so its pages do not count as this process's memory."""
    digest = xxhash.xxh3_128(stretch.label.encode())
    with stretch.file.open("rb") as stream:
        stream.seek(stretch.start)
        for done in range(0, stretch.size, _CHUNK):
            digest.update(stream.read(min(_CHUNK, stretch.size - done)))
    return digest.intdigest()
