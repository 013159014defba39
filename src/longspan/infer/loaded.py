"""A trained model on its devices, with room for its cache."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

from peft import PeftModel
from transformers import PreTrainedModel

from longspan.devices import GIB
from longspan.engine.generation.cached_attention import CACHE_PAGE
from longspan.engine.generation.decoder import Decoder
from longspan.engine.hf.structure import sizes_of, text_config
from longspan.engine.offload import copy_stream
from longspan.engine.offload.disk import offload_folder
from longspan.engine.offload.store import TierLimits
from longspan.engine.planner.choose import MemoryBudget
from longspan.engine.planner.trace import TraceSpec, rough_footprint
from longspan.engine.prepare import engine_of, prepare
from longspan.engine.selfcheck.parity import check_generation
from longspan.engine.settings import CallPlan, tile_sizes
from longspan.engine.tiled.rank_sync import Parallelism
from longspan.errors import Refused
from longspan.infer.trained import Trained
from longspan.launch.world import World
from longspan.models.build import engine_config, move_ends
from longspan.models.rope import steady_length
from longspan.options.schema import SftOptions
from longspan.parallel.grid import choose_grid
from longspan.parallel.ranks import Ranks
from longspan.plan.machine import survey
from longspan.plan.weights import weigh


@dataclass(frozen=True)
class Loaded:
    trained: Trained
    model: Any  # with its adapter
    decoder: Decoder | None  # None for the stock engine
    ranks: Ranks  # which all get the same results

    @property
    def lm(self) -> PreTrainedModel:
        return self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model


def load(trained: Trained, world: World) -> Loaded:
    """All ranks share each prompt."""
    blueprint, ranks = trained.blueprint, world.everyone
    options, device = blueprint.options, blueprint.placement.device
    if options.engine == "tiled":
        check_generation(blueprint.skeleton)
    ranks.connect(device, pairwise=True)
    machine = survey(options, device, world.rank_info.local_ranks)
    weights = weigh(blueprint.skeleton, blueprint.source.config, options, bool(machine.host), 1).weights
    if machine.host and weights > 0.9 * machine.usable and options.engine == "tiled" and options.quant_bits != 8:
        warnings.warn("The weights do not fit the device, so they wait on the host (--offload_weights).", stacklevel=1)
        options = options.model_copy(update={"offload_weights": True})
        trained = replace(trained, blueprint=replace(blueprint, options=options))
        offloaded = weigh(blueprint.skeleton, blueprint.source.config, options, True, 1)
        if offloaded.host > machine.host:
            raise Refused(
                f"The weights do not fit the device, and on the host each rank needs {offloaded.host / GIB:.1f} GiB "
                f"for them and has {machine.host / GIB:.1f}. "
                "Use --quant_bits 4 or fewer ranks, or overstate --host_memory."
            )
        weights = offloaded.weights
    lm = trained.load_base(quiet=not world.leads)
    model = trained.adapt(lm.requires_grad_(False)).requires_grad_(False)
    move_ends(lm, device)
    if options.engine == "stock":
        return Loaded(trained, model, None, ranks)

    engine = engine_of(prepare(model, attn_impl=options.attn_impl, **vars(engine_config(options))))
    engine.budget = MemoryBudget(machine.usable - machine.process - weights, machine.host, machine.disk)
    engine.parallelism = Parallelism(ranks, choose_grid("auto", ranks.size, sizes_of(lm.config).heads).grid)
    copies, plan = copy_stream.copier_for(device), _plan(lm, options, engine.budget, ranks.size)
    decoder = Decoder(lm, plan, copies, ranks, engine.offloaded_layers(lm, copies), steady_length(text_config(lm)))
    return Loaded(trained, model, decoder, ranks)


def _plan(model: PreTrainedModel, options: SftOptions, budget: MemoryBudget, ranks: int) -> CallPlan:
    """The largest tile that takes half the room at most. The cache's pages get the rest, and then the next tier."""
    sizes, config, device_type = sizes_of(model.config), text_config(model), model.device.type
    page = CACHE_PAGE * 2 * sizes.kv_heads * sizes.head * model.dtype.itemsize

    def working(tile: int) -> float:
        visiting = 5 * (ranks - 1) * tile * sizes.heads * sizes.head * 4  # the other ranks' queries, and their results
        return tile * rough_footprint(TraceSpec(model, device_type), tile).graph / 4 + visiting

    tiles = tile_sizes(model, device_type) if options.tile_size == "auto" else [options.tile_size]
    tile = next((each for each in tiles if working(each) <= budget.device / 2), tiles[-1])
    left = max(0, budget.device - working(tile) - (config.num_hidden_layers + 5) * page)  # open pages, and moving ones
    on_device = {"none": math.inf, "disk": 0, "cpu": 0 if budget.host else left}.get(options.offload, left)
    limits = TierLimits(on_device, 0 if options.offload == "disk" else budget.host, offload_folder(options.offload_dir))
    return CallPlan(tile, False, limits=limits, attn_impl=options.attn_impl)
