"""One call of the engine: plan its memory, cut its tokens into tiles, and run the stages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import nn
from transformers import PreTrainedModel

from longspan.batch.row import IGNORE
from longspan.engine.fused.checking import is_on
from longspan.engine.fused.experts_check import choose_experts
from longspan.engine.fused.fla_check import choose_fla
from longspan.engine.fused.liger_check import choose_liger
from longspan.engine.fused.sparse_check import ChosenSparseKernel, choose_sparse
from longspan.engine.hf.structure import is_classifier, layers_of, text_config
from longspan.engine.hf.support import check_model
from longspan.engine.offload import copy_stream
from longspan.engine.offload.disk import check_space
from longspan.engine.offload.store import Store
from longspan.engine.offload.weights import WeightPrefetcher, offload_layers
from longspan.engine.planner.bound import within_checkpointing
from longspan.engine.planner.choose import Planner
from longspan.engine.planner.footprint import TraceSpec
from longspan.engine.planner.memory import MemoryBudget
from longspan.engine.planner.tower import VisualSizes
from longspan.engine.settings import CallPlan, EngineConfig, loss_chunk_size
from longspan.engine.tiled.context import CallContext, Handoff
from longspan.engine.tiled.heads import Head, HiddenStates, Output
from longspan.engine.tiled.overlap import choose_groups
from longspan.engine.tiled.progress import ProgressTracker
from longspan.engine.tiled.rank_sync import Parallelism, Shared
from longspan.engine.tiled.replay import Autocast
from longspan.engine.tiled.stages import run_stages
from longspan.engine.tiled.stream import Stream, cut_tiles, slice_numbers
from longspan.engine.token_batch import TokenBatch
from longspan.engine.vision.features import Features
from longspan.engine.vision.layout import VisualLayout
from longspan.engine.vision.whole import with_whole_images
from longspan.parallel.fsdp_hooks import is_fsdp_managed
from longspan.utils.devices import upload
from longspan.utils.errors import Refused

Progress = Callable[[float], None]  # called with the fraction (0 to 1) of the forward and backward pass that is done


@dataclass
class Engine:
    """Runs the calls of a prepared model. It holds settings but no per-call state, and never changes once built."""

    config: EngineConfig = field(default_factory=EngineConfig)
    attn_impl: str = "auto"
    parallelism: Parallelism = field(default_factory=Parallelism)
    budget: MemoryBudget | None = None  # None uses whatever memory is free at each call
    planner: Planner = field(default_factory=Planner)
    share_prefix: bool = True  # whether a prefix that rows share is computed only once

    def run(self, model: PreTrainedModel, batch: TokenBatch, head: Head, on_progress: Progress | None = None) -> Output:
        """Compute `head` on `batch`. Call this only from inside the model's `forward`, as `prepare.run` does."""
        config, device, copier = text_config(model), model.device, copy_stream.copier_for(model.device)
        # Only here is the device known: between calls, FSDP2 may keep all weights in CPU memory.
        batch = batch._replace(tokens=upload(batch.tokens, device))
        stream, ranks = batch.stream, self.parallelism.ranks
        check_model(model, self.config.offload_weights)
        if head.needs_vocabulary and is_classifier(model):
            raise Refused(f"{type(model).__name__} is a classifier, and predicts no tokens. Use a language model.")
        _check_labels(stream, config.vocab_size)
        offloaded = self.offloaded_layers(model, copier)
        budget = self.budget or self.planner.free_budget(model, self.config, copier.has_host)
        reserved = head.reserved_bytes(model)
        budget = budget._replace(device=budget.device - reserved, spare=max(budget.spare - reserved, 0))
        layout, moved = _layout(model, batch), None  # `moved` is set if gaps are put into the stream
        plan = self._plan(model, budget, batch, head, layout)
        if layout and layout.both_ways:
            stream, size, moved = with_whole_images(stream, layout.both_ways, plan.tile_size, ranks.size)
            plan, layout = replace(plan, tile_size=size), _layout(model, batch._replace(stream=stream))
        if layout:
            last = layout.last_position if layout.positions.ndim > 1 else stream.last_position
            stream = replace(stream, images=layout.both_ways, last_position=last)
        context = CallContext(
            model=model,
            device=device,
            depths=range(config.num_hidden_layers),
            tiles=cut_tiles(stream, plan.tile_size, device, self.parallelism.grid, ranks.rank),
            plan=plan,
            loss_chunk=loss_chunk_size(model, device.type),
            parallelism=self.parallelism,
            autocast=Autocast(device),
            target_count=len(stream.all_targets()),
            balance_batches=stream.batches,
            sparse_kernel=ChosenSparseKernel(config, self.attn_impl),
            holed_length=stream.holed_length,
        )
        handoff = Handoff(
            store=Store(plan.limits, copier),
            prefetcher=WeightPrefetcher(offloaded, copier),
            progress=ProgressTracker(
                config, context.tiles, torch.is_grad_enabled(), on_progress, context.schedule.extra_passes
            ),
        )
        if layout:
            handoff.features = _features(context, layout, handoff.store)
        with ranks.per_rank_rng(device):
            output = run_stages(context, handoff, head, batch.tokens, stream.last_position)
        return head.at(output, moved) if moved is not None and isinstance(head, HiddenStates) else output

    def spec(self, model: PreTrainedModel) -> TraceSpec:
        accumulates = any(x.grad is not None for x in model.parameters())
        autocast = Autocast(model.device)
        dtype = autocast.dtype if autocast.enabled else model.dtype
        return TraceSpec(
            model,
            model.device.type,
            self.parallelism.grid,
            self.attn_impl,
            accumulates=accumulates,
            tensor=self.parallelism.tensor.size,
            is_divided=self.parallelism.tensor.size > 1 or is_fsdp_managed(layers_of(model)[0]),
            liger=choose_liger(self.config.use_liger_kernel, model.config, model.device, model.dtype).is_on,
            fla=is_on(choose_fla(model, model.device, dtype, self.parallelism.grid.size)),
            sparse=is_on(choose_sparse(text_config(model), self.attn_impl, model.device, dtype)),
            experts=is_on(choose_experts(model, model.device, model.dtype)),
        )

    def offloaded_layers(self, model: PreTrainedModel, copies: copy_stream.Copier) -> Sequence[nn.Module]:
        """Move the layers' frozen weights to CPU memory if `offload_weights` asks for it, and return those layers."""
        layers = list(layers_of(model)) if self.config.offload_weights and copies.has_host else []
        offload_layers(layers, copies)
        return layers

    def _plan(
        self, model: PreTrainedModel, budget: MemoryBudget, batch: TokenBatch, head: Head, layout: VisualLayout | None
    ) -> CallPlan:
        (tokens, stream, _), whole = batch, self.spec(model)
        if layout:
            whole = whole._replace(visuals=VisualSizes.of(layout.visuals, float((layout.sources >= 0).float().mean())))
        spec = whole if head.is_scalar else whole.without_loss()
        config = self.config if self.budget else within_checkpointing(spec, len(stream), self.config)
        choice = self.planner.choose(spec, len(stream), config, budget)
        agreed = own = Shared.of(choice.plan, config)
        if self.parallelism.ranks.size * self.parallelism.tensor.size > 1:
            digests = [visual.digest for visual in layout.visuals] if layout else []
            agreed = self.parallelism.agree(model, tokens, stream, float(head.divisor), config, own, digests)
        if (agreed := agreed.among_shards(model)) != own:
            choice = self.planner.choose(spec, len(stream), agreed.applied_to(config), budget)
        if folder := choice.plan.limits.folder:
            check_space(folder, choice.memory.disk)
        # With streamed K/V, each group of heads would fetch them again.
        size, groups = choice.plan.tile_size, config.overlap_groups or (None if agreed.holds_kv else 1)
        groups = groups or choose_groups(model, self.attn_impl, self.parallelism, stream, size)
        return replace(choice.plan, liger=whole.liger, fla=spec.fla, experts=spec.experts, overlap_groups=groups)


def _layout(model: PreTrainedModel, batch: TokenBatch) -> VisualLayout | None:
    if not batch.visual_rows:
        return None
    if any(hasattr(x, "ds_id") for x in model.parameters()):
        raise Refused("The tiled engine cannot run images under DeepSpeed's ZeRO-3. Use ZeRO-2, or FSDP2.")
    rows = zip(batch.visual_rows, batch.stream.numbers_of_rows(), strict=True)
    return VisualLayout.of(model, list(rows), batch.stream.positions)


def _features(context: CallContext, layout: VisualLayout, store: Store) -> Features:
    ranks, grid = context.parallelism.ranks, context.parallelism.grid
    slices = [[slice_numbers(x.start, x.stop, grid, rank) for rank in range(ranks.size)] for x in context.tiles]
    return Features(context.model, layout.filled(context.tiles[-1].stop), slices, ranks, store, context.device)


def _check_labels(stream: Stream, vocabulary: int) -> None:
    labels = stream.targets[stream.targets != IGNORE]
    if ((labels < 0) | (labels >= vocabulary)).any():
        raise Refused(f"labels must be {IGNORE} or token ids below {vocabulary}.")
