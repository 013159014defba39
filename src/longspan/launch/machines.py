"""Reads from environment variables how many machines a job has, how many ranks on each, and where they meet."""

import math
import os
import sys
from typing import NamedTuple

from longspan.utils.errors import Refused
from longspan.utils.text import counted


class Machines(NamedTuple):
    nodes: int
    node: int  # this machine's index
    ranks_each: int
    address: str
    port: int  # 0 means any free port

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_each


class RankInfo(NamedTuple):
    """One rank's place in a job that a launcher has started."""

    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1

    @property
    def first_local(self) -> int:
        """The lowest rank on this machine. Its number also serves to identify the machine."""
        return self.rank - self.local_rank


def read_rank_info() -> RankInfo | None:
    """This process's place in the job, or None if no launcher started it.

    Some clusters set WORLD_SIZE and RANK to count machines, not ranks. So with NPROC_PER_NODE or NNODES set and no
    LOCAL_RANK, this process is taken to be the launcher.
    """
    asks_to_launch = os.environ.get("NPROC_PER_NODE") or os.environ.get("NNODES")
    if not os.environ.get("LOCAL_RANK") and (asks_to_launch or _number("WORLD_SIZE", 1, least=1) == 1):
        return None
    ranks = _number("WORLD_SIZE", 1, least=1)
    if ranks == 1:  # containers set LOCAL_RANK with no launcher
        return None if asks_to_launch or not os.environ.get("MASTER_PORT") else RankInfo()
    for name in ("RANK", "MASTER_ADDR", "MASTER_PORT"):
        if not os.environ.get(name):
            raise Refused(
                f"WORLD_SIZE is {ranks}, but {name} is not set, so the ranks cannot meet. Start them with torchrun, "
                "or unset WORLD_SIZE to train on one device."
            )
    local_rank = _number("LOCAL_RANK", 0)
    return RankInfo(_number("RANK", 0), ranks, local_rank, _number("LOCAL_WORLD_SIZE", local_rank + 1, least=1))


def is_first_process() -> bool:
    """Whether this process is rank 0, or the launcher that will start rank 0."""
    rank_info = read_rank_info()
    return rank_info.rank == 0 if rank_info else _number("NODE_RANK", 0) == 0


def has_peers() -> bool:
    """Whether other ranks or machines were started separately, and will wait for this process to join them."""
    return (read_rank_info() or RankInfo()).ranks > 1 or _number("NNODES", 1, least=1) > 1


def read_machines(default_ranks: int) -> Machines:
    count, index = _number("NNODES", 1, least=1), _number("NODE_RANK", 0)
    ranks_each = _number("NPROC_PER_NODE", default_ranks, least=1)
    if not os.environ.get("NNODES") and (said := _number("WORLD_SIZE", 1, least=1)) not in (1, ranks_each):
        raise Refused(
            f"WORLD_SIZE is {said} and NNODES is not set, so each machine would train a job of its own. "
            "If WORLD_SIZE counts machines, set NNODES=$WORLD_SIZE and NODE_RANK=$RANK. Otherwise unset it."
        )
    if index >= count:
        raise Refused(f"NODE_RANK is {index} and NNODES is {count}. Number the machines from 0 to NNODES - 1.")
    if count == 1:
        return Machines(1, 0, ranks_each, "127.0.0.1", 0)
    for name in ("NODE_RANK", "MASTER_ADDR"):
        if not os.environ.get(name):
            raise Refused(
                f"NNODES is {count}, but {name} is not set. Give each machine its NODE_RANK, from 0, "
                "and the address of machine 0 as MASTER_ADDR."
            )
    if (port := _number("MASTER_PORT", 29500, least=1)) > 65535:
        raise Refused(f"MASTER_PORT cannot be {port}. Use a port up to 65535.")
    return Machines(count, index, ranks_each, os.environ["MASTER_ADDR"], port)


def check_sequence_size(sequence_size: int, ranks: int, tensor_size: int = 1) -> None:
    if ranks % (sequence_size * tensor_size) == 0:
        return
    if tensor_size > 1:
        tensor = math.gcd(tensor_size, ranks)
        raise Refused(
            f"--tp_size {tensor_size} x --sequence_parallel_size {sequence_size} does not divide the job's "
            f"{counted(ranks, 'rank')}. Use --tp_size {tensor} --sequence_parallel_size {ranks // tensor}, "
            f"or start a multiple of {tensor_size * sequence_size} ranks."
        )
    fitting = ", ".join(str(size) for size in range(1, ranks + 1) if ranks % size == 0)
    raise Refused(
        f"--sequence_parallel_size {sequence_size} does not divide the job's {counted(ranks, 'rank')}. "
        f"Use a size that does ({fitting}), or start a multiple of {sequence_size} ranks."
    )


def check_gpus(local_ranks: int) -> None:
    import torch  # not at the top, because `commands/api.py` reads this file before it has checked the flags

    if torch.cuda.is_available() and local_ranks > (gpus := torch.cuda.device_count()):
        raise Refused(
            f"{local_ranks} ranks on this machine need a GPU each, and PyTorch sees {gpus}. "
            f"Set --sequence_parallel_size or NPROC_PER_NODE to {gpus} or less, or add machines with NNODES."
        )


def loopback_variables() -> dict[str, str]:
    """Environment variables that keep gloo and NCCL on the loopback interface, unless the user has chosen another."""
    interface = "lo0" if sys.platform == "darwin" else "lo"
    names = () if sys.platform == "win32" else ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    return {name: os.environ.get(name) or interface for name in names}


def _number(name: str, default: int, least: int = 0) -> int:
    text = os.environ.get(name, "").strip() or str(default)
    if not text.isdecimal() or int(text) < least:
        raise Refused(f"{name} cannot be {text!r}. Set it to a whole number, {least} or more.")
    return int(text)
