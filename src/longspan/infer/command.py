"""The fronts of `infer` and `eval`."""

from typing import Any

from longspan.dataset.given import with_rows_saved
from longspan.launch.start import Job, run_on_ranks
from longspan.options.commands import EvalOptions, InferOptions
from longspan.options.resolve import check_command_values
from longspan.options.schema import Group


def infer(**given: Any) -> dict[str, Any]:
    """Reply to a `prompt`, to each row of a `val_dataset`, or in a chat. Takes the command's flags as keywords.

    Returns the last reply as a line of the result file has it, or for a data set `result_path` and `rows`.
    """
    return _run("longspan.commands.infer:run_job", given, InferOptions)


def evaluate(**given: Any) -> dict[str, Any]:
    """Print the tables of `longspan eval`, write its files, and return what `--json` writes."""
    return _run("longspan.commands.evaluate:run_job", given, EvalOptions)


def _run(function: str, given: dict[str, Any], kind: type[Group]) -> dict[str, Any]:
    given = with_rows_saved(given)
    _, options, _ = check_command_values(given, kind)
    return run_on_ranks(Job(function, given, options.ddp_timeout), options.sequence_parallel_size)
