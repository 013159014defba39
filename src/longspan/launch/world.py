"""One rank's view of the whole job. A process that a launcher has started calls `join` to get it."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from longspan.launch.heartbeat import Heartbeat
from longspan.launch.machines import RankInfo, check_gpus, loopback_variables
from longspan.launch.status_store import STARTED, StatusStore
from longspan.launch.watchdog import Watchdog
from longspan.parallel.layout import Layout
from longspan.parallel.ranks import Ranks
from longspan.utils.devices import free_memory
from longspan.utils.errors import Failed, first_line, shown_elsewhere
from longspan.utils.swap import swapped_item

_NO_TIMEOUT = timedelta(days=20)  # the timeout of collectives, in effect none: the watchdog detects stalls


@dataclass
class World:
    """This rank's place in the job, and its links to the other ranks. The defaults describe a single process."""

    rank_info: RankInfo = field(default_factory=RankInfo)
    everyone: Ranks = field(default_factory=Ranks)
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    status_store: StatusStore | None = None
    room_at_start: int = 0  # bytes available on this rank's GPU before it connected to the other ranks
    nccl_bytes: int = 0  # how many of those bytes NCCL has taken since

    @property
    def leads(self) -> bool:
        """Whether this is the rank that prints and writes."""
        return self.rank_info.rank == 0

    def lay_out(self, sequence_size: int, device: torch.device, tensor_size: int = 1, shards: bool = False) -> Layout:
        """Arrange the ranks as data x sequence x tensor parallel, and create their process groups.

        The ranks that communicate most get adjacent numbers, so that they share a machine.
        """
        row_size = sequence_size * tensor_size
        self.connect(self.everyone, device)
        data_size = self.rank_info.ranks // row_size
        if row_size == 1 and not shards:
            return Layout(data_rank=self.rank_info.rank, data_size=data_size, replicas=self.everyone)
        table = torch.arange(self.rank_info.ranks, device="cpu").view(data_size, sequence_size, tensor_size)
        self.heartbeat.mates = table[self.rank_info.rank // row_size].flatten().tolist()
        self.heartbeat.is_coupled = shards and data_size > 1
        members = table.flatten(0, 1).T, table.movedim(1, -1).flatten(0, 1), table.flatten(0, 1)
        with self.heartbeat.collective():
            replicas, sequence, tensor = (Ranks(x, self.heartbeat.collective) for x in self._groups(members))
        self.connect(sequence, device, pairwise=True)
        self.connect(tensor, device)
        self.connect(replicas, device)
        return Layout(sequence, self.rank_info.rank // row_size, data_size, tensor, replicas)

    def _groups(self, tables: Sequence[Tensor]) -> Iterator["dist.ProcessGroup"]:
        """For each table of ranks, create a process group per table row, and yield the group that contains this rank.

        Equal tables share their groups, because every group costs NCCL buffers. `init_device_mesh` is not used, because
        its groups have the default timeout.
        """
        made = {str([list(range(self.rank_info.ranks))]): self.everyone.group} if self.everyone.group else {}
        for rows in (table.tolist() for table in tables):
            if str(rows) not in made:
                made[str(rows)] = dist.new_subgroups_by_enumeration(rows, _NO_TIMEOUT)[0]
            yield made[str(rows)]

    def connect(self, ranks: Ranks, device: torch.device, pairwise: bool = False) -> None:
        """Have NCCL allocate its buffers now, and note how much it has taken since the job began."""
        ranks.connect(device, pairwise)
        if self.room_at_start and device.type == "cuda":
            self.nccl_bytes = max(self.room_at_start - _room(device), 0)

    @contextmanager
    def training(self, timeout: int) -> Iterator[None]:
        """Mark the training phase. In it, a rank idle for `timeout` seconds has stalled, and Ctrl-C saves first."""
        self._count(STARTED, 1)
        self.heartbeat.timeout = timeout
        with self.heartbeat.unhurried(False):
            yield

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Mark a checkpoint save. It has no stall timeout, and if the job fails meanwhile, launchers wait longer."""
        with self.status_store.saving() if self.status_store else nullcontext(), self.heartbeat.unhurried():
            yield

    def take_turns_at(self, rescue: Callable[[], None]) -> None:
        """After a failure, let the first two ranks of machine 0 that arrive here call `rescue`, one after the other.

        All other ranks wait until both are done, because torchrun and NCCL end a job soon after any rank exits.
        """
        own = 0 if self.rank_info.first_local else self._count("rescuers", 1) or int(self.leads)
        gpu = self.heartbeat.gpu  # save on a new stream: the default one may be stuck behind a collective
        for turn in (1, 2):
            self._wait_for_savers()
            if turn == own:
                with suppress(Exception), torch.cuda.stream(torch.cuda.Stream(gpu)) if gpu else nullcontext():
                    rescue()
            elif self.status_store:
                time.sleep(1)
        self._wait_for_savers()

    def _wait_for_savers(self) -> None:
        while self.status_store and self.status_store.someone_saves():
            time.sleep(0.2)

    def _count(self, name: str, add: int) -> int:
        return self.status_store.count(name, add) if self.status_store else 0


@contextmanager
def alone() -> Iterator[World]:
    world = World()
    try:
        yield world
    except (Exception, SystemExit):
        world.heartbeat.rescue()
        raise


@contextmanager
def join(rank_info: RankInfo, timeout: int, quiet: bool = False) -> Iterator[World]:
    """Connect to the other ranks over NCCL or gloo. An error in one rank's `with` block ends all ranks with that error.

    A rank that is stuck at that point is ended by its watchdog, without unwinding. The error is printed once on each
    machine. `quiet` is for ranks of longspan's launcher: the launcher prints the error, and the ranks skip clean-up.
    """
    try:
        store, _, _ = next(
            dist.rendezvous("env://", rank_info.rank, rank_info.ranks, timeout=timedelta(seconds=timeout))
        )
    except RuntimeError as error:
        raise Failed(
            f"Rank {rank_info.rank} cannot reach the others: {first_line(error)}. Check MASTER_ADDR."
        ) from error
    job = store.add(f"longspan/jobs/{rank_info.rank}", 1)
    heartbeat, status_store = Heartbeat(timeout), StatusStore(store.clone(), timeout, job)
    watchdog = Watchdog(rank_info, heartbeat, StatusStore(store.clone(), timeout, job), quiet)
    is_ours = not dist.is_initialized()
    try:
        check_gpus(rank_info.local_ranks)
        if torch.cuda.is_available():
            heartbeat.gpu = torch.device("cuda", rank_info.local_rank)
            torch.cuda.set_device(heartbeat.gpu)
        with _backend_variables(rank_info):
            room = _room(heartbeat.gpu) if heartbeat.gpu and rank_info.ranks > 1 else 0
            if is_ours:
                with heartbeat.collective():
                    _connect(rank_info, StatusStore(store, timeout, job).store, heartbeat.gpu)
            world = World(rank_info, Ranks(dist.group.WORLD, heartbeat.collective), heartbeat, status_store, room)
            yield world
        status_store.count("finished", 1)
        # Wait for all ranks to finish, because another rank may still be receiving data from this one.
        while 0 < status_store.count("finished") < rank_info.ranks:
            heartbeat.beat()
            time.sleep(0.02)
    except BaseException as error:
        failure = watchdog.conclude(error)
        # Skipped on a GPU, where NCCL would wait for collectives that can never finish.
        if is_ours and dist.is_initialized() and not heartbeat.gpu:
            dist.destroy_process_group()
        raise shown_elsewhere(failure.error()) from error
    watchdog.dismiss()
    if is_ours and not quiet:
        dist.destroy_process_group()


def _room(gpu: torch.device) -> int:
    """Bytes that PyTorch's allocator has or can get. NCCL allocates outside it."""
    return free_memory(gpu) + torch.cuda.memory_allocated(gpu)


def _connect(rank_info: RankInfo, store: "dist.Store", gpu: torch.device | None) -> None:
    backend = "nccl" if gpu else "gloo"
    dist.init_process_group(backend, None, _NO_TIMEOUT, rank_info.ranks, rank_info.rank, store, device_id=gpu)


@contextmanager
def _backend_variables(rank_info: RankInfo) -> Iterator[None]:
    """Set the environment for gloo and NCCL: loopback only for a job on one machine, and no NCCL error handling.

    This applies under any launcher. Failures are left to the watchdog.
    """
    added = loopback_variables() if os.environ.get("LOCAL_WORLD_SIZE") == str(rank_info.ranks) else {}
    added = {name: value for name, value in added.items() if name not in os.environ}
    with ExitStack() as stack:
        # Override the variable even if it is set. torchrun's value ends a rank a minute after an error, which would
        # interrupt the checkpoint that is saved after a failure.
        for name, value in (added | {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}).items():
            stack.enter_context(swapped_item(os.environ, name, value))
        yield
