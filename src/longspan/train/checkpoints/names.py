"""Names in a run's folder. The web page reads them too, so this file imports no torch."""

import re
from pathlib import Path

LOG = "logging.jsonl"
ARGUMENTS = "args.json"
# A subfolder of a checkpoint, because some servers take every safetensors file beside a model for its weights.
TRAINING = "training"
STATE = f"{TRAINING}/state.json"


def checkpoints_in(run: Path) -> list[Path]:
    """Newest first."""
    found = [path for path in run.glob("checkpoint-*") if re.fullmatch(r"checkpoint-[0-9]+", path.name)]
    return sorted(found, key=step_of, reverse=True)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))
