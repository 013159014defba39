"""One call of a prepared model with labels: read its arguments, then run the stages in order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from longspan.attention.kernel import sum_dtype
from longspan.deprecated.aliases import keep_old_names, warn_deprecated
from longspan.devices import upload
from longspan.engine.arguments import check_others, flat_tokens
from longspan.engine.fused.liger_check import choose_liger
from longspan.engine.hf.structure import layers_of, text_config
from longspan.engine.hf.support import check_model
from longspan.engine.offload import copy_stream
from longspan.engine.offload.disk import check_space
from longspan.engine.offload.store import Store
from longspan.engine.offload.weights import WeightPrefetcher, offload_layers
from longspan.engine.planner.choose import MemoryBudget, Planner
from longspan.engine.planner.trace import TraceSpec
from longspan.engine.settings import CallPlan, EngineConfig, loss_chunk_size
from longspan.engine.shared_prefix import with_prefixes_shared
from longspan.engine.tiled.context import Callbacks, CallContext, Handoff
from longspan.engine.tiled.moe_aux_loss import MoeAuxLoss
from longspan.engine.tiled.progress import ProgressTracker
from longspan.engine.tiled.rank_sync import Parallelism
from longspan.engine.tiled.replay import Autocast
from longspan.engine.tiled.stages import run_stages
from longspan.engine.tiled.stream import Stream, cut_tiles, make_stream, targets_of
from longspan.errors import Refused
from longspan.labels import IGNORE
from longspan.parallel.fsdp_hooks import is_fsdp_managed


class CallResult(NamedTuple):
    loss: Tensor
    correct: Tensor  # labelled tokens that were the model's first guess
    balance: Tensor | None  # the experts' balance loss, which `loss` includes times its coefficient


@dataclass
class Engine:
    """How a prepared model runs its calls. It holds no state of any call, and is not changed once it is built."""

    config: EngineConfig = field(default_factory=EngineConfig)
    attn_impl: str = "auto"
    parallelism: Parallelism = field(default_factory=Parallelism)
    budget: MemoryBudget | None = None  # None: what is free at each call
    planner: Planner = field(default_factory=Planner)
    # Deprecated: a call takes `callbacks`.
    on_progress: Callable[[float], None] | None = None
    on_losses: Callable[[Tensor, Tensor], None] | None = None
    share_prefix: bool = True  # whether it looks for rows that begin alike

    def loss(
        self,
        model: PreTrainedModel,
        labels: Tensor,
        shift_labels: Tensor | None = None,
        input_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        output_router_logits: bool | None = None,
        balance_weight: float = 1.0,
        callbacks: Callbacks | None = None,
        stream: Stream | None = None,
        **others: Any,
    ) -> CallResult:
        """Takes the stock arguments. `balance_weight` multiplies the coefficient of the experts' balance loss.

        A caller that has made the `stream` of `input_ids` passes it, and the labels are then not read.
        """
        check_model(model, self.config.offload_weights)
        config, device, ranks = text_config(model), model.device, self.parallelism.ranks
        check_others(model, others, position_ids)
        callbacks = callbacks or self._deprecated_callbacks()
        if output_router_logits is None:
            output_router_logits = getattr(config, "output_router_logits", False)

        targets = targets_of(labels) if shift_labels is None else shift_labels
        tokens = flat_tokens(input_ids, inputs_embeds, targets, device)
        if stream is None:
            stream = make_stream(targets, attention_mask, position_ids)
            if self.share_prefix and not tokens.is_floating_point():
                stream = with_prefixes_shared(stream, tokens)
        del targets  # which may be many times as large as the stream
        labelled = _count_labels(stream, config.vocab_size)
        divisor = torch.as_tensor(labelled if num_items_in_batch is None else num_items_in_batch).reshape(())
        divisor = upload(divisor, device).to(sum_dtype(model.dtype))

        copier = copy_stream.copier_for(device)
        offloaded = self.offloaded_layers(model, copier)
        plan = self._plan(model, copier, tokens, stream, divisor)
        context = CallContext(
            model=model,
            device=device,
            depths=range(config.num_hidden_layers),
            tiles=cut_tiles(stream, plan.tile_size, device, self.parallelism.grid, ranks.rank),
            plan=plan,
            loss_chunk=loss_chunk_size(model, device.type),
            parallelism=self.parallelism,
            autocast=Autocast(device),
            callbacks=callbacks,
            holed_length=stream.holed_length,
        )
        handoff = Handoff(
            store=Store(plan.limits, copier),
            prefetcher=WeightPrefetcher(offloaded, copier),
            progress=ProgressTracker(config, context.tiles, torch.is_grad_enabled(), callbacks.on_progress),
        )
        if output_router_logits:
            handoff.aux_loss = MoeAuxLoss(model, ranks, balance_weight, stream.batches, self.parallelism.grid)
        with ranks.per_rank_rng(device):
            loss, correct = run_stages(context, handoff, tokens, stream.last_position, divisor)
        return CallResult(loss, correct, handoff.aux_loss.value if handoff.aux_loss else None)

    def spec(self, model: PreTrainedModel) -> TraceSpec:
        accumulates = any(x.grad is not None for x in model.parameters())
        return TraceSpec(
            model,
            model.device.type,
            self.parallelism.grid,
            self.attn_impl,
            accumulates=accumulates,
            tensor=self.parallelism.tensor.size,
            is_divided=self.parallelism.tensor.size > 1 or is_fsdp_managed(layers_of(model)[0]),
        )

    def offloaded_layers(self, model: PreTrainedModel, copies: copy_stream.Copier) -> Sequence[nn.Module]:
        """The layers whose frozen weights are on the host, after seeing to it that they are."""
        layers = list(layers_of(model)) if self.config.offload_weights and copies.has_host else []
        offload_layers(layers, copies)
        return layers

    def _plan(
        self, model: PreTrainedModel, copier: copy_stream.Copier, tokens: Tensor, stream: Stream, divisor: Tensor
    ) -> CallPlan:
        spec = self.spec(model)
        budget = self.budget or self.planner.free_budget(model, self.config, copier.has_host)
        choice = self.planner.choose(spec, len(stream), self.config, budget)
        if self.parallelism.ranks.size * self.parallelism.tensor.size > 1:
            agreed = self.parallelism.agree(model, tokens, stream, divisor, self.config, choice.plan)
            if agreed != replace(self.config, **_agreed_on(choice.plan)):
                choice = self.planner.choose(spec, len(stream), agreed, budget)
        if folder := choice.plan.limits.folder:
            check_space(folder, choice.memory.disk)
        liger = choose_liger(self.config.use_liger_kernel, model.config, model.device, model.dtype)
        return replace(choice.plan, liger=liger.is_on)

    def _deprecated_callbacks(self) -> Callbacks:
        if self.on_progress or self.on_losses:
            warn_deprecated("A callback on the engine", "model(..., callbacks=Callbacks(...))")
        return Callbacks(self.on_progress, self.on_losses)


def _count_labels(stream: Stream, vocabulary: int) -> int:
    _, labels, counts = stream.all_targets().unbind(1)
    if ((labels < 0) | (labels >= vocabulary)).any():
        raise Refused(f"labels must be {IGNORE} or token ids below {vocabulary}.")
    return int(counts.sum())


def _agreed_on(plan: CallPlan) -> dict[str, Any]:
    return {name: getattr(plan, name) for name in ("tile_size", "keep_attention", "keep_layers")}


keep_old_names(__name__)
