"""The last lines of a plan: the command to run, or else which resource is too small and what would help."""

import json
import math
import shlex
from typing import Any

from longspan.dataset.load import Data
from longspan.options.commands import PlanOptions
from longspan.options.kinds import flags_of
from longspan.options.objectives import command_for
from longspan.options.schema import WorkloadOptions
from longspan.sizing.estimate import Estimate, Estimator
from longspan.sizing.machine import FLAGS, Machine
from longspan.utils.devices import GIB

PLACEHOLDER = "train.jsonl"  # the data set that the command names when `plan` was given none


def verdict(estimator: Estimator, estimate: Estimate, result: dict[str, Any], data: Data | None) -> str:
    if not result["fits"]:
        return refusal(estimator, estimate, result["remedies"], result["max_length_that_fits"], data)
    machine, needs = estimator.machine, estimator.unchecked_needs(estimate)
    if not needs and "device" not in machine.unchecked:
        return f"It fits. Run:\n  {result['command']}"
    wanted = [_at_least(machine, name, size) for name, size in needs.items()]
    if "device" in machine.unchecked:
        needs, wanted = {"device": 0} | needs, [f"a GPU of {machine.capacity / GIB:.0f} GiB", *wanted]
    flags = " and ".join(FLAGS[name] for name in needs).replace(FLAGS["device"], "--device_memory or --gpu")
    said = f"This plan needs {' and '.join(wanted)}, which was not checked: set {flags}."
    return f"{said} If you have that much, run:\n  {result['command']}"


def refusal(estimator: Estimator, estimate: Estimate, remedies: list[str], longest: int, data: Data | None) -> str:
    """Explain why the run does not fit and what would help. `longest` is the longest row that fits, or 0."""
    options, machine = estimator.blueprint.options, estimator.machine
    said = [f"It does not fit: it needs {estimator.describe_shortage(estimate)}."]
    if estimate.shortage == "device" and estimator.weights.host > machine.host:
        said.append(f"It also needs {estimator.describe_shortage(estimate._replace(shortage='host'))}.")
    longest = min(longest, options.max_model_len or longest)
    shorter = _shorter_rows(options, longest, data) if longest else None
    ways = [*remedies, shorter] if shorter else remedies
    if longest and not shorter:
        said.append(
            f"Every row is longer than the {longest:,} tokens that fit. Plain text can be divided with "
            f"--max_length {longest} --truncation_strategy split."
        )
    unchecked = [name for name in machine.unchecked if name != "device"]
    if remedies and unchecked:
        flags = " and ".join(FLAGS[name] for name in unchecked)
        said.append(f"Try: {'; or '.join(ways)}. The room for offloading was not checked: set {flags}.")
    elif ways:
        said.append(f"It would fit with: {'; or '.join(ways)}.")
    said.append(f"{'Or use' if ways else 'Use a smaller model, or'} {_more_of(estimator, estimate)}.")
    if options.tuner_type == "full":
        said.append("--tuner_type lora needs far less memory.")
    return " ".join(said)


def _shorter_rows(options: WorkloadOptions, longest: int, data: Data | None) -> str | None:
    """Return the flags that keep rows within `longest` tokens, or None if that would drop every row."""
    flags = f"--max_length {longest}"
    if not data:
        return f"rows of up to {longest:,} tokens ({flags})"
    over, rows = int((data.documents.lengths > longest).sum()), len(data.documents)
    if not over or options.truncation_strategy not in ("error", "delete"):
        return flags
    return f"{flags} --truncation_strategy delete, which drops {over:,} of {rows:,} rows" if over < rows else None


def _more_of(estimator: Estimator, estimate: Estimate) -> str:
    """Describe the hardware on which the run would fit, such as a larger GPU or a larger disk."""
    machine = estimator.machine
    if estimate.shortage == "host":
        return _at_least(machine, "host", estimate.host)
    if estimate.shortage == "device":
        gpus = "a larger GPU, or more of them (`longspan plan --gpus N` finds a layout)"
        return gpus if machine.host else "a machine with more memory"
    disk = f"{_at_least(machine, 'disk', estimate.disk)} as --offload_dir"
    return disk if estimator.blueprint.options.offload == "disk" else f"more host memory, or {disk}"


def _at_least(machine: Machine, resource: str, size: float) -> str:
    gib = f"{gib_rounded_up(machine.whole(resource, size)):,.1f} GiB"
    return f"a machine with {gib} of host memory" if resource == "host" else f"a disk with {gib} free"


def gib_rounded_up(size: float) -> float:
    """Convert bytes to GiB, rounded up to one decimal place."""
    return math.ceil(10 * size / GIB) / 10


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
