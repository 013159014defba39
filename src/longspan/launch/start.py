"""Run a command's job in this process, or start ranks to run it. Those ranks run this file as their main module."""

import json
from importlib import import_module
from typing import Any, NamedTuple

from pydantic_core import to_json

from longspan.launch.machines import Machines, RankInfo, check_sequence_size, read_machines, read_rank_info
from longspan.launch.world import alone, join
from longspan.utils.text import printable


class Job(NamedTuple):
    """A function to run on every rank, with its argument.

    `function` is "module:name". It takes `given` and a `World`, and returns a JSON-serialisable result. It is passed by
    name so that only the ranks import it. Importing transformers takes seconds and memory, which the launcher can do
    without, and in a rank the watchdog is already running by then.
    """

    function: str
    given: dict[str, Any]
    timeout: int

    def run_as(self, rank_info: RankInfo, quiet: bool = False) -> Any:
        module, _, name = self.function.partition(":")
        with join(rank_info, self.timeout, quiet) if rank_info.ranks > 1 else alone() as world:
            return getattr(import_module(module), name)(self.given, world)

    def start(self, machines: Machines) -> Any:
        if machines.ranks == 1:
            return self.run_as(RankInfo())
        from longspan.launch.launcher import launch

        return launch(__name__, json.loads(to_json(self, fallback=str)), machines, self.timeout, _announce)


def run_on_ranks(job: Job, sequence_size: int, tensor_size: int = 1) -> Any:
    """Run `job`.

    Join the other ranks if a launcher started this process. Otherwise start as many ranks as are needed.
    """
    rank_info = read_rank_info()
    machines = None if rank_info else read_machines(sequence_size * tensor_size)
    check_sequence_size(sequence_size, (machines or rank_info or RankInfo()).ranks, tensor_size)
    return job.start(machines) if machines else job.run_as(rank_info or RankInfo())


def _announce(text: str) -> None:
    print(f"note: {printable(text)}", flush=True)


if __name__ == "__main__":
    from longspan.launch.launcher import serve

    serve(lambda job: Job(*job).run_as(read_rank_info() or RankInfo(), quiet=True))
