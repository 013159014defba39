"""Start the ranks of one job on this machine, as torchrun would, but listening on loopback only."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torch.distributed import TCPStore

LOOPBACK = "127.0.0.1"
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
POLL_SECONDS = 0.2


def run_ranks(command: list[str], ranks: int, environment: dict[str, str], cwd: Path, logs: Path) -> dict[int, int]:
    """Run `command` on each rank, and return the exit status of those that failed. A failure ends the others.

    Rank r's output goes to `logs / "r.log"`.
    """
    with _rank_variables(ranks) as variables, ExitStack() as stack:
        processes = []
        for rank, own in enumerate(variables):
            log = stack.enter_context((logs / f"{rank}.log").open("w"))
            process = subprocess.Popen(command, cwd=cwd, env=os.environ | environment | own, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)
            processes.append(process)
        while True:
            statuses = [process.poll() for process in processes]
            failed = {rank: status for rank, status in enumerate(statuses) if status}
            if failed or None not in statuses:
                return failed
            time.sleep(POLL_SECONDS)


@contextmanager
def _rank_variables(ranks: int) -> Iterator[list[dict[str, str]]]:
    """Each rank's environment variables, and for as long as they are needed, the store at which the ranks meet."""
    if ranks == 1:
        yield [{}]
        return
    # Left to open its own socket, the store would listen on every interface.
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    shared = {
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
    }
    yield [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
