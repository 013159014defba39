"""Reading what a checkpoint has recorded: its JSON files, its options, and the rows that it was trained on."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from longspan.runs.best import choose_checkpoint
from longspan.runs.names import ARGUMENTS, INPUTS, PROMPTS, is_saved_rows
from longspan.utils.errors import Refused
from longspan.utils.files import user_path

NAME_A_CHECKPOINT = "Give a run's folder, a checkpoint, or an adapter's id on the hub"
# An adapter's repository often holds a merged model and earlier checkpoints too. They are not downloaded.
_OF_AN_ADAPTER = ["adapter_model.*", "*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py", "README.md"]


def is_on_a_hub(name: str) -> bool:
    """Whether `name` is no local path, and has the form of a hub id."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)) and not user_path(name).exists()


def checkpoint_folder(name: str, flag: str, use_hf: Literal["auto"] | bool) -> Path:
    """The folder that a flag such as --adapters means: a run's best checkpoint, or a hub adapter's download."""
    if not is_on_a_hub(name):
        return choose_checkpoint(user_path(name).absolute())

    def from_hugging_face() -> str:
        from huggingface_hub import hf_hub_download, snapshot_download
        from huggingface_hub.errors import RemoteEntryNotFoundError

        try:
            folder = Path(hf_hub_download(name, "adapter_config.json")).parent  # the cache names it after its commit
        except RemoteEntryNotFoundError:
            whole = flag.replace("adapters", "model")
            raise Refused(
                f"{name} on the hub has no adapter_config.json. Is it a whole model? Give it as {whole}."
            ) from None
        skipped = ["checkpoint-*/*"]
        return snapshot_download(name, revision=folder.name, allow_patterns=_OF_AN_ADAPTER, ignore_patterns=skipped)

    def from_modelscope(is_offline: bool) -> str:
        from modelscope import snapshot_download

        return snapshot_download(name, local_files_only=is_offline, allow_patterns=_OF_AN_ADAPTER)

    from longspan.utils.hubs import from_a_hub

    return Path(from_a_hub(f"{flag} {name}", use_hf, from_hugging_face, from_modelscope))


def adapter_folder(name: str, flag: str, use_hf: Literal["auto"] | bool) -> Path:
    folder = checkpoint_folder(name, flag, use_hf)
    if not (folder / "adapter_config.json").is_file():
        is_whole = (folder / "config.json").is_file()
        remedy = f"Give it as {flag.replace('adapters', 'model')}" if is_whole else NAME_A_CHECKPOINT
        raise Refused(f"{flag} {folder} {'is a whole model' if is_whole else 'holds no adapter'}. {remedy}.")
    return folder


def base_options(adapter: Path, asked: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options with which the adapter's run loaded its base model, so that it is loaded alike again.

    Options that the user set, in `asked`, are left out. This also works for ms-swift's args.json, which has the same
    keys, and for a bare PEFT adapter, which names its base model. `trust_remote_code` is never restored: someone else's
    folder must not be able to switch it on.
    """
    saved, config = (read_checkpoint_json(adapter / name) for name in (ARGUMENTS, "adapter_config.json"))
    base = config.get("base_model_name_or_path")  # ms-swift has its local copy here, and the hub id in args.json
    has_copy = "longspan_version" not in saved and base and os.path.isdir(base)  # noqa: PTH112
    found = {"model": base if has_copy else saved.get("model") or base}
    if asked.get("model") in (None, "", found["model"]):
        found["model_revision"] = saved.get("model_revision") or config.get("revision")
    if saved.get("rope_scaling") and "rope_scaling" not in asked:
        found |= {name: saved.get(name) for name in ("rope_scaling", "max_model_len")}
    if saved.get("quant_bits") and "tuner_type" not in asked:
        found |= {name: saved.get(name) for name in ("quant_bits", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant")}
    if saved.get("quant_bits") == 4:
        found["quant_experts"] = had_quantised_experts(saved)
    return {name: value for name, value in found.items() if value is not None and asked.get(name) in (None, "")}


def had_quantised_experts(arguments: dict[str, Any]) -> bool:
    """Whether a quantised run also quantised its stacked experts. longspan 0.1.0 had no such flag, and never did."""
    return bool(arguments.get("quant_experts"))


def read_checkpoint_json(path: Path) -> dict[str, Any]:
    """Read a checkpoint's JSON file. Returns {} if the file is missing, and raises `Refused` if it is damaged."""
    if not path.exists():
        return {}
    with suppress(ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    raise Refused(f"{path} is damaged: it is not a JSON object. Copy it again, or use another checkpoint.")


def migrated(arguments: dict[str, Any], checkpoint: Path) -> dict[str, Any]:
    """Bring a checkpoint's arguments up to date.

    An option that did not exist when the checkpoint was written gets the value that matches the old behaviour.
    """
    is_grouped = bool(arguments.get("group_by_prefix"))
    earlier = {"group_by_prefix": is_grouped, "split_by": "group" if is_grouped else "record"}
    earlier["ignore_unused_text"] = True
    if arguments.get("quant_bits"):
        arguments = arguments | {"quant_experts": had_quantised_experts(arguments)}
    return with_kept_rows(earlier | arguments, checkpoint)


def trained_prompts(checkpoint: Path) -> NDArray[np.int64] | None:
    """The prompt hashes of the rows that the checkpoint was trained on, or None if it did not record them."""
    with suppress(OSError, ValueError):
        return np.load(checkpoint / PROMPTS, allow_pickle=False)
    return None


def with_kept_rows(arguments: dict[str, Any], checkpoint: Path) -> dict[str, Any]:
    """Return `arguments` with each cache file of rows given in Python replaced by its copy in the run's folder."""

    def kept(name: str) -> str:
        copy = checkpoint.parent / INPUTS / PureWindowsPath(name).name
        return str(copy) if is_saved_rows(name) and copy.is_file() else name

    flags = [flag for flag in ("dataset", "val_dataset") if arguments.get(flag)]
    return arguments | {flag: list(map(kept, arguments[flag])) for flag in flags}
