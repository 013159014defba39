"""Computes the summed log-probabilities of rows, without gradients, on all ranks together."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from longspan.batch.row import IGNORE, Row
from longspan.dataset.sharing.calls import Call, SharingRules, plan_calls
from longspan.dataset.visuals.vision import read_ahead
from longspan.engine.tiled.heads import Logprobs
from longspan.launch.world import World
from longspan.models.runner import choose_runner
from longspan.options.schema import WorkloadOptions
from longspan.parallel.layout import Layout

KEY_BYTES = 16
_IDLE_CALL = Call([Row(np.zeros(1, np.int32), np.full(1, IGNORE, np.int32), "")], 1)


def row_key(row: Row) -> bytes:
    """Return a hash of the row's tokens and labels."""
    return hashlib.sha256(row.keys.tobytes() + row.labels.tobytes()).digest()[:KEY_BYTES]


def own_calls(hands: Sequence[Sequence[Call]], layout: Layout, is_sharded: bool) -> list[Call]:
    """Return the calls of this rank's data-parallel group.

    Sharded weights are gathered by all groups together, so dummy calls are then added until all have equally many.
    Workers start to decode the calls' images.
    """
    calls = list(hands[layout.data_rank])
    read_ahead([call.rows for call in calls], layout.sequence.size, layout.sequence.rank)
    return calls + [_IDLE_CALL] * (max(map(len, hands)) - len(calls)) if is_sharded else calls


@dataclass(frozen=True)
class Scorer:
    model: nn.Module
    options: WorkloadOptions
    world: World
    layout: Layout
    sharing: SharingRules | None

    @torch.no_grad()
    def __call__(self, rows: Sequence[Row], report: Callable[[float], None] = lambda _: None) -> dict[bytes, float]:
        """Return the summed log-probability of each sequence in `rows`, by `row_key`.

        Every rank must call this. `report` is called with the share of the work that is done.
        """
        options, rules = self.options, self.sharing and replace(self.sharing, keeps_batches=False)
        hands = plan_calls(rows, options.per_device_train_batch_size, self.layout.data_size, rules)
        calls, found, done = own_calls(hands, self.layout, options.shard != "none"), dict[bytes, float](), 0

        def advance(share: float) -> None:
            self.world.heartbeat.beat()
            report((done + share) / len(calls))

        for call in calls:
            documents = call.documents
            logprobs = choose_runner(options).run(self.model, documents, Logprobs(), call.batches, advance).value
            sums = torch.stack([x.sum(dtype=torch.float64) for x in logprobs.split([x.trained for x in documents])])
            found.update(zip(map(row_key, documents), sums.tolist(), strict=True))
            done += 1
        # Tensor-parallel ranks may differ in their last bits, so every rank takes the values of the same rank.
        return {key: value for each in self.world.everyone.gather(found) for key, value in each.items()}
