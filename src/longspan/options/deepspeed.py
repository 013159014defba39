"""`--deepspeed`: a stage's name or a DeepSpeed JSON file, as `shard` and `offload_optimizer`."""

import json
import re
from collections.abc import Iterator
from typing import Any

from longspan.errors import Refused, first_line
from longspan.files import user_path

_SHARDS = {0: "none", 1: "optimizer", 2: "optimizer", 3: "full"}
_OFFLOADS = ("offload_optimizer", "offload_param")
_REMEDY = "Give zero0 to zero3, zero2_offload, zero3_offload or a DeepSpeed JSON file."


def from_deepspeed(value: Any) -> tuple[dict[str, Any], list[str]]:
    """The options, and notices."""
    ignored: list[str] = []
    if named := re.fullmatch(r"zero([0-3])(_offload)?", str(value)):
        stage, offloads = int(named[1]), bool(named[2])
    else:
        config = value if isinstance(value, dict) else _read(str(value))
        try:
            zero = config.get("zero_optimization", {})
            stage = int(zero.get("stage", 0))
            places = [(zero.get(name) or {}).get("device") for name in _OFFLOADS]
            offloads = any(place not in (None, "none") for place in places) or zero.get("cpu_offload") is True
        except (AttributeError, TypeError, ValueError):
            stage = -1
        if stage not in _SHARDS:
            raise Refused(f"--deepspeed {value} has no valid zero_optimization with a stage from 0 to 3. {_REMEDY}")
        if "nvme" in places:
            raise Refused("The optimizer can be offloaded to the host, and not to NVMe. Set its device to cpu.")
        ignored = list(_unused(config))
    options = {"shard": _SHARDS[stage]} | ({"offload_optimizer": True} if offloads else {})
    flags = f"--shard {_SHARDS[stage]}"
    if offloads:
        flags += " --offload_optimizer true"
    notices = [f"--deepspeed means {flags} here: PyTorch's FSDP2 does the work, not DeepSpeed."]
    if ignored:
        notices.append(f"These DeepSpeed keys are ignored, and longspan's flags apply instead: {', '.join(ignored)}.")
    return options, notices


def _read(value: str) -> Any:
    try:
        return json.loads(value if value.lstrip().startswith("{") else user_path(value).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise Refused(f"Cannot read --deepspeed {value}: {first_line(error)}. {_REMEDY}") from error


def _unused(config: dict[str, Any]) -> Iterator[str]:
    yield from (key for key in config if key != "zero_optimization")
    for key, value in config.get("zero_optimization", {}).items():
        if key in _OFFLOADS:
            yield from (f"zero_optimization.{key}.{inner}" for inner in value or () if inner != "device")
        elif key not in ("stage", "cpu_offload"):
            yield f"zero_optimization.{key}"
