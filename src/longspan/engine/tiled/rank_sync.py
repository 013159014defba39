"""How the calls of a prepared model are spread over ranks, and the check that the ranks are making the same call."""

import math
import sys
import zlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from longspan.engine.hf.structure import layers_of
from longspan.engine.schedule import Limit
from longspan.engine.settings import CallPlan, EngineConfig
from longspan.engine.tiled.stream import Stream
from longspan.parallel.fsdp_hooks import is_sharded, sharding_groups
from longspan.parallel.grid import Grid, GridChoice
from longspan.parallel.layout import Layout
from longspan.parallel.ranks import Ranks
from longspan.utils.errors import Refused


def weight_samples(model: nn.Module) -> Tensor:
    """Take one number from each parameter, which is enough to detect ranks with a different seed or checkpoint."""
    samples = [x.data[(-1,) * x.ndim].float() for x in model.parameters() if x.numel() and not is_sharded(x)]
    samples = samples or [torch.zeros((), device=next(model.parameters()).device)]
    places = dict.fromkeys(x.device for x in samples)  # some parameters may be offloaded to CPU memory
    return torch.cat([torch.stack([x for x in samples if x.device == place]).to(samples[0].device) for place in places])


@dataclass(frozen=True)
class Parallelism:
    ranks: Ranks = field(default_factory=Ranks)
    grid: Grid = field(default_factory=Grid)
    # Whether each call sums its loss and gradients over `ranks`. With False each rank keeps its own part, and the
    # caller sums once for many calls.
    sums: bool = True
    tensor: Ranks = field(default_factory=Ranks)  # the tensor-parallel ranks, which all see the same tokens
    # The fastest number of groups of heads for each workload that `overlap.py` has timed on these ranks.
    overlap_groups: dict[Hashable, int] = field(default_factory=dict, compare=False)

    @classmethod
    def for_training(cls, layout: Layout, grid: GridChoice | None) -> "Parallelism":
        """The setting for longspan's training loop, which sums gradients itself: once a step, over all ranks."""
        return cls(layout.sequence, grid.grid if grid else Grid(), sums=False, tensor=layout.tensor)

    @property
    def summing(self) -> Ranks:
        """The ranks over which a call sums its results."""
        return self.ranks if self.sums else Ranks()

    def agree(
        self,
        model: PreTrainedModel,
        tokens: Tensor,
        stream: Stream,
        divisor: float,
        config: EngineConfig,
        own: "Shared",
        digests: Sequence[int] = (),
    ) -> "Shared":
        """Check that all ranks are making the same call, and return the settings that they must share.

        Each rank passes its `own` settings, and those that need least memory win. Ranks with different rows or weights
        are refused, because they would give a wrong result or hang.
        """
        trains = [parameter.requires_grad and torch.is_grad_enabled() for parameter in model.parameters()]
        ids = tokens.new_empty(0, dtype=torch.long) if tokens.is_floating_point() else tokens.cpu()[stream.places]
        batch = [ids.long(), stream.positions.long(), stream.all_targets().flatten(), torch.tensor(stream.origins)]
        batch.append(torch.tensor(digests, dtype=torch.long, device="cpu"))  # of its images
        exact = {
            "batches. Pass the same whole batch to every rank of the group: sample by data-parallel rank, or with a "
            "Trainer call longspan.share_batches(trainer)": zlib.crc32(torch.cat(batch).numpy().tobytes()),
            "num_items_in_batch. Count the labels of the whole batch on each rank": divisor,
            "settings or trainable parameters. Prepare and call the model in the same way on each rank": (
                zlib.crc32(repr((config.tile_size, config.overlap_groups, self.grid, model.dtype, trains)).encode())
            ),
        }
        close = {
            "weights. Load the same checkpoint and set the same seed on each rank before adding adapters, or wrap the "
            "model in DDP": weight_samples(model),
            "inputs_embeds. Pass the same whole batch to every rank of the group": (
                tokens.detach()[:, -1].float() if tokens.is_floating_point() else tokens.new_zeros(1)
            ),
        }
        sums = torch.stack([x.sum().float() for sample in close.values() for x in (sample, sample.abs())]).tolist()
        compared = self.ranks.compare([*own, *exact.values(), *sums], model.device)
        settings, found = compared[: len(own)], compared[len(own) :]
        different = [len(set(values)) > 1 for values in found[: len(exact)]]
        totals, magnitudes = found[len(exact) :: 2], found[len(exact) + 1 :: 2]
        different += [max(x) - min(x) > 1e-4 * max(scale) for x, scale in zip(totals, magnitudes, strict=True)]
        for what, differs in zip([*exact, *close], different, strict=True):
            if differs:
                raise Refused(f"The ranks of the group have different {what}.")
        return Shared(*map(min, self.tensor.compare(list(map(min, settings)), model.device)))


class Shared(NamedTuple):
    """The settings of a plan that decide which collectives a call runs. All ranks take the lowest value of each."""

    tile_size: float
    keep_attention: float
    keep_layers: float
    holds_kv: float  # whether K/V stay on the device
    # These three decide the schedule. The first two are the plan's `Limit`, and infinite if it has none.
    room: float
    attention_cost: float
    may_keep_attention: float

    @classmethod
    def of(cls, plan: CallPlan, config: EngineConfig) -> "Shared":
        limit = (plan.limited and plan.limited.limit) or Limit(math.inf, math.inf)
        settings = plan.tile_size, plan.keep_attention, plan.keep_layers, not plan.stream_kv
        return cls(*settings, *limit, config.keep_attention is not False)

    def among_shards(self, model: PreTrainedModel) -> "Shared":
        """Agree on the schedule with the ranks that shard the weights. Their rows differ, but they rerun together."""
        schedule: tuple[float, ...] = self[-3:]
        for group in sharding_groups(layers_of(model)[-1]) if torch.is_grad_enabled() else ():
            schedule = tuple(map(min, Ranks(group).compare(schedule, model.device)))
        return Shared(*self[:-3], *schedule) if schedule[0] < math.inf else self

    def applied_to(self, config: EngineConfig) -> EngineConfig:
        """Return `config` with nothing left to choose that the ranks must share."""
        config = replace(config, tile_size=int(self.tile_size))
        if self.room == math.inf:
            keeps = bool(self.keep_attention)
            return replace(config, keep_inputs=sys.maxsize, keep_attention=keeps, keep_layers=self.keep_layers)
        return replace(
            config,
            keep_inputs=Limit(self.room, self.attention_cost),
            keep_attention=config.keep_attention if self.may_keep_attention else False,
            keep_layers=config.keep_layers or 0,
        )
