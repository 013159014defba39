"""Time estimates for a call of the model, a step and a run, calculated from traced counts and assumed speeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from longspan.attention.sparse import is_gathered
from longspan.attention.sparse_fused import block_sizes
from longspan.dataset.batches import Steps
from longspan.dataset.load import Data
from longspan.dataset.sharing.saving import shares
from longspan.engine.hf.indexer import is_indexed, key_budget
from longspan.engine.hf.structure import Sizes, sizes_of
from longspan.engine.planner.choose import PlanChoice
from longspan.engine.planner.meter import Work
from longspan.engine.planner.stand_ins import indexer_heads
from longspan.sizing.estimate import Estimator
from longspan.sizing.rates import Rates, rates_of

_RECOMPUTED = 0.25  # roughly the share of a layer's work that goes into recomputing its forward pass
_GATHER_PASSES = 17  # memory passes over the K/V that sparse attention gathers, forward and backward together
_HOST_UPDATE = 1e9  # parameters that an offloaded optimizer updates per second
_SAMPLED_STEPS = 64


class Timing(NamedTuple):
    seconds: float
    sent: float  # bytes that a rank sends to the others


def fused_sparse_work(sizes: Sizes, width: int, keys: float, budget: int, run: int) -> Work:
    """Return the fused kernels' work for a query that selects `budget` of `keys` keys, `run` neighbours at a time.

    Queries are assumed to select independently, which is the worst case. A number takes `width` bytes.
    """
    block_of_queries, block_of_keys = block_sizes(sizes.heads // sizes.kv_heads)
    unselected = max(1 - budget / keys, 0)
    keys_met = keys * (1 - unselected**block_of_queries)  # by the query's block
    blocks_met = keys / block_of_keys * (1 - unselected ** (block_of_keys / run))  # that list the query
    # The forward pass takes 2 products and dQ takes 3, and each reads K and V. dK and dV take 4, and read Q and dO.
    flops = 2 * sizes.heads * sizes.head * (5 * keys_met + 4 * blocks_met * block_of_keys)
    read = 2 * sizes.head * (2 * sizes.kv_heads * keys_met / block_of_queries + sizes.heads * blocks_met)
    return Work(flops, read * width)


@dataclass(frozen=True)
class Clock:
    """Estimates time under the settings in `choice`, which were chosen for a call of `planned` tokens."""

    estimator: Estimator
    choice: PlanChoice
    planned: int

    @cached_property
    def rates(self) -> Rates:
        return rates_of(self.estimator)

    def call(self, tokens: float, length: float | None = None) -> Timing:
        """Estimate one call on `tokens` tokens, in documents of `length` tokens (by default, a batch of equal rows)."""
        options, rates, (plan, _, each) = self.estimator.blueprint.options, self.rates, self.choice
        layers = self.estimator.blueprint.source.text.num_hidden_layers
        own = tokens / options.sequence_parallel_size
        length = length or tokens / options.per_device_train_batch_size
        kept = min(layers, plan.keep_layers * self.planned / tokens)
        attention = self._attention(length) * (1 if plan.keep_attention else 4.5 / 3.5)
        work = (each.layer * (layers - kept * _RECOMPUTED) + each.ends + attention * layers) * own
        # A short call launches as many kernels as a whole tile does.
        launches = work.launches * max(min(plan.tile_size, self.planned / options.sequence_parallel_size) / own, 1)
        busy = max(self._seconds(work), launches / rates.launches, self._copying(tokens, length))
        # Tensor parallelism does 6 all-reduces per layer: 3 for attention and 3 for the MLP. Each all-reduce sends
        # 2 * (1 - 1 / tp_size) times the size of the hidden states.
        sent = own * layers * (each.sent + 12 * each.hidden * (1 - 1 / options.tp_size)) + self.estimator.weights.moved
        return Timing(busy + sent / rates.peer, sent)

    @cached_property
    def update(self) -> float:
        """Seconds that each step takes after its calls, to sum the gradients and to run an offloaded optimizer."""
        options, weights = self.estimator.blueprint.options, self.estimator.weights
        replicas = self.estimator.ranks // options.tp_size
        summed = 2 * weights.gradients * (1 - 1 / replicas) if options.shard == "none" else 0
        return summed / self.rates.peer + self._offloaded_parameters * (8 / self.rates.host + 1 / _HOST_UPDATE)

    def run(self, data: Data, steps: Steps, computed_share: float) -> float:
        """Estimate the seconds for all `steps`, from the real rows in a sample of up to 64 steps."""
        options, sizes = self.estimator.blueprint.options, data.train.tokens(shares(self.estimator.blueprint.options))
        documents = data.documents.lengths.astype(np.float64)
        lengths = np.full(len(sizes), (documents**2).sum() / documents.sum()) if options.packing else data.train.lengths
        sampled = range(0, min(steps.total, steps.per_epoch), math.ceil(steps.per_epoch / _SAMPLED_STEPS))
        times = [self._step(sizes[rows], lengths[rows]) for rows in map(steps.numbers, sampled)]
        return steps.total * (computed_share * float(np.mean(times)) + self.update)

    def assumptions(self) -> str:
        rates, memory = self.rates, self.choice.memory
        said = [f"{rates.flops / 1e12:.3g} TFLOP/s ({rates.source})", "the loss is computed on every token"]
        for is_used, rate, text in (
            (rates.memory < math.inf, rates.memory, "of device memory bandwidth"),
            (
                memory.host or self.estimator.weights.frozen_on_host,
                rates.host,
                "to the host, overlapped with computation",
            ),
            (memory.disk, rates.disk, "to the disk, overlapped with computation"),
            (self.estimator.ranks > 1, rates.peer, "between ranks"),
        ):
            if is_used:
                said.append(f"{rate / 1e9:,.0f} GB/s {text}")
        return "; ".join(said)

    def _step(self, sizes: np.ndarray, lengths: np.ndarray) -> float:
        """Estimate one step's seconds. As in training, the longest rows go out first, and the slowest group decides."""
        hands: list[list[int]] = [[] for _ in range(self.estimator.data_groups)]
        loads = np.zeros(len(hands))
        for row in np.argsort(-sizes):
            hands[group := int(loads.argmin())].append(row)
            loads[group] += sizes[row]

        def seconds(hand: Sequence[int]) -> float:
            size = self.estimator.blueprint.options.per_device_train_batch_size
            batches = (list(hand[start : start + size]) for start in range(0, len(hand), size))
            return sum(self.call(sizes[x].sum(), np.average(lengths[x], weights=sizes[x])).seconds for x in batches)

        return max(map(seconds, hands))

    def _seconds(self, work: Work) -> float:
        return work.flops / self.rates.flops + work.moved / self.rates.memory

    def _attention(self, length: float) -> Work:
        """Return attention's average work per token and layer. The backward pass counts as 2.5 forward passes."""
        config, ranks = self.estimator.blueprint.source.text, self.estimator.blueprint.options.tp_size
        heads, kv_heads, head, _ = sizes_of(config)
        window = min(getattr(config, "sliding_window", None) or length, length / 2)
        chunk = min(getattr(config, "attention_chunk_size", None) or length, length) / 2
        seen = {"sliding_attention": window, "chunked_attention": chunk, "linear_attention": 0}
        seen |= dict.fromkeys(("conv", "mlp", "moe"), 0)
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
        by_layer = [seen.get(kind, length / 2) for kind in kinds]
        keys, attending = sum(by_layer) / len(kinds), sum(map(bool, by_layer)) / len(kinds)
        if not is_indexed(config):
            return Work(3.5 * 4 * keys * heads * head / ranks)
        budget, width = key_budget(config), self.estimator.blueprint.placement.dtype.itemsize
        scores = indexer_heads(config) * keys
        indexing = Work(2 * scores * 128, 16 * scores)  # the indexer has about 128 channels per head, and fp32 scores
        if self.estimator.spec.sparse:
            run = getattr(config, "indexer_compress_ratio", None) or 1
            return indexing + fused_sparse_work(sizes_of(config), width, length / 2, budget, run) * attending
        if is_gathered(int(length / 2), heads, budget, kv_heads):
            moved = _GATHER_PASSES * attending * budget * 2 * kv_heads * head * width
            return indexing + Work(3.5 * 4 * attending * budget * heads * head, moved)
        return indexing + Work(3.5 * 4 * keys * heads * head, _GATHER_PASSES * 4 * keys * heads)

    def _copying(self, tokens: float, length: float) -> float:
        """Return the seconds spent on copies to and from the host and the disk, which overlap with computation."""
        (plan, memory, each), blueprint = self.choice, self.estimator.blueprint
        ranks, layers = blueprint.options.sequence_parallel_size, blueprint.source.text.num_hidden_layers
        # Copies per layer: 4 of its input (out once, back three times), 2 of the gradient and 2 of attention's outputs.
        moved = tokens / ranks * layers * (6 * each.hidden + (2 * each.attention if plan.keep_attention else 0))
        if plan.stream_kv:
            pairs = tokens / (plan.tile_size * ranks) * length / 2  # each tile reads the K/V of every earlier token
            moved += layers * pairs * ((2 if plan.keep_attention else 3) * each.kv + 2 * each.kv_gradients)
        stored = (memory.stored + memory.host + memory.disk) or 1
        to_host = moved * memory.host / stored + 2 * self.estimator.weights.frozen_on_host
        return to_host / self.rates.host + moved * memory.disk / stored / self.rates.disk

    @property
    def _offloaded_parameters(self) -> float:
        """How many parameters this rank's offloaded optimizer updates on the CPU."""
        options = self.estimator.blueprint.options
        if not (options.offload_optimizer and self.estimator.machine.host):
            return 0
        trained = sum(x.numel() for x in self.estimator.spec.model.parameters() if x.requires_grad)
        return trained / (1 if options.shard == "none" else self.estimator.ranks // options.tp_size)
