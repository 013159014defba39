"""How a job's launchers find each other. Machine 0 hosts the TCPStore that all launchers and ranks connect to."""

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist

from longspan.launch.machines import Machines
from longspan.launch.status_store import GRACE, INTERRUPTED, Failure, StatusStore
from longspan.utils.addresses import is_loopback
from longspan.utils.errors import Failed, Refused


@contextmanager
def rendezvous(machines: Machines, timeout: int, announce: Callable[[str], None]) -> Iterator[tuple[StatusStore, int]]:
    """Wait until every machine has connected, then yield the status store and its port."""
    place = f"{machines.address}:{machines.port}"
    if machines.nodes > 1:
        reach = " No other machine can reach that address." if is_loopback(machines.address) else ""
        announce(f"Waiting up to {timeout} seconds for all {machines.nodes} machines at {place}.{reach}")
    late = (
        f"Not all {machines.nodes} machines reached {place} in {timeout} seconds. "
        "Check NNODES, NODE_RANK, MASTER_ADDR and MASTER_PORT on each, or raise --ddp_timeout."
    )
    if machines.node and not _wait(lambda: _is_listening(machines), timeout):
        raise Failed(late)
    store = _connect(machines, timeout) if machines.node else _host(machines, timeout)
    status_store = StatusStore(store, timeout)
    try:
        _sign_in(status_store, machines)
        if not _wait(lambda: bool(status_store.failure()) or status_store.count("came") == machines.nodes, timeout):
            status_store.report(Failure(1, late))
        if failure := status_store.failure():
            raise failure.error()
        yield status_store, store.port
    except KeyboardInterrupt:
        status_store.report(INTERRUPTED)
        raise
    finally:
        status_store.count("left", 1)
        if machines.node == 0:  # keep the TCPStore up until the other machines have read how the job ended
            _wait(lambda: status_store.count("left") >= status_store.count("came"), GRACE)


def _host(machines: Machines, timeout: int) -> "dist.TCPStore":
    """Start the TCPStore on a socket that is bound here. TCPStore itself would listen on every interface."""
    host = machines.address if is_loopback(machines.address) else ""
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    try:
        server = socket.create_server((host, machines.port), family=family, dualstack_ipv6=both)
    except OSError as error:
        raise Refused(
            f"Cannot listen on port {machines.port}: {error.strerror}. Set another MASTER_PORT on every machine."
        ) from error
    return dist.TCPStore(
        host or "localhost",
        server.getsockname()[1],
        is_master=True,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        master_listen_fd=server.detach(),
    )


def _connect(machines: Machines, timeout: int) -> "dist.TCPStore":
    try:
        return dist.TCPStore(machines.address, machines.port, timeout=timedelta(seconds=timeout))
    except RuntimeError as error:
        raise Failed(
            f"The program listening at {machines.address}:{machines.port} is not this job. "
            "Check MASTER_ADDR and MASTER_PORT."
        ) from error


def _is_listening(machines: Machines) -> bool:
    """Whether machine 0's port is open yet. TCPStore can retry too, but it floods the terminal and ignores Ctrl-C."""
    try:
        socket.create_connection((machines.address, machines.port), timeout=2).close()
    except OSError:
        return False
    return True


def _sign_in(status_store: StatusStore, machines: Machines) -> None:
    if status_store.count(f"machine/{machines.node}", 1) > 1:
        if status_store.count("came") == machines.nodes:  # a stray command must not end a job that is already running
            status_store.count("came", 1)
            raise Refused(f"A job at that address already has NODE_RANK {machines.node}. Set another MASTER_PORT.")
        status_store.report(
            Failure(2, f"Two machines have NODE_RANK {machines.node}. Give each a different number, from 0.")
        )
    if not status_store.is_first("shape", f"{machines.nodes} x {machines.ranks_each}"):
        status_store.report(
            Failure(2, "The machines differ in NNODES or in their number of ranks. Make both the same everywhere.")
        )
    status_store.count("came", 1)


def _wait(is_done: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True
