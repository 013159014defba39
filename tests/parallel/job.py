"""A job for the launcher's tests. It imports no transformers, so its ranks start in a few seconds."""

import os
import time
from pathlib import Path

import torch

from longspan.launch.launcher import serve
from longspan.launch.machines import read_rank_info
from longspan.launch.world import join


def work(job):
    with join(read_rank_info(), 600, quiet=True) as world, world.training(600):
        rank, folder = world.rank_info.rank, Path(job["folder"])
        device = world.heartbeat.gpu or torch.device("cpu")
        world.everyone.gather(None)
        world.heartbeat.timeout = job["timeout"]
        (folder / f"writing-{rank}").write_text(f"{os.getpid()} {torch.get_num_threads()}")
        (folder / f"writing-{rank}").rename(folder / f"rank-{rank}")
        while not any(world.everyone.compare([world.heartbeat.asked_to_stop and job["heeds"]], device)[0]):
            time.sleep(0.05)
            if (folder / f"raise-{rank}").exists():
                raise ZeroDivisionError("planted")
            if (folder / "deadlock").exists():
                with world.heartbeat.collective():
                    torch.distributed.recv(torch.zeros(1, device=device), 1 - rank)
        return "stopped in order"


if __name__ == "__main__":
    serve(work)
