"""The names of the files in a run's folder. The web page reads them too, so this file imports no torch."""

import re
from pathlib import Path, PureWindowsPath

LOG = "logging.jsonl"
ARGUMENTS = "args.json"
# The training state is in a subfolder, because some servers load every safetensors file beside a model as weights.
TRAINING = "training"
STATE = f"{TRAINING}/state.json"
PROMPTS = f"{TRAINING}/prompts.npy"  # a hash of each training row's prompt
INPUTS = "inputs"  # in a run's folder: copies of the cache files that resuming needs, as the cache expires


def versions_in(root: Path) -> dict[int, Path]:
    """The `v<number>-<time>` subfolders, by number."""
    matches = ((re.fullmatch(r"v([0-9]+)-[0-9-]+", path.name), path) for path in root.glob("v*"))
    return {int(match[1]): path for match, path in matches if match}


def checkpoints_in(run: Path) -> list[Path]:
    """The run's checkpoint-N folders, newest first."""
    found = [path for path in run.glob("checkpoint-*") if re.fullmatch(r"checkpoint-[0-9]+", path.name)]
    return sorted(found, key=step_of, reverse=True)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def is_saved_rows(name: str) -> bool:
    """Whether `name` is a cache file of rows that the user passed in Python, as a list or a `Dataset`."""
    return bool(re.fullmatch(r"[0-9a-f]{32}\.jsonl", PureWindowsPath(name).name))
