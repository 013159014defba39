"""Plan generation: the prompt's tile size, and where the KV cache goes. With no backward pass, a formula will do."""

from transformers import PreTrainedModel

from longspan.engine.fused.checking import is_on
from longspan.engine.fused.experts_check import choose_experts
from longspan.engine.fused.fla_check import choose_fla
from longspan.engine.generation.cached_attention import CACHE_PAGE
from longspan.engine.hf.structure import sizes_of, text_config
from longspan.engine.offload.disk import offload_folder
from longspan.engine.offload.tiers import tier_limits
from longspan.engine.planner.bound import rough_footprint
from longspan.engine.planner.footprint import TraceSpec
from longspan.engine.planner.memory import MemoryBudget
from longspan.engine.settings import CallPlan, EngineConfig, tile_sizes


def plan_generation(
    model: PreTrainedModel, config: EngineConfig, attn_impl: str, budget: MemoryBudget, ranks: int
) -> CallPlan:
    """Choose the largest tile that needs at most half of the device's budget.

    The KV cache gets the remaining memory, and spills to CPU memory or disk beyond that.
    """
    sizes, device_type = sizes_of(model.config), model.device.type

    def working(tile: int) -> float:
        visiting = 5 * (ranks - 1) * tile * sizes.heads * sizes.head * 4  # the other ranks' queries, and their results
        return tile * rough_footprint(TraceSpec(model, device_type), tile).graph / 4 + visiting

    tiles = [config.tile_size] if config.tile_size else tile_sizes(model, device_type)
    tile = next((each for each in tiles if working(each) <= budget.device / 2), tiles[-1])
    page = CACHE_PAGE * 2 * sizes.kv_heads * sizes.head * model.dtype.itemsize
    # Each layer's last page, and the pages that are being copied.
    pages_in_use = text_config(model).num_hidden_layers + 5
    limits = tier_limits(config.offload, budget.device - working(tile) - pages_in_use * page, budget.host)
    limits = limits._replace(folder=offload_folder(config.offload_dir))
    fla, experts = (is_on(choose(model, model.device, model.dtype)) for choose in (choose_fla, choose_experts))
    return CallPlan(tile, keep_attention=False, limits=limits, attn_impl=attn_impl, fla=fla, experts=experts)
