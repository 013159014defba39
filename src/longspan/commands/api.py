"""`longspan.sft`: train in this process, or start the ranks that will."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longspan.dataset.given import with_rows_saved
from longspan.launch.machines import Machines, check_sequence_size, is_first_process, read_machines, read_rank_info
from longspan.launch.start import Job
from longspan.options.commands import EventOptions
from longspan.options.resolve import check_command_values
from longspan.options.schema import TrainOptions
from longspan.runs.best import best_of
from longspan.train.event_log import EventLog
from longspan.utils.errors import Refused
from longspan.utils.streams import lossy_output


@dataclass(frozen=True)
class SftResult:
    output_dir: Path  # the run's own folder, with args.json and logging.jsonl
    checkpoint: Path  # the last one, or with load_best_model_at_end the best
    best_checkpoint: Path | None = None  # if any was validated
    best_metric: float | None = None  # its metric_for_best_model


def sft(**options: Any) -> SftResult:
    """Fine-tune a model. Takes the flags of `longspan sft` as keywords, and prints what that command prints.

    `dataset` and `val_dataset` may also be a `datasets.Dataset` or a list of rows.
    `callbacks` is a list of `transformers.TrainerCallback`.

    It starts its own ranks if it needs several. Under torchrun it joins those that are there.

    Raises:
        Refused: Bad input. Nothing was written.
        Failed: Training began and could not go on.
        KeyboardInterrupt: The run was stopped by a signal, after saving a checkpoint if it was given the time.
    """
    return _train("sft", "run_job", options)


def rlhf(**options: Any) -> SftResult:
    """Tune a model on preferences. Takes the flags of `longspan rlhf` as keywords, and is otherwise like `sft`."""
    return _train("rlhf", "run_rlhf_job", options)


def _train(command: str, function: str, options: dict[str, Any]) -> SftResult:
    callbacks = options.pop("callbacks", None)
    options = with_rows_saved(options)
    own, checked, _ = check_command_values(options, EventOptions, command)
    if callbacks:
        from longspan.train.reporting.callbacks import checked_callbacks

        options["callbacks"] = checked_callbacks(callbacks)
    job = Job(f"longspan.train.job:{function}", options, checked.ddp_timeout)
    events = EventLog(own.events_file if is_first_process() else None)
    with lossy_output(), events.recording():
        rank_info = read_rank_info()
        checkpoint = Path(job.run_as(rank_info) if rank_info else job.start(_machines(checked, bool(callbacks))))
    best = best_of(checkpoint.parent)
    events.write("finished", checkpoint=str(checkpoint), best_checkpoint=best and str(best.checkpoint))
    return SftResult(checkpoint.parent, checkpoint, best.checkpoint if best else None, best.score if best else None)


def pt(**options: Any) -> SftResult:
    """`sft` on plain text: all of it is trained, and conversations are written without the chat template."""
    return sft(**{"use_chat_template": False, "loss_scale": "all"} | options)


def _machines(options: TrainOptions, has_callbacks: bool) -> Machines:
    ranks = options.ranks_per_row
    if options.resume_from_checkpoint:
        from longspan.train.checkpoints.resume import saved_layout

        options, ranks = saved_layout(options)
    machines = read_machines(ranks)
    check_sequence_size(options.sequence_parallel_size, machines.ranks, options.tp_size)
    if has_callbacks and machines.ranks > 1:
        raise Refused(
            f"This run starts {machines.ranks} ranks, and callbacks cannot follow it into their processes. "
            "Start your script with torchrun, or follow the run through events_file."
        )
    return machines
