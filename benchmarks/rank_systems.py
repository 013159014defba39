"""The systems that share one row among ranks. `python -m benchmarks.rank_systems JOB.json` is one rank of a job.

They train as those in `systems.py` do. Each rank writes its result into the job's folder.
"""

import json
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.systems import Job, Step, _checkpointed_model, _train, longspan_sft, run_job, tile_as_alst

BASELINE = "longspan"  # the only system that runs on one rank


def longspan_ranks(job: Job, **options: Any) -> list[Step]:
    return longspan_sft(job, sequence_parallel_size=job.ranks, **options)


def deepspeed_ulysses(job: Job) -> list[Step]:
    """All of Arctic Long Sequence Training: Ulysses attention, checkpointing, a tiled MLP and a tiled loss."""
    os.environ["DS_ACCELERATOR"] = job.device
    import deepspeed
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

    # Or DeepSpeed 0.20 compiles a shared-memory all-reduce, which only its inference uses.
    deepspeed.ops.__compatible_ops__ = {}
    deepspeed.init_distributed(_join(job))
    model = _checkpointed_model(job)
    UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", job.ranks, micro_batch_size=1)
    summed_loss = tile_as_alst(job, model)

    def loss(ids: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        size = ids.shape[1] // job.ranks
        start, stop = dist.get_rank() * size, (dist.get_rank() + 1) * size
        positions = torch.arange(start, stop, device=ids.device)[None]
        total = summed_loss(ids[:, start + 1 : stop + 1], input_ids=ids[:, start:stop], position_ids=positions)
        return total / ids[:, 1:].numel()

    return _train(job, model, loss)


def ringmaster(job: Job, backend: str) -> list[Step]:
    """The quick start in its README, with checkpointing. It leaves tiling to the framework around it."""
    import ringmaster as rm
    from ringmaster.adapters.raw import context_parallel_region

    _join(job)
    model = _checkpointed_model(job)
    # The only ring that trains on a CPU in 0.2.7: the default rotation and the head-tail balance need CUDA kernels,
    # and the distflash balance fails on grouped K/V heads. Ulysses ignores the setting.
    config = rm.RingmasterConfig(job.ranks, rm.Backend(backend), rotate_method=rm.RotateMethod.ALLTOALL)
    runtime = rm.setup(config, num_kv_heads=model.config.num_key_value_heads, device_type=job.device, inner_attn="sdpa")
    model.set_attn_implementation(runtime.attn_implementation)

    def loss(ids: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        with context_parallel_region({"input_ids": ids, "labels": ids}) as part:
            return model(**part, num_items_in_batch=ids[:, 1:].numel(), use_cache=False).loss

    return _train(job, model, loss)


SYSTEMS: dict[str, tuple[str, Callable[[Job], list[Step]]]] = {
    BASELINE: ("longspan", longspan_sft),
    "longspan-ranks": ("longspan", longspan_ranks),
    "longspan-gather": ("longspan, gather mode", partial(longspan_ranks, sequence_parallel_mode="gather")),
    "deepspeed": ("DeepSpeed Ulysses + ALST", deepspeed_ulysses),
    "ringmaster-ulysses": ("ringmaster Ulysses", partial(ringmaster, backend="ulysses")),
    "ringmaster-ring": ("ringmaster ring", partial(ringmaster, backend="ring")),
}


def _join(job: Job) -> str:
    """Join the other ranks, and return the backend's name."""
    if job.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if job.device == "cuda" else "gloo")
    return dist.get_backend()


def main(path: Path) -> int:
    job = Job(**json.loads(path.read_text()))
    result = run_job(job, SYSTEMS[job.system][1])
    path.with_name(f"{os.environ.get('RANK', 0)}.result").write_text(json.dumps(result))
    if "failure" in result:
        return 1  # so that the ranks that wait for this one are ended
    if dist.is_initialized():
        dist.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
