"""The command that starts the run that was planned."""

import json
import shlex
from typing import Any

from longspan.options.commands import PlanOptions
from longspan.options.kinds import flags_of
from longspan.options.objectives import command_for

PLACEHOLDER = "train.jsonl"  # the data set that the command names when `plan` was given none


def command_line(given: dict[str, Any], variables: dict[str, object]) -> str:
    """Return the shell command that trains with the `given` options, without the flags that only `plan` takes."""
    words = ["longspan", command_for(given)]
    for name, value in ({"dataset": PLACEHOLDER} | given).items():
        if value is not None and name not in flags_of(PlanOptions):
            values = value if isinstance(value, list | tuple) else [value]
            words += [f"--{name}", *(json.dumps(x) if isinstance(x, dict | bool) else str(x) for x in values)]
    return " ".join([*(f"{name}={value}" for name, value in variables.items()), shlex.join(words)])


def launch_variables(ranks: int, ranks_each: int) -> dict[str, object]:
    """Return the environment variables that start `ranks` processes, with `ranks_each` on each machine."""
    if ranks == ranks_each:
        return {"NPROC_PER_NODE": ranks}
    own = {name: f"${name}" for name in ("NODE_RANK", "MASTER_ADDR")}
    return {"NNODES": ranks // ranks_each, **own, "NPROC_PER_NODE": ranks_each}
