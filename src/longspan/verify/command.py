"""The command's front."""

from typing import Any

from longspan.dataset.given import with_rows_saved
from longspan.launch.start import Job, run_on_ranks
from longspan.options.commands import VerifyOptions
from longspan.options.resolve import check_command_values


def verify(**given: Any) -> dict[str, Any]:
    """Print the comparison, and return what `--json` writes. `matches` may be False.

    Takes the options of `sft`, of which those for data are not used, and `length` and `json`.
    """
    given = with_rows_saved(given)
    _, options, _ = check_command_values(given, VerifyOptions)
    job = Job("longspan.commands.verify:run_job", given, options.ddp_timeout)
    return run_on_ranks(job, options.sequence_parallel_size, options.tp_size)
