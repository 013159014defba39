"""A trained model on its devices, ready to generate."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import PreTrainedModel

from longspan.engine.generation.decoder import Decoder
from longspan.engine.hf.dequantising import dequantising_bytes
from longspan.engine.hf.structure import sizes_of
from longspan.engine.planner.memory import MemoryBudget
from longspan.engine.prepare import causal_lm
from longspan.engine.selfcheck.parity import check_generation
from longspan.engine.tiled.rank_sync import Parallelism
from longspan.evaluation.trained import Trained
from longspan.launch.world import World
from longspan.models.build import load_model
from longspan.parallel.grid import choose_grid
from longspan.parallel.ranks import Ranks
from longspan.sizing.machine import survey
from longspan.sizing.out_of_memory import engine_remedies, explaining_out_of_memory, smaller_weights
from longspan.sizing.weights import weigh
from longspan.utils.devices import GIB, unfragmented
from longspan.utils.errors import Refused
from longspan.utils.notices import notify


@dataclass(frozen=True)
class Loaded:
    trained: Trained
    model: Any  # the model, wrapped with its adapter if it has one
    decoder: Decoder | None  # None for the stock engine
    ranks: Ranks  # the ranks that run the model; all get the same results

    @property
    def lm(self) -> PreTrainedModel:
        return causal_lm(self.model)


def load(trained: Trained, world: World, generates: bool = True) -> Loaded:
    """Load the model's weights, offloading them to CPU memory if need be.

    All ranks then work on each prompt together.
    """
    blueprint, ranks = trained.blueprint, world.everyone
    options, device = blueprint.options, blueprint.placement.device
    if generates and blueprint.source.is_classifier:
        raise Refused(
            f"{trained.name} scores rows, and writes no replies. Use `longspan infer` or `longspan eval` on it."
        )
    if generates and options.is_tiled:
        check_generation(blueprint.skeleton)
    world.connect(ranks, device, pairwise=True)
    machine = survey(options, device, world.rank_info.local_ranks, world.nccl_bytes)
    skeleton = blueprint.compact_skeleton()
    weights = weigh(skeleton, blueprint.source.config, options, bool(machine.host), 1).weights
    dequantising = dequantising_bytes(skeleton)
    if machine.host and weights + dequantising > 0.9 * machine.usable and blueprint.options.can_offload_weights:
        notify("The weights do not fit the device, so they are offloaded (--offload_weights).")
        blueprint = blueprint.with_options(offload_weights=True)
        trained = replace(trained, blueprint=blueprint)
        offloaded = weigh(skeleton, blueprint.source.config, blueprint.options, True, 1)
        if offloaded.host > machine.host:
            raise Refused(
                "The weights do not fit the device, and cannot be offloaded: "
                f"each rank needs {offloaded.host / GIB:.1f} GiB of CPU memory and has {machine.host / GIB:.1f}. "
                "Use --quant_bits 4 or fewer ranks. To try anyway, set --host_memory higher than the real size."
            )
        weights = offloaded.weights
    grid = choose_grid("auto", ranks.size, sizes_of(blueprint.source.config).heads).grid
    budget = MemoryBudget(machine.usable - machine.process - weights - dequantising, machine.host, machine.disk)
    trained.check_base()
    source, placement, parallelism = blueprint.source, blueprint.placement, Parallelism(ranks, grid)
    model, _ = load_model(
        source, trained.options, placement, quiet=not world.leads, parallelism=parallelism, budget=budget, trains=False
    )
    if not generates:
        return Loaded(trained, model, None, ranks)
    trained.set_stop_tokens(lm := causal_lm(model))
    return Loaded(trained, model, blueprint.runner.decoder(lm), ranks)


@contextmanager
def session(trained: Trained, turn: int = 0) -> Iterator[None]:
    """Wrap any use of the model: seed the random generators, and add remedies to an out-of-memory error.

    Each `turn` gets a different seed. The caller's random state is restored afterwards.
    """
    blueprint, device = trained.blueprint, trained.blueprint.placement.device
    remedies = engine_remedies(blueprint.options, device)
    if device.type == "cuda" and blueprint.options.can_offload_weights and not blueprint.options.offload_weights:
        remedies.append("use --offload_weights true")
    remedies += smaller_weights(blueprint.options)
    seed = (blueprint.options.seed + turn * 1_000_003) % 2**64
    with explaining_out_of_memory(device, remedies), unfragmented(device), _seeded(device, seed):
        yield


@contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).default_generators[device.index].manual_seed(seed)
        yield
