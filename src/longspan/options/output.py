"""The options of a run's folder, checkpoints, validation and logs."""

from typing import Annotated

from pydantic import (
    BeforeValidator,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
)

from longspan.options.group import Group, option
from longspan.options.value_types import (
    PathText,
    Strategy,
    Text,
    Tracker,
    as_list,
)


class OutputOptions(Group):
    output_dir: PathText | None = option(None, "Where the run is written. Default: output/<model name>.")
    add_version: bool = option(True, "Write the run into a new subfolder of output_dir, named like v0-<time>.")
    logging_steps: PositiveInt = option(5, "Log every this many steps. The first and last steps are always logged.")
    save_strategy: Strategy = option(
        "steps", "When to save checkpoints. steps: every save_steps. epoch: after each epoch. no: only at the end."
    )
    save_steps: PositiveInt = option(500, "Save a checkpoint every this many steps, and after the last step.")
    save_minutes: NonNegativeFloat = option(
        30.0,
        "Save an extra checkpoint after this many minutes without one. The next checkpoint replaces it. 0 turns this "
        "off.",
    )
    eval_strategy: Strategy | None = option(
        None,
        "When to validate. steps: every eval_steps. epoch: after each epoch. no: never. Default: follow save_strategy.",
    )
    eval_steps: PositiveInt | None = option(
        None, "Validate every this many steps, and after the last step. Default: save_steps."
    )
    eval_on_start: bool = option(False, "Also validate before the first step.")
    metric_for_best_model: Text = option(
        "loss", "The validation metric that decides which checkpoint is the best. For grpo it is reward."
    )
    greater_is_better: bool | None = option(
        None, "Whether a higher metric_for_best_model is better. Default: true, unless the metric is a loss."
    )
    load_best_model_at_end: bool = option(False, "Give the best checkpoint as the run's result, and not the last.")
    early_stop_interval: NonNegativeInt | None = option(
        None, "End the run after this many consecutive validations without a new best result. 0 turns this off."
    )
    save_total_limit: PositiveInt | None = option(
        None, "The most checkpoints to keep. The newest and the best are never deleted."
    )
    save_only_model: bool = option(
        False, "Save checkpoints without the optimizer's state. A run cannot be resumed from them."
    )
    resume_from_checkpoint: PathText | None = option(
        None, "The checkpoint folder to resume from. auto: the newest checkpoint under output_dir."
    )
    allow_changed_data: bool = option(
        False, "Resume even if the training data has changed since the checkpoint was saved."
    )
    report_to: Annotated[list[Tracker], BeforeValidator(as_list)] = option(
        ["tensorboard"], "The trackers that receive the logged metrics, which are always written to logging.jsonl too."
    )
    run_name: Text | None = option(None, "The run's name in wandb, SwanLab or MLflow. Default: its folder.")
    project: Text | None = option(
        None,
        "The project in wandb or SwanLab, or the experiment in MLflow. Default: the tracker's environment variable, "
        "or longspan.",
    )
