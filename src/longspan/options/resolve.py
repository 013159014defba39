"""From names and unchecked values to options, with one message for what is wrong."""

import math
import reprlib
from collections.abc import Iterable
from typing import Any, TypeVar

from pydantic import ValidationError

from longspan.errors import Refused
from longspan.files import user_path
from longspan.options.adapter import adapter_options
from longspan.options.commands import USED
from longspan.options.kinds import forms
from longspan.options.preference import check_rlhf_type, idle_preference_options, preference_defaults
from longspan.options.rope_keys import check_rope_keys
from longspan.options.schema import Group, LengthOptions, SftOptions, TrainOptions, WorkloadOptions
from longspan.options.swift import ALIASES, IGNORED, translate
from longspan.text import counted, nearest

Own = TypeVar("Own", bound=Group)
Training = TypeVar("Training", bound=TrainOptions)
Workload = TypeVar("Workload", bound=WorkloadOptions)

ROWS_PER_STEP = 16
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = 200
_LORA_ONLY = (
    "lora_rank",
    "lora_alpha",
    "lora_dropout",
    "target_modules",
    "modules_to_save",
    "use_rslora",
    "use_dora",
    "target_parameters",
)
_TILED_ONLY = (*(LengthOptions.model_fields.keys() - {"engine"}), "share_prefix")
_GALORE_ONLY = ("galore_rank", "galore_update_proj_gap", "galore_scale")
_4BIT_ONLY = ("bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "quant_experts")


def check_values(given: dict[str, Any], others: Iterable[str] = ()) -> tuple[SftOptions, list[str]]:
    """`check_training_values` for `sft`, whose options all other commands accept too."""
    return check_training_values(given, SftOptions, others)


def check_training_values(
    given: dict[str, Any], kind: type[Training], others: Iterable[str] = ()
) -> tuple[Training, list[str]]:
    """Options in which only what was given counts as set, and notices about flags without effect."""
    check_rlhf_type(given.get("rlhf_type"))
    values, notices = translate(given)
    for name in values.keys() - kind.model_fields.keys():
        known = [*kind.model_fields, *ALIASES, *IGNORED, "deepspeed", *others]
        raise Refused(f"Unknown flag --{name}. Did you mean --{nearest(name, known)}? See `longspan sft --help`.")
    values = {name: value for name, value in values.items() if value is not None}
    try:
        options = kind(**values)
    except ValidationError as error:
        raise Refused(_explain(error, values)) from None
    for name, value in values.items():
        if isinstance(value, bool) and "true" not in forms(name):  # pydantic would take it for 0 or 1
            raise Refused(f"--{name} cannot be {str(value).lower()}. See `longspan sft --help`.")
    return options, notices + _idle(options)


def check_command_values(given: dict[str, Any], kind: type[Own]) -> tuple[Own, SftOptions, list[str]]:
    """For a command that takes the options in `kind` besides those of `sft`."""
    names = {field.alias or name for name, field in kind.model_fields.items()}
    own = {name: value for name, value in given.items() if name in names and value is not None}
    for name in own.keys() & {"json", "dump"}:  # now, and not when the work is done
        if not (folder := user_path(str(own[name])).parent).is_dir():
            raise Refused(f"--{name} cannot be written: there is no folder {folder}. Create it, or name another file.")
    try:
        checked = kind(**own)
    except ValidationError as error:
        raise Refused(_explain(error, own)) from None
    options, notices = check_values({name: value for name, value in given.items() if name not in names}, names)
    if isinstance(options.rope_scaling, dict):
        check_rope_keys(options.rope_scaling)
    return checked, options, notices


def unused_by(command: str, options: Group) -> tuple[set[str], list[str]]:
    """The options of `sft` that were set and that `command` has no use for, and a notice if there are any."""
    unused = options.model_fields_set - {*USED[command], "ddp_timeout"}
    return unused, [f"`{command}` does not use --{', --'.join(sorted(unused))}."] if unused else []


def complete(
    options: Workload, data_groups: int = 1, rows_per_step: int = ROWS_PER_STEP, needs_data: bool = True
) -> Workload:
    """Check the options against each other, and fill in the defaults that follow from other options."""
    is_resumed = isinstance(options, TrainOptions) and bool(options.resume_from_checkpoint)
    options = options.updated(
        **adapter_options(options, bool(options.model), is_resumed) | preference_defaults(options)
    )
    if not options.model:
        raise Refused("No model was named. Add --model with a hub id or a folder.")
    if needs_data and not options.dataset:
        raise Refused("No data was named. Add --dataset with files, folders or hub ids.")
    if options.val_dataset and options.split_dataset_ratio:
        raise Refused("--val_dataset and --split_dataset_ratio both choose validation rows. Keep one.")
    if options.dataset and options.interleave_prob and len(options.interleave_prob) != len(options.dataset):
        counts = f"{counted(len(options.interleave_prob), 'weight')} for {counted(len(options.dataset), 'data set')}"
        raise Refused(f"--interleave_prob has {counts}. Give one for each.")
    if options.split_turns and options.loss_scale.startswith("all"):
        raise Refused("--split_turns with --loss_scale all would train early turns once in every row. Keep one.")
    if options.tuner_type != "full" and not (options.target_modules or options.adapters):
        raise Refused("--target_modules is empty, so LoRA would train nothing. Use all-linear or name modules.")
    if options.engine == "stock" and options.sequence_parallel_size > 1:
        raise Refused(
            f"Only the tiled engine can share a row among {options.sequence_parallel_size} ranks. "
            "Leave out --engine stock (or --ulysses_seq_parallel false), or set --sequence_parallel_size 1."
        )
    if options.quant_bits and options.tuner_type == "full":
        raise Refused("Quantised weights cannot train. Leave out --quant_bits, or use --tuner_type lora.")
    if options.packing and options.engine == "stock":
        raise Refused("Only the tiled engine keeps packed rows apart. Leave out --packing or --engine stock.")
    if options.use_galore and options.tuner_type != "full":
        raise Refused("--use_galore is a way to train every weight. Add --tuner_type full, or leave it out.")
    if options.stream_kv is True and options.offload == "none":
        raise Refused("--stream_kv needs a place off the device for keys and values. Leave out --offload none.")
    defaults = {
        "quant_bits": 4 if options.tuner_type == "qlora" else None,
        "learning_rate": 1e-5 if options.tuner_type == "full" else 1e-4,
        "gradient_accumulation_steps": math.ceil(rows_per_step / options.per_device_train_batch_size / data_groups),
    }
    if isinstance(options, TrainOptions):
        defaults["eval_steps"] = options.save_steps
    if data_groups * options.sequence_parallel_size == 1:  # there is nobody to share with
        options = options.updated(shard="none")
    return options.updated(**{name: value for name, value in defaults.items() if getattr(options, name) is None})


def _explain(error: ValidationError, values: dict[str, Any]) -> str:
    name = str(error.errors()[0]["loc"][0])
    allowed = forms(name)
    if all(form.islower() or form.isdigit() for form in allowed):
        remedy = f"In this version it takes {' or '.join(filter(None, [', '.join(allowed[:-1]), allowed[-1]]))}"
    else:
        expected = dict.fromkeys(each["msg"] for each in error.errors() if each["loc"][0] == name)
        remedy = ", or ".join(expected).replace("Input should", "It should", 1).replace("Input should be ", "")
    return f"--{name} cannot be {_BRIEF.repr(values[name])}. {remedy}."


def idle_notices(options: Group, rules: Iterable[tuple[object, Iterable[str], str]]) -> list[str]:
    """Each rule says whether some options are switched off, which, and why."""
    idle = ((name, why) for off, names, why in rules if off for name in names)
    return [f"--{name} has no effect {why}." for name, why in idle if name in options.model_fields_set]


def _idle(options: TrainOptions) -> list[str]:
    """Options that were set but that another one switches off."""
    validates = options.val_dataset or options.split_dataset_ratio or options.resume_from_checkpoint
    resumes = options.resume_from_checkpoint
    alone = options.sequence_parallel_size == 1 and not resumes
    is_4bit = options.quant_bits == 4 or (options.quant_bits is None and options.tuner_type == "qlora")
    rules = [
        (options.tuner_type == "full", _LORA_ONLY, "with --tuner_type full"),
        (options.engine == "stock", _TILED_ONLY, "with --engine stock"),
        (options.tuner_type == "full", ("offload_weights",), "with --tuner_type full, which freezes no weights"),
        (options.offload == "none", ("offload_dir",), "with --offload none"),
        (not (resumes or options.use_galore), _GALORE_ONLY, "without --use_galore"),
        (
            not (resumes or options.quant_bits or options.tuner_type == "qlora"),
            ("quant_method",),
            "without --quant_bits",
        ),
        (not (resumes or is_4bit), _4BIT_ONLY, "unless this run quantises to 4 bits"),
        (not (resumes or options.interleave_prob), ("stopping_strategy",), "without --interleave_prob"),
        (options.loss_scale.startswith("last_round"), ("split_turns",), "with --loss_scale last_round"),
        (not resumes, ("allow_changed_data",), "without --resume_from_checkpoint"),
        (alone, ("sequence_parallel_mode",), "without --sequence_parallel_size"),
        (options.optim == "sgd", ("adam_beta1", "adam_beta2"), "with --optim sgd"),
        (
            options.lr_scheduler_type == "constant",
            ("warmup_ratio",),
            "on a constant schedule: use constant_with_warmup",
        ),
        (not validates, ("eval_steps", "eval_on_start"), "without --val_dataset or --split_dataset_ratio"),
        *(() if resumes else idle_preference_options(options)),
    ]
    return idle_notices(options, rules)
