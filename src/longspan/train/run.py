"""`longspan.sft`: train in this process, or start the ranks that will."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from longspan.options.resolve import check_values
from longspan.parallel.machines import Seat, check_sequence_size, read_machines, read_seat
from longspan.parallel.world import alone, join
from longspan.text import printable


@dataclass(frozen=True)
class SftResult:
    output_dir: Path  # the run's own folder, with args.json and logging.jsonl
    checkpoint: Path  # the last one


def sft(**options: Any) -> SftResult:
    """Fine-tune a model. Takes the flags of `longspan sft` as keywords, and prints what that command prints.

    It starts its own ranks if it needs several. Under torchrun it joins those that are there.

    Raises:
        Refused: Bad input. Nothing was written.
        Failed: Training began and could not go on.
        KeyboardInterrupt: The run was stopped by a signal, after saving a checkpoint if it was given the time.
    """
    checkpoint = train_as(seat, options) if (seat := read_seat()) else _start(options)
    return SftResult(checkpoint.parent, checkpoint)


def train_as(seat: Seat, given: dict[str, Any], quiet: bool = False) -> Path:
    """One rank's part. Returns the last checkpoint."""
    timeout = check_values(given)[0].ddp_timeout
    with join(seat, timeout, quiet) if seat.ranks > 1 else alone() as world:
        # transformers takes seconds and memory to import, which a launcher need not pay and a watchdog should cover.
        from longspan.train.job import run_job

        return run_job(given, world)


def _start(given: dict[str, Any]) -> Path:
    options, _ = check_values(given)
    ranks = options.ranks_per_row
    if options.resume_from_checkpoint:
        from longspan.train.resume import saved_layout

        options, ranks = saved_layout(options)
    machines = read_machines(ranks)
    check_sequence_size(options.sequence_parallel_size, machines.ranks, options.tp_size)
    if machines.ranks == 1:
        return train_as(Seat(), given)
    from longspan.parallel.launch import launch

    job = json.loads(to_json(given, fallback=str))
    return Path(launch("longspan.train.rank", job, machines, options.ddp_timeout, _announce))


def _announce(text: str) -> None:
    print(f"note: {printable(text)}", flush=True)
