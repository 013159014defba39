"""Translates the flags of ms-swift, transformers and TRL into longspan's options."""

from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from longspan.options.swift.deepspeed import from_deepspeed
from longspan.options.swift.fixed import FIXED
from longspan.options.swift.ignored import IGNORED
from longspan.utils.errors import BadFlags, Refused
from longspan.utils.notices import notify

ALIASES = {
    "train_type": "tuner_type",
    "ulysses_world_size": "sequence_parallel_size",
    "context_parallel_size": "sequence_parallel_size",
    "tensor_model_parallel_size": "tp_size",
    "deepspeed_autotp_size": "tp_size",
    "micro_batch_size": "per_device_train_batch_size",
    "lr": "learning_rate",
    "lr_warmup_fraction": "warmup_ratio",
    "train_iters": "max_steps",
    "evaluation_strategy": "eval_strategy",
    "train_dataloader_shuffle": "dataset_shuffle",
    "swanlab_exp_name": "run_name",
    "swanlab_project": "project",
    "model_name_or_path": "model",
    "dataset_name": "dataset",
    "max_seq_length": "max_length",
    "attn_implementation": "attn_impl",
    "lora_r": "lora_rank",
    "lora_target_modules": "target_modules",
}
# Flags that take true or false and stand for a value of another option: --bf16 true is --torch_dtype bfloat16.
SWITCHES = ("ulysses_seq_parallel", "bf16", "fp16")

# Other tools' values, and our value with the same meaning. None leaves the option unset.
_SAME_VALUES = {
    ("max_steps", "-1"): None,
    ("save_total_limit", "-1"): None,
    ("save_total_limit", "0"): None,
    ("truncation_strategy", "raise"): "error",
    ("loss_scale", "last_round_with_ignore_empty_think"): "last_round+ignore_empty_think",
}
_HALF_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}


def translate(given: dict[str, Any], problems: list[str] | None = None) -> dict[str, Any]:
    """Return `given` with longspan's option names, and give a note for each flag that is ignored.

    Errors are appended to `problems`, or raised if `problems` is None.
    """
    values: dict[str, Any] = {}
    found: list[str] = []
    for name, value in given.items():
        try:
            for target, meant in _meanings(name, value):
                _set(values, target, meant)
        except Refused as error:
            found.append(str(error))
    for part in ("vit", "aligner"):
        if given.get(f"{part}_lr") is not None and str(given.get(f"freeze_{part}")).lower() == "false":
            found.append(f"--{part}_lr is not available here. Leave it out: every part trains at --learning_rate.")
    try:
        _set_dtype(values)
    except Refused as error:
        found.append(str(error))
    if problems is not None:
        problems += found
    elif found:
        raise BadFlags(found)
    return values


def _meanings(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    word = str(value).lower()
    is_foreign = name in IGNORED or name in SWITCHES or name == "deepspeed" or _fixed_entry(name)
    if is_foreign and value in (None, []):  # saved configurations write unset flags in this way
        return
    if name in IGNORED:
        notify(f"--{name} has no effect here: {IGNORED[name]}.")
    elif name == "deepspeed":
        for each in from_deepspeed(value).items():
            yield from _meanings(*each)
    elif (name, word) == ("fsdp", "fsdp2"):
        yield "shard", "full"
    elif entry := _fixed_entry(name):
        _check_fixed(name, value, *entry)
        if name == "template":
            notify("--template has no effect here: the model's own chat template is used.")
    elif name in SWITCHES:
        if word not in ("true", "false"):
            raise Refused(f"--{name} cannot be {value!r}. It takes true or false.")
        yield (name, word == "true") if name in _HALF_DTYPES else ("engine", "tiled" if word == "true" else "stock")
    else:
        target = ALIASES.get(name, name)
        yield target, _SAME_VALUES.get((target, word), value)


def _fixed_entry(name: str) -> tuple[tuple[str, ...], str] | None:
    return next((entry for pattern, entry in FIXED.items() if fnmatchcase(name, pattern)), None)


def _check_fixed(name: str, value: Any, accepted: tuple[str, ...], remedy: str) -> None:
    """Refuse a value that is not `accepted`. If no value is accepted, do not print it: it may be a secret token."""
    if str(value).lower().removesuffix(".0") not in accepted:
        shown = f" {str(value).lower() if isinstance(value, bool) else value}" if accepted else ""
        raise Refused(f"--{name}{shown} is not available here. {remedy}.")


def _set(values: dict[str, Any], name: str, value: Any) -> None:
    if _comparable(values.setdefault(name, value)) != _comparable(value):
        raise Refused(f"--{name} is set to both {values[name]} and {value}, under two names. Keep one.")


def _comparable(value: Any) -> float | str:
    """Normalise a value for comparison, so that "2e-5" on the command line equals 0.00002 in a file."""
    with suppress(ValueError):
        return float(str(value)) if "nan" not in str(value).lower() else "nan"
    return str(value).lower()


def _set_dtype(values: dict[str, Any]) -> None:
    """Replace transformers' --bf16 and --fp16 in `values` by the --torch_dtype that they stand for."""
    switches = {name: values.pop(name) for name in _HALF_DTYPES if name in values}
    named = str(values.get("torch_dtype") or "auto").removeprefix("torch.")
    named = _HALF_DTYPES.get(named, named)
    if switches == {"bf16": True, "fp16": True}:
        raise Refused("--bf16 and --fp16 are both true. Keep one.")
    for name, is_on in switches.items():
        if named != "auto" and is_on != (named == _HALF_DTYPES[name]):
            raise Refused(
                f"--{name} {str(is_on).lower()} contradicts --torch_dtype {named}. Keep one: weights and activations "
                "have one dtype here, and updates are always made in float32."
            )
        if is_on:
            values["torch_dtype"] = _HALF_DTYPES[name]
    if named == "auto" and switches and not any(switches.values()):
        if "bf16" in switches:
            values["torch_dtype"] = "float32"
            notify("--bf16 false means --torch_dtype float32 here.")
        else:
            notify("--fp16 false has no effect here: --torch_dtype auto takes float16 on a GPU without bfloat16.")
