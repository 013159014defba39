"""Sharding: measure what a rank holds on a CPU, and trace a 72B model on 64 GPUs that are not there."""

import json
import sys
from collections.abc import Iterator

from benchmarks.memory import Bench, run_parts
from benchmarks.run import HERE

GIB = 2**30
MOST_SHARE, RANKS = 0.35, 4
LARGE = {"model": HERE / "shapes/qwen2.5-72b", "tuner_type": "full", "shard": "full", "tp_size": 8}
LARGE |= {"sequence_parallel_size": 8, "max_length": 131072, "device_memory": "80GiB", "host_memory": "1024GiB"}


def share(bench: Bench) -> Iterator[str]:
    """Whole processes from start to end, less the same process with a model that weighs nothing."""
    yield "| Ranks | Peak (MiB) | With a weightless model (MiB) | Weights, gradients and optimizer (MiB) |"
    yield "|--:|--:|--:|--:|"
    held = {}
    for ranks in (1, RANKS):
        with bench.variables(NPROC_PER_NODE=str(ranks)):
            flags = "--tuner_type full --shard full --tile_size 64"
            peak, bare = (bench.sft(shape, 64, flags).peak / 2**20 for shape in ("tall", "weightless"))
        held[ranks] = peak - bare
        yield f"| {ranks} | {peak:,.0f} | {bare:,.0f} | {held[ranks]:,.0f} |"
    yield f"\nShare of one rank's: {held[RANKS] / held[1]:.2f}."
    if held[RANKS] / held[1] > MOST_SHARE:
        yield f"Missed target: at most {MOST_SHARE}"


def large(bench: Bench) -> Iterator[str]:
    """Every layer and tile of one rank, with FSDP2 itself on a fake process group, and then the optimizer's step."""
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp._fully_shard import _fsdp_param
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from longspan.engine.hf.structure import layers_of
    from longspan.engine.planner.meter import Meter
    from longspan.engine.planner.trace import trace
    from longspan.launch.machines import RankInfo
    from longspan.launch.world import World
    from longspan.models.blueprint import make_blueprint
    from longspan.models.placement import choose_placement
    from longspan.options.resolve import check_values, complete
    from longspan.parallel import shards, tensor
    from longspan.parallel.shard_spec import local
    from longspan.sizing.estimate import Estimator
    from longspan.sizing.machine import survey

    options, cpu = complete(check_values(LARGE), needs_data=False), torch.device("cpu")
    blueprint = make_blueprint(options, choose_placement("bfloat16", device_type="cuda"))
    estimator = Estimator(blueprint, survey(blueprint.options, blueprint.placement.device, 8))
    dist.init_process_group("fake", rank=0, world_size=64, store=FakeStore())
    layout = World(RankInfo(0, 64)).lay_out(8, cpu, 8, shards=True)
    mesh = layout.weight_mesh("cpu")["replicas"]
    state = []

    def divide(fake: torch.nn.Module, meter: Meter) -> None:
        def resize(x: torch.Tensor, size: int) -> None:
            x.untyped_storage().resize_(size)
            meter.recount(x.untyped_storage())

        # FSDP2 frees and regains a layer's gathered weights by resizing them.
        _fsdp_param.alloc_storage, _fsdp_param.free_storage = lambda x: resize(x, x.nbytes), lambda x: resize(x, 0)
        for module in fake.modules():
            for name, x in list(module.named_parameters(recurse=False)):
                setattr(module, name, torch.nn.Parameter(torch.empty(x.shape, device="meta")))
        tensor.connect(layers_of(fake), fake.config, layout.tensor)
        shards.shard(fake, list(layers_of(fake)), layout.replicas, mesh, cpu, torch.bfloat16, full=True, offload=False)
        shards.keep_gradients_wide(fake)
        for x in fake.parameters():  # as in any call of a step but the first: gradients, and AdamW's two averages
            x.grad = torch.zeros_like(x)
            state.extend(torch.empty_like(local(x)) for _ in range(2))

    planned = estimator.at(options.max_length)
    peak = trace(estimator.spec, planned.choice.plan, options.max_length, change=divide).peak
    yield "| Traced (GiB) | `plan` (GiB) | Host (GiB) | Longest row |\n|--:|--:|--:|--:|"
    roomless = estimator.with_options(offload="none").longest()
    longest = f"{roomless:,} on the GPUs alone; {Estimator(blueprint, estimator.machine._replace(disk=0)).longest():,}"
    yield f"| {peak / GIB:.1f} | {planned.device / GIB:.1f} | {planned.host / GIB:.1f} | {longest} with the host |"
    yield json.dumps({name: round(size / GIB, 1) for name, size in planned.parts.items() if size})
    if planned.shortage or peak > estimator.machine.usable:
        yield "Missed target: it fits 80 GiB"


if __name__ == "__main__":
    sys.exit(run_parts({"share": share, "large": large}, __doc__))
