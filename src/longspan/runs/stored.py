"""Reading what a checkpoint has recorded: its JSON files, its options, and the rows that it was trained on."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longspan.runs.best import choose_checkpoint
from longspan.runs.names import ARGUMENTS, INPUTS, PROMPTS, is_saved_rows
from longspan.utils.errors import Refused
from longspan.utils.files import user_path

NAME_A_CHECKPOINT = "Give a run's folder or a checkpoint. For one on the hub, run `hf download NAME --local-dir DIR`"


def adapter_folder(name: str, flag: str) -> Path:
    folder = choose_checkpoint(user_path(name).absolute())
    if not (folder / "adapter_config.json").is_file():
        is_whole = (folder / "config.json").is_file()
        remedy = f"Give it as {flag.replace('adapters', 'model')}" if is_whole else NAME_A_CHECKPOINT
        raise Refused(f"{flag} {folder} {'is a whole model' if is_whole else 'holds no adapter'}. {remedy}.")
    return folder


def base_options(adapter: Path, asked: Mapping[str, Any]) -> dict[str, Any]:
    """How the adapter's run loaded its base model, for every command that loads the adapter again.

    Options that the user has `asked` for are left out. ms-swift's args.json has the same names, and a bare PEFT adapter
    names its base. `trust_remote_code` is never restored: a folder from someone else must not be able to switch it on.
    """
    saved, config = (read_checkpoint_json(adapter / name) for name in (ARGUMENTS, "adapter_config.json"))
    found = {"model": saved.get("model") or config.get("base_model_name_or_path"), "use_hf": saved.get("use_hf")}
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
    """Of a quantised run's args.json. 0.1.0 had no such flag, and left stacked experts unquantised."""
    return bool(arguments.get("quant_experts"))


def read_checkpoint_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    if not path.exists():
        return {}
    with suppress(ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    raise Refused(f"{path} is damaged: it is not a JSON object. Copy it again, or use another checkpoint.")


def migrated(arguments: dict[str, Any], checkpoint: Path) -> dict[str, Any]:
    """A checkpoint's arguments. An option that its version lacked gets the value which that version behaved by."""
    is_grouped = bool(arguments.get("group_by_prefix"))
    earlier = {"group_by_prefix": is_grouped, "split_by": "group" if is_grouped else "record"}
    if arguments.get("quant_bits"):
        arguments = arguments | {"quant_experts": had_quantised_experts(arguments)}
    return with_kept_rows(earlier | arguments, checkpoint)


def trained_prompts(checkpoint: Path) -> NDArray[np.int64] | None:
    """The hashes of the rows that it was trained on, if it has recorded them."""
    with suppress(OSError, ValueError):
        return np.load(checkpoint / PROMPTS, allow_pickle=False)
    return None


def with_kept_rows(arguments: dict[str, Any], checkpoint: Path) -> dict[str, Any]:
    """A checkpoint's arguments, with its run's copies in place of the cache's files."""

    def kept(name: str) -> str:
        copy = checkpoint.parent / INPUTS / PureWindowsPath(name).name
        return str(copy) if is_saved_rows(name) and copy.is_file() else name

    flags = [flag for flag in ("dataset", "val_dataset") if arguments.get(flag)]
    return arguments | {flag: list(map(kept, arguments[flag])) for flag in flags}
