"""Start this machine's ranks with PyTorch's elastic launcher, and see that they all end."""

import json
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from subprocess import Popen
from typing import Any, NoReturn, cast

import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SubprocessContext, start_processes

from longspan.launch.machines import Machines, check_gpus, loopback_variables
from longspan.launch.rendezvous import rendezvous
from longspan.launch.status_store import GRACE, SAVING_GRACE, STARTED, STOP, Failure, StatusStore
from longspan.utils.addresses import is_loopback
from longspan.utils.errors import first_line, is_shown_elsewhere
from longspan.utils.stopping import STOPPING, first_signal, handlers_kept, suspending
from longspan.utils.streams import drop_unwritten_output
from longspan.utils.text import show_cursor


def launch(module: str, job: Any, machines: Machines, timeout: int, announce: Callable[[str], None]) -> Any:
    """Run `module`, which calls `serve`, in every rank. Return the job's result, or raise its first failure.

    `job` and the result travel as JSON. Ranks are new interpreters, so the caller needs no `__main__` guard.
    """
    check_gpus(machines.ranks_each)
    with rendezvous(machines, timeout, announce) as (status_store, port), tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "job.json").write_text(json.dumps(job))
        local = range(machines.ranks_each)
        arguments = dict.fromkeys(local, ("-P", "-m", module, scratch, str(os.getpid())))
        variables = {index: _variables(machines, index, port) for index in local}
        with handlers_kept():  # `start_processes` installs signal handlers and never removes them
            context = start_processes("rank", sys.executable, arguments, variables, DefaultLogsSpecs(scratch))
        # Avoid `context.wait`: it kills the other ranks 30 seconds after the first ends, even while they save.
        handlers = cast(SubprocessContext, context).subprocess_handlers
        processes = {int(variables[index]["RANK"]): handler.proc for index, handler in handlers.items()}
        try:
            with first_signal() as signalled, suspending(process.pid for process in processes.values()):
                failure = _supervise(processes, status_store, signalled, announce)
        finally:
            for handler in handlers.values():
                if handler.proc.poll() is None:
                    handler.close(getattr(signal, "SIGKILL", signal.SIGTERM))
            _reap(processes)
            show_cursor()
        if failure:
            raise failure.error()
        return json.loads(Path(scratch, "result.json").read_text())


def serve(work: Callable[[Any], Any]) -> NoReturn:
    """Run `work` in a rank that `launch` started, then exit.

    Clean-up is skipped, because NCCL or gloo can hang in it.
    """
    scratch, launcher = Path(sys.argv[1]), int(sys.argv[2])
    status = 1
    try:
        if os.getppid() == launcher or sys.platform == "win32":
            result = work(json.loads((scratch / "job.json").read_text()))
            if os.environ["LOCAL_RANK"] == "0":
                (scratch / "result.json").write_text(json.dumps(result))
            status = 0
    except BaseException as error:
        if not is_shown_elsewhere(error):
            traceback.print_exc()
    finally:
        drop_unwritten_output()
        os._exit(status)


def _variables(machines: Machines, local_rank: int, port: int) -> dict[str, str]:
    """A rank's environment variables. They match torchrun's, so a rank joins in the same way under either launcher."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = max(1, min(cores, torch.get_num_threads()) // machines.ranks_each)
    defaults = {"OMP_NUM_THREADS": threads, "TORCH_CPP_LOG_LEVEL": "ERROR"}
    variables = {
        **{name: os.environ.get(name) or value for name, value in defaults.items()},
        **(loopback_variables() if is_loopback(machines.address) else {}),
        "RANK": machines.node * machines.ranks_each + local_rank,
        "WORLD_SIZE": machines.ranks,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": machines.ranks_each,
        "MASTER_ADDR": machines.address,
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
    }
    return {name: str(value) for name, value in variables.items()}


def _supervise(
    processes: Mapping[int, Popen[bytes]],
    status_store: StatusStore,
    signalled: Callable[[], bool],
    announce: Callable[[str], None],
) -> Failure | None:
    """Wait until the ranks end, or until the grace period after a failure is over. Return the failure, if any."""
    failure, failed_at, saved_at, asked = None, 0.0, 0.0, False
    while True:
        statuses = {rank: process.poll() for rank, process in processes.items()}
        if all(status == 0 for status in statuses.values()):
            return None
        if signalled() and not status_store.count(STARTED):
            raise KeyboardInterrupt
        if signalled() and not asked:
            # Do not forward the signal. A scheduler may signal the ranks too, and a second signal stops them unsaved.
            asked = bool(status_store.count(STOP, 1))
            announce(STOPPING)
        if not failure:
            for rank, status in statuses.items():
                if status:
                    status_store.report(Failure(1, _death(rank, status)))
            failure, failed_at = status_store.failure(), time.monotonic()
        if failure:
            if status_store.someone_saves():
                if not saved_at:
                    announce(f"{first_line(failure.error()).rstrip(':')}. Saving the finished steps first.")
                saved_at = time.monotonic()
            deadline = min(max(failed_at, saved_at) + GRACE, failed_at + SAVING_GRACE)
            if None not in statuses.values() or time.monotonic() > deadline:
                return failure
        time.sleep(0.1)


def _death(rank: int, status: int) -> str:
    if status > 0:
        return f"Rank {rank} exited with status {status}. Its error, if it had one, is above."
    hint = " The system does that when it runs out of memory." if -status == 9 else ""
    return f"Rank {rank} was killed by signal {-status} ({signal.strsignal(-status)}).{hint}"


def _reap(processes: Mapping[int, Popen[bytes]]) -> None:
    """Wait up to `GRACE` seconds for the processes to exit. A process stuck in a GPU driver cannot be killed."""
    deadline = time.monotonic() + GRACE
    while any(process.poll() is None for process in processes.values()) and time.monotonic() < deadline:
        time.sleep(0.02)
