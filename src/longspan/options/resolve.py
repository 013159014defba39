"""From names and unchecked values to options, with one message for what is wrong."""

import math
from typing import Any

from pydantic import ValidationError

from longspan.errors import Refused
from longspan.options.kinds import forms
from longspan.options.schema import SftOptions
from longspan.options.swift import ALIASES, IGNORED, UNAVAILABLE, translate
from longspan.text import nearest

ROWS_PER_STEP = 16
_LORA_ONLY = ("lora_rank", "lora_alpha", "lora_dropout", "target_modules", "modules_to_save", "use_rslora", "use_dora")


def check_values(given: dict[str, Any]) -> tuple[SftOptions, list[str]]:
    """Options in which only what was given counts as set, and notices about flags without effect."""
    values, notices = translate(given)
    for name in values.keys() - SftOptions.model_fields.keys():
        known = [*SftOptions.model_fields, *ALIASES, *IGNORED, *UNAVAILABLE]
        raise Refused(f"Unknown flag --{name}. Did you mean --{nearest(name, known)}? See `longspan sft --help`.")
    values = {name: value for name, value in values.items() if value is not None}
    try:
        options = SftOptions(**values)
    except ValidationError as error:
        raise Refused(_explain(error, values)) from None
    for name, value in values.items():
        if isinstance(value, bool) and "true" not in forms(name):  # pydantic would take it for 0 or 1
            raise Refused(f"--{name} cannot be {str(value).lower()}. See `longspan sft --help`.")
    return options, notices + [f"--{name} has no effect {why}." for name, why in _idle(options)]


def complete(options: SftOptions, data_groups: int = 1, rows_per_step: int = ROWS_PER_STEP) -> SftOptions:
    """Check the options against each other, and fill in the defaults that follow from other options."""
    if not options.model:
        raise Refused("No model was named. Add --model with a hub id or a folder.")
    if not options.dataset:
        raise Refused("No data was named. Add --dataset with one or more JSONL files.")
    if options.val_dataset and options.split_dataset_ratio:
        raise Refused("--val_dataset and --split_dataset_ratio both choose validation rows. Keep one.")
    if options.tuner_type == "lora" and not options.target_modules:
        raise Refused("--target_modules is empty, so LoRA would train nothing. Use all-linear or name modules.")
    if options.engine == "stock" and options.sequence_parallel_size > 1:
        raise Refused(
            f"Only the tiled engine can share a row among {options.sequence_parallel_size} ranks. "
            "Leave out --engine stock (or --ulysses_seq_parallel false), or set --sequence_parallel_size 1."
        )
    defaults = {
        "learning_rate": 1e-5 if options.tuner_type == "full" else 1e-4,
        "gradient_accumulation_steps": math.ceil(rows_per_step / options.per_device_train_batch_size / data_groups),
        "eval_steps": options.save_steps,
    }
    return options.model_copy(
        update={name: value for name, value in defaults.items() if getattr(options, name) is None}
    )


def _explain(error: ValidationError, values: dict[str, Any]) -> str:
    name = str(error.errors()[0]["loc"][0])
    allowed = forms(name)
    if all(form.islower() for form in allowed):
        remedy = f"In this version it takes {', '.join(allowed[:-1])} or {allowed[-1]}"
    else:
        expected = dict.fromkeys(each["msg"] for each in error.errors() if each["loc"][0] == name)
        remedy = ", or ".join(expected).replace("Input should", "It should", 1).replace("Input should be ", "")
    return f"--{name} cannot be {values[name]!r}. {remedy}."


def _idle(options: SftOptions) -> list[tuple[str, str]]:
    """Options that were set but that another one switches off."""
    validates = options.val_dataset or options.split_dataset_ratio or options.resume_from_checkpoint
    alone = options.sequence_parallel_size == 1 and not options.resume_from_checkpoint
    rules = [
        (options.tuner_type == "full", _LORA_ONLY, "with --tuner_type full"),
        (options.engine == "stock", ("tile_size", "offload"), "with --engine stock"),
        (alone, ("sequence_parallel_mode",), "without --sequence_parallel_size"),
        (options.optim == "sgd", ("adam_beta1", "adam_beta2"), "with --optim sgd"),
        (
            options.lr_scheduler_type == "constant",
            ("warmup_ratio",),
            "on a constant schedule: use constant_with_warmup",
        ),
        (not validates, ("eval_steps", "eval_on_start"), "without --val_dataset or --split_dataset_ratio"),
    ]
    return [(name, why) for off, names, why in rules if off for name in names if name in options.model_fields_set]
