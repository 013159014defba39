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
from longspan.engine.hf.structure import Sizes, keys_seen, sizes_of
from longspan.engine.planner.memory import PlanChoice
from longspan.engine.planner.meter import Work
from longspan.engine.planner.stand_ins import indexer_heads
from longspan.engine.schedule import Schedule
from longspan.sizing.estimate import Estimator
from longspan.sizing.rates import Rates, rates_of

_ATTENTION_PASSES = 3.5  # attention's forward and backward pass, counted in forward passes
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
        work = self._work(self._schedule, length, min(layers, plan.keep_layers * self.planned / tokens)) * own
        # A short call launches as many kernels as a whole tile does.
        launches = work.launches * max(min(plan.tile_size, self.planned / options.sequence_parallel_size) / own, 1)
        busy = max(self._seconds(work), launches / rates.launches, self._copying(tokens, length))
        # Tensor parallelism does 6 all-reduces per layer: 3 for attention and 3 for the MLP. Each all-reduce sends
        # 2 * (1 - 1 / tp_size) times the size of the hidden states.
        sent = own * layers * (each.sent + 12 * each.hidden * (1 - 1 / options.tp_size)) + self.estimator.weights.moved
        return Timing(busy + sent / rates.peer, sent)

    @cached_property
    def arithmetic(self) -> float:
        """The planned call's FLOPs, over those with unlimited memory, where nothing is recomputed."""
        layers = len(self._schedule.layers)
        length = self.planned / self.estimator.blueprint.options.per_device_train_batch_size
        least = self._work(Schedule.unlimited(layers, keep_attention=True), length, layers).flops
        return self._work(self._schedule, length, self.choice.plan.keep_layers).flops / least if least else 1

    def written(self, tokens: float) -> float:
        """Estimate the bytes that one rank writes to disk in a call on `tokens` tokens."""
        memory = self.choice.memory
        in_memory = memory.stored + memory.host
        on_disk = 1 - in_memory / ((in_memory + memory.disk) * tokens / self.planned) if memory.disk else 0
        # Streamed K/V have the first claim on CPU memory, so they reach the disk only if there is none.
        length = 0 if memory.host else tokens / self.estimator.blueprint.options.per_device_train_batch_size
        return max(on_disk, 0) * self._traffic(tokens, length)[0]

    def written_in_run(self, data: Data, steps: Steps, computed_share: float) -> float:
        """Estimate the bytes that all ranks write to disk in all `steps`."""
        options = self.estimator.blueprint.options
        batch, sizes = options.per_device_train_batch_size, data.train.tokens(shares(options))
        sampled = np.quantile(sizes, (np.arange(_SAMPLED_STEPS) + 0.5) / _SAMPLED_STEPS)
        calls = steps.epoch(steps.total) * len(sizes) / batch * computed_share
        return options.ranks_per_row * calls * float(np.mean([self.written(batch * x) for x in sampled]))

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

    @cached_property
    def _schedule(self) -> Schedule:
        return self.choice.plan.schedule(self.estimator.blueprint.source.text.num_hidden_layers)

    def _work(self, schedule: Schedule, length: float, kept: float) -> Work:
        """Return the work for one token, when `kept` layers keep their graphs and are not recomputed."""
        estimator, (plan, _, each), layers = self.estimator, self.choice, len(schedule.layers)
        seen = keys_seen(estimator.blueprint.source.text, length)
        again = sum(keys * schedule.attention_counts[depth] for depth, keys in enumerate(seen)) / (sum(seen) or 1)
        work = each.layer * (layers - kept) + each.forward * schedule.rerun_counts.total() + each.ends
        if kept:
            own = math.ceil(self.planned / estimator.spec.grid.size)
            work += estimator.planner.graphs(estimator.spec, plan.tile_size, own).layer * kept
        return work + self._attention(length) * layers * (1 + again / _ATTENTION_PASSES)

    def _seconds(self, work: Work) -> float:
        return work.flops / self.rates.flops + work.moved / self.rates.memory

    def _attention(self, length: float) -> Work:
        """Return attention's average work per token and layer. The backward pass counts as 2.5 forward passes."""
        config, ranks = self.estimator.blueprint.source.text, self.estimator.blueprint.options.tp_size
        heads, kv_heads, head, _ = sizes_of(config)
        by_layer = keys_seen(config, length)
        keys, attending = sum(by_layer) / len(by_layer), sum(map(bool, by_layer)) / len(by_layer)
        if not is_indexed(config):
            return Work(_ATTENTION_PASSES * 4 * keys * heads * head / ranks)
        budget, width = key_budget(config), self.estimator.blueprint.placement.dtype.itemsize
        scores = indexer_heads(config) * keys
        indexing = Work(2 * scores * 128, 16 * scores)  # the indexer has about 128 channels per head, and fp32 scores
        if self.estimator.spec.sparse:
            run = getattr(config, "indexer_compress_ratio", None) or 1
            return indexing + fused_sparse_work(sizes_of(config), width, length / 2, budget, run) * attending
        if is_gathered(int(length / 2), heads, budget, kv_heads):
            moved = _GATHER_PASSES * attending * budget * 2 * kv_heads * head * width
            return indexing + Work(_ATTENTION_PASSES * 4 * attending * budget * heads * head, moved)
        return indexing + Work(_ATTENTION_PASSES * 4 * keys * heads * head, _GATHER_PASSES * 4 * keys * heads)

    def _copying(self, tokens: float, length: float) -> float:
        """Return the seconds spent on copies to and from the host and the disk, which overlap with computation."""
        memory, moved = self.choice.memory, sum(self._traffic(tokens, length))
        stored = (memory.stored + memory.host + memory.disk) or 1
        weights = (2 + self._schedule.extra_passes) * self.estimator.weights.frozen_on_host
        to_host = moved * memory.host / stored + weights
        return to_host / self.rates.host + moved * memory.disk / stored / self.rates.disk

    def _traffic(self, tokens: float, length: float) -> tuple[float, float]:
        """Return the bytes that one rank's call puts into the store, and the bytes that it reads from there."""
        (plan, _, each), schedule = self.choice, self._schedule
        ranks, layers = self.estimator.blueprint.options.sequence_parallel_size, len(schedule.layers)
        # A layer's input is written once and read three times. Its gradient and its reruns' inputs go each way once.
        kept = len(set().union(*(x.keeps_attention for x in (schedule.forward, *schedule.reruns.values()))))
        made_again = sum(len(x.layers) for x in schedule.reruns.values())
        each_way = (2 * layers + 1 + made_again) * each.hidden + kept * each.attention  # the head has an input too
        written, read = tokens / ranks * each_way, tokens / ranks * (each_way + 2 * layers * each.hidden)
        if plan.stream_kv:
            pairs = tokens / (plan.tile_size * ranks) * length / 2  # each tile reads the K/V of every earlier token
            written += layers * pairs * each.kv_gradients
            read += pairs * ((2 * layers + schedule.attention_counts.total()) * each.kv + layers * each.kv_gradients)
        return written, read

    @property
    def _offloaded_parameters(self) -> float:
        """How many parameters this rank's offloaded optimizer updates on the CPU."""
        options = self.estimator.blueprint.options
        if not (options.offload_optimizer and self.estimator.machine.host):
            return 0
        trained = sum(x.numel() for x in self.estimator.spec.model.parameters() if x.requires_grad)
        return trained / (1 if options.shard == "none" else self.estimator.ranks // options.tp_size)
