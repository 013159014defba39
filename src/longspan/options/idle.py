"""Notes about flags that the user set but that have no effect, such as --lora_rank with --tuner_type full."""

from collections.abc import Iterable

from longspan.options.group import Group
from longspan.options.objectives import idle_objective_options
from longspan.options.schema import LengthOptions, TrainOptions
from longspan.utils.notices import notify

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
_BEST_ONLY = ("metric_for_best_model", "greater_is_better", "load_best_model_at_end", "early_stop_interval")
_VALIDATION_ONLY = ("eval_steps", "eval_on_start", *_BEST_ONLY)


def notify_idle(options: Group, rules: Iterable[tuple[object, Iterable[str], str]]) -> None:
    """Give a note for each flag that was set but has no effect. A rule is (whether it applies, flag names, reason)."""
    idle = ((name, why) for off, names, why in rules if off for name in names)
    notify(*(f"--{name} has no effect {why}." for name, why in idle if name in options.model_fields_set))


def notify_idle_training_options(options: TrainOptions) -> None:
    validates = options.val_dataset or options.split_dataset_ratio or options.resume_from_checkpoint
    resumes = options.resume_from_checkpoint
    alone = options.sequence_parallel_size == 1 and not resumes
    is_4bit = options.quant_bits == 4 or (options.quant_bits is None and options.tuner_type == "qlora")
    strategy = options.eval_strategy or ("epoch" if options.save_strategy == "epoch" and not resumes else "steps")
    because = f"with --{'eval' if options.eval_strategy else 'save'}_strategy {strategy}"
    because += "" if options.eval_strategy else ", which also sets the default of --eval_strategy"
    is_tracked = resumes or {"wandb", "swanlab", "mlflow"} & set(options.report_to)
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
        (alone, ("sequence_parallel_mode", "overlap_groups"), "without --sequence_parallel_size"),
        (options.optim == "sgd", ("adam_beta1", "adam_beta2", "adam_epsilon"), "with --optim sgd"),
        (
            options.lr_scheduler_type == "constant",
            ("warmup_ratio", "warmup_steps"),
            "on a constant schedule: use constant_with_warmup",
        ),
        (options.warmup_steps, ("warmup_ratio",), "when --warmup_steps is set"),
        (not validates, _VALIDATION_ONLY, "without --val_dataset or --split_dataset_ratio"),
        (not validates and strategy != "no", ("eval_strategy",), "without --val_dataset or --split_dataset_ratio"),
        (validates and strategy == "no", ("val_dataset", *_VALIDATION_ONLY), because),
        (
            options.split_dataset_ratio and strategy == "no",
            ("split_dataset_ratio",),
            f"{because}: the held-out rows are neither trained on nor validated. Use --eval_strategy steps",
        ),
        (not (resumes or options.split_dataset_ratio), ("split_by",), "without --split_dataset_ratio"),
        (validates and strategy == "epoch", ("eval_steps",), because),
        (options.save_strategy != "steps", ("save_steps",), f"with --save_strategy {options.save_strategy}"),
        (not is_tracked, ("run_name", "project"), "without --report_to wandb, swanlab or mlflow"),
        *(() if resumes else idle_objective_options(dict(options))),
    ]
    notify_idle(options, rules)
