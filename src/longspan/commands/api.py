"""Each command as a Python function, which takes the command's flags as keywords.

A function here checks the flags and the files that they name, and only then imports torch, which takes seconds.
The work itself is in this package's other modules, and for training in `longspan.train`.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longspan.dataset.formats.read import find_documents
from longspan.dataset.given import with_rows_saved, with_system_text
from longspan.dataset.sources.find import check_files
from longspan.launch.machines import (
    Machines,
    check_sequence_size,
    has_peers,
    is_first_process,
    read_machines,
    read_rank_info,
)
from longspan.options.commands import COMMANDS, EventOptions
from longspan.options.resolve import check_command_values, complete
from longspan.options.schema import TrainOptions
from longspan.options.value_types import as_list, as_several
from longspan.runs.best import best_of
from longspan.runs.events import EventLog
from longspan.scores.functions import IN_PYTHON, name_of
from longspan.utils.errors import Refused, paths_checked
from longspan.utils.notices import collected
from longspan.utils.streams import lossy_output


@dataclass(frozen=True)
class SftResult:
    output_dir: Path  # the run's own folder, with args.json and logging.jsonl
    checkpoint: Path  # the last one, or with load_best_model_at_end the best
    best_checkpoint: Path | None = None  # None if no checkpoint was validated
    best_metric: float | None = None  # the best checkpoint's value of metric_for_best_model


def sft(**options: Any) -> SftResult:
    """Fine-tune a model. Takes the flags of `longspan sft` as keywords, and prints what that command prints.

    `dataset` and `val_dataset` may also be a `datasets.Dataset` or a list of rows.
    `callbacks` is a list of `transformers.TrainerCallback`.

    If the run needs several ranks, this function starts them. Under torchrun it uses torchrun's ranks.

    Raises:
        Refused: Bad input. Nothing was written.
        Failed: Training began and could not go on.
        KeyboardInterrupt: A signal stopped the run. A checkpoint was saved first, if there was time.
    """
    return _train("sft", options)


def rlhf(**options: Any) -> SftResult:
    """Tune a model on preferences, on rewards or from a teacher.

    Takes the flags of `longspan rlhf` as keywords, and is otherwise like `sft`. `reward_funcs` may hold functions.
    """
    return _train("rlhf", options)


def pt(**options: Any) -> SftResult:
    """Train on plain text. Like `sft`, but every token counts in the loss and no chat template is applied."""
    return _train("pt", {"use_chat_template": False, "loss_scale": "all"} | options)


def plan(**options: Any) -> dict[str, Any]:
    """Print the memory and time that training would need, and return the dict that `--json` writes.

    A run that does not fit raises no error: `fits` is then False. Takes the options of `sft` or `rlhf` (`dataset` is
    optional), plus `device`, `gpu`, `gpus` and `json`.
    """
    _named_functions(options)
    given, _ = _checked("plan", options)
    from longspan.commands.plan import run

    return run(given)


def data(**options: Any) -> dict[str, Any]:
    """Print the data's layouts, row lengths and sample rows, and return the dict that `--json` writes.

    Takes the options of `sft`, plus `samples`, `full_samples`, `dump` and `json`.
    """
    _named_functions(options)
    given, _ = _checked("data", options)
    from longspan.commands.data import run

    return run(given)


def verify(**options: Any) -> dict[str, Any]:
    """Compare the engine's loss and gradients with the stock model's, and return the dict that `--json` writes.

    A mismatch raises no error: `matches` is then False. Takes the options of `sft` (the data options are ignored), plus
    `length` and `json`.
    """
    given, checked = _checked("verify", options)
    return _on_ranks("verify", given, checked, checked.tp_size)


def infer(**options: Any) -> dict[str, Any]:
    """Reply to a `prompt`, to each row of a `val_dataset`, or in a chat.

    For a prompt or a chat, returns the last `Reply` as a dict. For a data set, returns `result_path` (the file of
    replies) and `rows` (their number).
    """
    return _on_ranks("infer", *_checked("infer", options))


def evaluate(**options: Any) -> dict[str, Any]:
    """Run `longspan eval`: print its tables, write its files, and return the dict that `--json` writes.

    `metrics` may also hold functions.
    """
    given, checked = _checked("eval", options)
    has_functions = any(map(callable, as_several(given.get("metrics"))))
    if has_functions and not read_rank_info() and read_machines(checked.sequence_parallel_size).ranks > 1:
        raise Refused(
            "This command starts its ranks as new processes, and a function in `metrics` cannot be passed to them. "
            'Name it as "FILE.py:function", or start your script with torchrun.'
        )
    return _on_ranks("evaluate", given, checked)


def export(**options: Any) -> Path:
    """Merge an adapter into its model, on the CPU. Returns the folder that it wrote or pushed."""
    given, _ = _checked("export", options)
    from longspan.commands.export import run

    return run(given)


def _checked(command: str, given: dict[str, Any]) -> tuple[dict[str, Any], TrainOptions]:
    """Check the flags and the files that they name, without importing torch.

    Returns the flags, with any rows given in Python replaced by cache files, and the options that all commands share.
    """
    given = with_rows_saved(given)
    with collected(), paths_checked():  # drop the notes: the command checks again and gives them then
        own, options = check_command_values(given, COMMANDS[command].options, command)
        if has_peers():  # a file may be missing on one machine alone, so the ranks must meet first and refuse together
            return given, options
        if command in ("infer", "eval"):
            tasks = getattr(own, "tasks", [])
            check_files(options.val_dataset if tasks != ["needle"] else [], "validation", options)
            find_documents(as_list(getattr(own, "haystack" if "needle" in tasks else "file", None) or []))
        # A resumed run reads its files by the options in its checkpoint, which is not opened here.
        elif command not in ("verify", "export") and not options.resume_from_checkpoint:
            complete(with_system_text(options), needs_data=command != "plan")
            check_files(options.dataset, "train", options)
            check_files(options.val_dataset, "validation", options)
    return given, options


def _on_ranks(module: str, given: dict[str, Any], options: TrainOptions, tensor_size: int = 1) -> dict[str, Any]:
    from longspan.launch.start import Job, run_on_ranks

    job = Job(f"longspan.commands.{module}:run_job", given, options.ddp_timeout)
    return run_on_ranks(job, options.sequence_parallel_size, tensor_size)


def _train(command: str, given: dict[str, Any]) -> SftResult:
    callbacks, functions = given.pop("callbacks", None), _named_functions(given)
    own, _ = check_command_values({"events_file": given.get("events_file")}, EventOptions)
    events = EventLog(own.events_file if is_first_process() else None)
    with lossy_output(), events.recording():
        given, options = _checked(command, given)
        from longspan.launch.start import Job

        if callbacks:
            from longspan.train.reporting.callbacks import checked_callbacks

            given["callbacks"] = checked_callbacks(callbacks)
        job = Job(
            "longspan.train.job:run_job", given | {"command": command, "functions": functions}, options.ddp_timeout
        )
        rank_info = read_rank_info()
        checkpoint = Path(
            job.run_as(rank_info) if rank_info else job.start(_machines(options, bool(callbacks), bool(functions)))
        )
    best = best_of(checkpoint.parent)
    events.write("finished", checkpoint=str(checkpoint), best_checkpoint=best and str(best.checkpoint))
    return SftResult(checkpoint.parent, checkpoint, best.checkpoint if best else None, best.score if best else None)


def _machines(options: TrainOptions, has_callbacks: bool, has_functions: bool) -> Machines:
    ranks = options.ranks_per_row
    if options.resume_from_checkpoint:
        from longspan.train.checkpoints.resume import saved_layout

        options, ranks = saved_layout(options)
    machines = read_machines(ranks)
    check_sequence_size(options.sequence_parallel_size, machines.ranks, options.tp_size)
    if has_callbacks and machines.ranks > 1:
        raise Refused(
            f"This run starts {machines.ranks} ranks as new processes, and callbacks cannot be passed to them. "
            "Start your script with torchrun, or follow the run through events_file."
        )
    if has_functions and machines.ranks > 1:
        raise Refused(
            f"This run starts {machines.ranks} ranks as new processes, and a function in reward_funcs cannot be passed "
            'to them. Name it as "FILE.py:function", or start your script with torchrun.'
        )
    return machines


def _named_functions(given: dict[str, Any]) -> dict[str, Any]:
    """Replace each function in `reward_funcs` by a name, which the options can hold, and return them by those names."""
    rewards = as_several(given.get("reward_funcs") or [])
    names = [f"{IN_PYTHON}{name_of(each)}" if callable(each) else each for each in rewards]
    given |= {"reward_funcs": names} if names else {}
    return {name: each for name, each in zip(names, rewards, strict=True) if callable(each)}
