"""Validates raw option values and fills in defaults. All the problems found are reported in one error."""

import math
import reprlib
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from pydantic import ValidationError

from longspan.options.adapter import adapter_options
from longspan.options.commands import COMMANDS
from longspan.options.group import Group
from longspan.options.heads import head_problems
from longspan.options.idle import notify_idle_training_options
from longspan.options.kinds import flags_of, forms
from longspan.options.objectives import REFERENCE_FLAGS, check_objective, command_for, objective_defaults
from longspan.options.schedules import schedule_problems
from longspan.options.schema import ROWS_PER_STEP, SftOptions, TrainOptions, WorkloadOptions
from longspan.options.swift import ALIASES, IGNORED, SWITCHES, translate
from longspan.options.value_types import check_rope_keys, plain_digits
from longspan.utils.errors import BadFlags
from longspan.utils.files import user_path
from longspan.utils.notices import notify
from longspan.utils.text import counted, did_you_mean

Own = TypeVar("Own", bound=Group)
Workload = TypeVar("Workload", bound=WorkloadOptions)

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = 200


def check_values(given: dict[str, Any], command: str | None = None, others: Iterable[str] = ()) -> TrainOptions:
    """Validate the training options, which every command accepts. Only the options in `given` count as set.

    `others` names the extra flags of `command`, for suggestions after a typo. If `command` is None, it is `sft` or
    `rlhf`, whichever trains with `given`.
    """
    check_objective(given, command := command or command_for(given))
    kind = COMMANDS[command].shared
    problems: list[str] = []
    values = translate(given, problems)
    problems += [_unknown(name, command, others) for name in values if name not in kind.model_fields]
    values = {name: value for name, value in values.items() if name in kind.model_fields and value is not None}
    options = _validated(kind, values, command, problems)
    if problems:
        raise BadFlags(problems)
    notify_idle_training_options(options)
    return options


def check_command_values(
    given: dict[str, Any], kind: type[Own], command: str | None = None
) -> tuple[Own, TrainOptions]:
    """Validate and return a command's own options, of class `kind`, and the training options that it also accepts."""
    command = command or next(name for name, each in COMMANDS.items() if each.options is kind)
    names, problems = flags_of(kind), []
    own = {name: value for name, value in given.items() if name in names and value is not None}
    for name in own.keys() & {"json", "dump"}:  # check the folder now, so as not to fail after all the work
        if not (folder := user_path(str(own[name])).parent).is_dir():
            problems.append(
                f"--{name} cannot be written: there is no folder {folder}. Create it, or name another file."
            )
    checked = _validated(kind, own, command, problems)
    shared = {name: value for name, value in given.items() if name not in names}
    try:
        options = check_values(shared, command, names)
    except BadFlags as error:
        problems += error.problems
    if problems:
        raise BadFlags(problems)
    if isinstance(options.rope_scaling, dict):
        check_rope_keys(options.rope_scaling)
    return checked, options


def unused_by(command: str, options: Group) -> set[str]:
    """Return the options of `sft` that were set but that `command` does not use, and name them in a note."""
    if unused := options.model_fields_set - {*(COMMANDS[command].uses or ()), "ddp_timeout"}:
        notify(f"`{command}` does not use --{', --'.join(sorted(unused))}.")
    return unused


def complete(
    options: Workload, data_groups: int = 1, rows_per_step: int = ROWS_PER_STEP, needs_data: bool = True
) -> Workload:
    """Check the options against each other, and fill in the defaults that follow from other options."""
    is_resumed = isinstance(options, TrainOptions) and bool(options.resume_from_checkpoint)
    given = options.given | options.model_dump(include={"rlhf_type"})
    options = options.updated(**adapter_options(options, is_resumed) | objective_defaults(given))
    defaults: dict[str, Any] = {
        "quant_bits": 4 if options.tuner_type == "qlora" else None,
        "learning_rate": round(options.objective.learning_rate / (10 if options.tuner_type == "full" else 1), 12),
        "gradient_accumulation_steps": math.ceil(rows_per_step / options.per_device_train_batch_size / data_groups),
    }
    if isinstance(options, TrainOptions):
        defaults |= _validation_defaults(options)
        if "reward_funcs" in options.objective.flags and "metric_for_best_model" not in options.model_fields_set:
            options = options.updated(metric_for_best_model="reward")  # its loss stays near 0, however good the replies
    # A resumed run already has --ref_model and --ref_adapters set to the values that it began with.
    if options.objective.needs_reference and options.adapters and options.model_fields_set.isdisjoint(REFERENCE_FLAGS):
        defaults["ref_adapters"] = options.adapters
    if data_groups * options.sequence_parallel_size == 1:  # there are no other ranks to shard across
        options = options.updated(shard="none")
    options = options.updated(**{name: value for name, value in defaults.items() if getattr(options, name) is None})
    if problems := list(_contradictions(options, needs_data)):
        raise BadFlags(problems)
    return options


