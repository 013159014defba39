"""Reading what a checkpoint has recorded: its JSON files, its options, and the rows that it was trained on."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from numpy.typing import NDArray
from longspan.runs.best import choose_checkpoint
from longspan.runs.inputs import with_kept_rows
from longspan.runs.names import PROMPTS
from longspan.utils.errors import Refused
from longspan.utils.files import user_path

NAME_A_CHECKPOINT = "Give a run's folder or a checkpoint. For one on the hub, run `hf download NAME --local-dir DIR`"


def adapter_folder(name: str, flag: str) -> Path:
    folder, _ = choose_checkpoint(user_path(name).absolute())
    if not (folder / "adapter_config.json").is_file():
        is_whole = (folder / "config.json").is_file()
        remedy = f"Give it as {flag.replace('adapters', 'model')}" if is_whole else NAME_A_CHECKPOINT
        raise Refused(f"{flag} {folder} {'is a whole model' if is_whole else 'holds no adapter'}. {remedy}.")
    return folder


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
