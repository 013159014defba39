"""Translates `--deepspeed`, which is a name such as zero3 or a DeepSpeed JSON file, into longspan's flags."""

import json
import re
from collections.abc import Iterator
from typing import Any

from longspan.utils.errors import Refused, first_line
from longspan.utils.files import user_path
from longspan.utils.notices import notify

_SHARDS = {0: "none", 1: "optimizer", 2: "optimizer", 3: "full"}
_OFFLOADS = ("offload_optimizer", "offload_param")
_REMEDY = "Give zero0 to zero3, zero2_offload, zero3_offload or a DeepSpeed JSON file."
_FLAGS = {
    "gradient_clipping": "max_grad_norm",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "bf16.enabled": "bf16",
    "bfloat16.enabled": "bf16",
    "fp16.enabled": "fp16",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "tensor_parallel.autotp_size": "tp_size",
    "sequence_parallel_size": "sequence_parallel_size",
}
# Keys with these prefixes affect only speed, memory or logging, and not what the model learns.
_HARMLESS = (
    *("zero_", "fp16.", "bf16.", "bfloat16.", "activation_checkpointing", "aio", "checkpoint", "comms_logger"),
    *("communication_data_type", "compile", "csv_monitor", "data_types", "dump_state", "flops_profiler", "wandb"),
    *("gradient_predivide_factor", "memory_breakdown", "prescale_gradients", "sparse_gradients", "steps_per_print"),
    *("tensorboard", "torch_autocast.lower", "wall_clock_breakdown", "optimizer.params.torch_adam", "scheduler.type"),
)
_INSTEAD = {
    "train_batch_size": "--per_device_train_batch_size and --gradient_accumulation_steps",
    "scheduler": "--lr_scheduler_type, --learning_rate and --warmup_steps",
    "optimizer": "--optim and its flags",
}


def from_deepspeed(value: Any) -> dict[str, Any]:
    ignored: list[str] = []
    meant: dict[str, Any] = {}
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
            raise Refused(
                "The optimizer can be offloaded to CPU memory, but not to NVMe. "
                "In the DeepSpeed configuration, set the offload device to cpu."
            )
        meant, ignored = _translated(config)
    options = {"shard": _SHARDS[stage]} | ({"offload_optimizer": True} if offloads else {}) | meant
    flags = " ".join(f"--{name} {str(each).lower()}" for name, each in options.items())
    notify(f"--deepspeed means {flags} here: PyTorch's FSDP2 does the work, not DeepSpeed.")
    if ignored:
        notify(f"These DeepSpeed keys do not change the result, and are ignored: {', '.join(ignored)}.")
    return options


def _read(value: str) -> Any:
    try:
        return json.loads(value if value.lstrip().startswith("{") else user_path(value).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise Refused(f"Cannot read --deepspeed {value}: {first_line(error)}. {_REMEDY}") from error


def _translated(config: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the flags that a DeepSpeed configuration stands for, and the keys that are safe to ignore.

    A key whose value is "auto" is skipped, so that the user's flags decide.
    """
    meant: dict[str, Any] = {}
    ignored = []
    values = {key: value for key, value in _flattened(config) if value != "auto"}
    for key, value in values.items():
        if key in _FLAGS:
            meant[_FLAGS[key]] = value
        elif key == "optimizer.params.betas" and isinstance(value, list) and len(value) == 2:
            meant |= {"adam_beta1": value[0], "adam_beta2": value[1]}
        elif key == "optimizer.type" and str(value).lower() in ("adam", "adamw", "sgd"):
            meant["optim"] = "sgd" if value.lower() == "sgd" else "adamw"  # DeepSpeed's Adam is AdamW by default
        elif key.startswith(_HARMLESS):
            is_read = key.endswith((".stage", ".cpu_offload", *(f".{name}.device" for name in _OFFLOADS)))
            ignored += [] if is_read else [key]
        elif values.get(f"{key.partition('.')[0]}.enabled") is not False:
            instead = _INSTEAD.get(key.partition(".")[0])
            raise Refused(
                f"--deepspeed sets {key}, which would change the result and has no equivalent here. "
                + (f'Remove it or set it to "auto", and use {instead}.' if instead else "Remove it.")
            )
    return {name: value for name, value in meant.items() if (name, value) != ("fp16", False)}, ignored


def _flattened(config: dict[str, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{above}{key}.")
        else:
            yield f"{above}{key}", value