def _validation_defaults(options: TrainOptions) -> dict[str, Any]:
    """By default, validate at every save. With --save_strategy no, that means only after the last step."""
    if options.save_strategy == "no" and options.eval_strategy is None:
        return {"eval_strategy": "steps", "eval_steps": options.eval_steps}
    interval = {} if "eval_steps" in options.model_fields_set else {"eval_steps": options.save_steps}
    return {"eval_strategy": options.save_strategy} | interval


def _contradictions(options: WorkloadOptions, needs_data: bool) -> Iterator[str]:
    if not options.model:
        yield "No model was named. Add --model with a hub id or a folder."
    if needs_data and not options.dataset:
        yield "No data was named. Add --dataset with files, folders or hub ids."
    if options.val_dataset and options.split_dataset_ratio:
        yield "--val_dataset and --split_dataset_ratio both choose validation rows. Keep one."
    if options.dataset and options.interleave_prob and len(options.interleave_prob) != len(options.dataset):
        counts = f"{counted(len(options.interleave_prob), 'weight')} for {counted(len(options.dataset), 'data set')}"
        yield f"--interleave_prob has {counts}. Give one for each."
    if options.split_turns and options.loss_scale.startswith("all"):
        yield "--split_turns with --loss_scale all would train early turns once in every row. Keep one."
    if options.tuner_type != "full" and not (options.target_modules or options.adapters):
        yield "--target_modules is empty, so LoRA would train nothing. Use all-linear or name modules."
    if options.engine == "stock" and options.sequence_parallel_size > 1:
        yield (
            f"Only the tiled engine can share a row among {options.sequence_parallel_size} ranks. "
            "Leave out --engine stock (or --ulysses_seq_parallel false), or set --sequence_parallel_size 1."
        )
    if options.quant_bits and options.tuner_type == "full":
        yield "Quantised weights cannot train. Leave out --quant_bits, or use --tuner_type lora."
    if options.packing and options.engine == "stock":
        yield "Only the tiled engine keeps packed rows apart. Leave out --packing or --engine stock."
    if options.use_galore and options.tuner_type != "full":
        yield "--use_galore works only in full tuning. Add --tuner_type full, or leave out --use_galore."
    if options.stream_kv is True and options.offload == "none":
        yield "--stream_kv needs to offload keys and values. Leave out --offload none."
    yield from head_problems(options)
    yield from schedule_problems(options, options.learning_rate or 0.0)


def _validated(kind: type[Own], values: dict[str, Any], command: str, problems: list[str]) -> Own:
    """Build `kind` from the valid `values`, and append an error to `problems` for each invalid value."""
    values = {name: plain_digits(value) if {"N", "X"} & set(forms(name)) else value for name, value in values.items()}
    wrong = {
        name: f"--{name} cannot be {str(value).lower()}. See `longspan {command} --help`."
        for name, value in values.items()
        if isinstance(value, bool) and not {"true", "no"} & set(forms(name))  # pydantic would take it for 0 or 1
    }
    try:
        kind(**values)
    except ValidationError as error:
        wrong |= {name: _explain(error, name, values[name]) for name in {str(x["loc"][0]) for x in error.errors()}}
    problems += [wrong[name] for name in values if name in wrong]
    return kind(**{name: value for name, value in values.items() if name not in wrong})


def _unknown(name: str, command: str, others: Iterable[str]) -> str:
    if owners := [other for other, each in COMMANDS.items() if name in flags_of(each.options)]:
        return f"--{name} is a flag of `longspan {owners[0]}`, and not of `{command}`. Leave it out."
    uses = COMMANDS[command].uses
    known = [*(SftOptions.model_fields if uses is None else uses), *others]
    if uses is None:
        known += [*ALIASES, *SWITCHES, *IGNORED, "deepspeed"]
    return f"Unknown flag --{name}.{did_you_mean(name, known, '--{}')} See `longspan {command} --help`."


def _explain(error: ValidationError, name: str, value: Any) -> str:
    allowed = forms(name)
    if all(form.islower() or form.isdigit() for form in allowed):
        remedy = f"In this version it takes {' or '.join(filter(None, [', '.join(allowed[:-1]), allowed[-1]]))}"
    else:
        expected = dict.fromkeys(each["msg"] for each in error.errors() if each["loc"][0] == name)
        remedy = ", or ".join(expected).replace("Input should", "It should", 1).replace("Input should be ", "")
        remedy = remedy.replace("a valid integer, unable to parse string as an integer", "a whole number, such as 1000")
    return f"--{name} cannot be {_BRIEF.repr(value)}. {remedy}."
