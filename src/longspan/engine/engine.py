"""One call of a prepared model: read its arguments, then run the stages in order."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import MoeModelOutputWithPast
from transformers.utils import ModelOutput

from longspan.attention.kernel import sum_dtype
from longspan.batch.row import IGNORE
from longspan.engine.arguments import check_others, flat_tokens
from longspan.engine.fused.fla_check import choose_fla
from longspan.engine.fused.liger_check import choose_liger
from longspan.engine.hf.structure import layers_of, text_config
from longspan.engine.hf.support import check_model
from longspan.engine.offload import copy_stream
from longspan.engine.offload.disk import check_space
from longspan.engine.offload.store import Store
from longspan.engine.offload.weights import WeightPrefetcher, offload_layers
from longspan.engine.outputs.hidden_states import TiledHiddenStates, held_by_caller
from longspan.engine.outputs.logprobs import TiledLogprobs
from longspan.engine.planner.choose import MemoryBudget, Planner
from longspan.engine.planner.footprint import TraceSpec
from longspan.engine.settings import CallPlan, EngineConfig, loss_chunk_size
from longspan.engine.shared_prefix import with_prefixes_shared
from longspan.engine.tiled.context import Callbacks, CallContext, Handoff
from longspan.engine.tiled.moe_aux_loss import MoeAuxLoss, RouterLogits
from longspan.engine.tiled.progress import ProgressTracker
from longspan.engine.tiled.rank_sync import Parallelism
from longspan.engine.tiled.replay import Autocast
from longspan.engine.tiled.stages import run_stages, run_up_to
from longspan.engine.tiled.stream import Stream, cut_tiles, make_stream, targets_of
from longspan.parallel.fsdp_hooks import is_fsdp_managed
from longspan.utils.devices import upload
from longspan.utils.errors import Refused


class CallResult(NamedTuple):
    loss: Tensor
    correct: Tensor  # labelled tokens that were the model's first guess
    balance: Tensor | None  # the experts' balance loss, which `loss` includes times its coefficient


@dataclass
class LogprobsOutput(ModelOutput):
    """A `ModelOutput`, in which DDP and FSDP find the tensors to hang their hooks on."""

    logprobs: Tensor | None = None
    is_first_guess: Tensor | None = None
    aux_loss: Tensor | None = None


@dataclass
class Engine:
    """How a prepared model runs its calls. It holds no state of any call, and is not changed once it is built."""

    config: EngineConfig = field(default_factory=EngineConfig)
    attn_impl: str = "auto"
    parallelism: Parallelism = field(default_factory=Parallelism)
    budget: MemoryBudget | None = None  # None: what is free at each call
    planner: Planner = field(default_factory=Planner)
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
        targets = targets_of(labels) if shift_labels is None else shift_labels
        tokens, rows = self._read(
            model, targets, input_ids, inputs_embeds, attention_mask, position_ids, others, stream
        )
        stream = stream or self._shared(rows, tokens)
        del targets, rows  # which may be many times as large as the stream
        labelled = int(stream.all_targets()[:, 2].sum())
        divisor = torch.as_tensor(labelled if num_items_in_batch is None else num_items_in_batch).reshape(())
        divisor = upload(divisor, model.device).to(sum_dtype(model.dtype))
        context, handoff = self._begin(model, tokens, stream, callbacks or Callbacks(), divisor)
        if _wants_routers(model, output_router_logits):
            handoff.aux_loss = self._aux_loss(model, stream, balance_weight)
        with self.parallelism.ranks.per_rank_rng(model.device):
            loss, correct = run_stages(context, handoff, tokens, stream.last_position, divisor)
        return CallResult(loss, correct, handoff.aux_loss.value if handoff.aux_loss else None)

    def logprobs(
        self,
        model: PreTrainedModel,
        labels: Tensor,
        temperature: float,
        input_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        output_router_logits: bool = False,
        callbacks: Callbacks | None = None,
        stream: Stream | None = None,
        **others: Any,
    ) -> LogprobsOutput:
        """Of `labels[:, 1:]`, with 0 where there is no label. With a `stream`, of its `all_targets`."""
        targets, is_batch = targets_of(labels), stream is None
        tokens, rows = self._read(
            model, targets, input_ids, inputs_embeds, attention_mask, position_ids, others, stream
        )
        stream = stream or self._shared(rows, tokens)
        context, handoff = self._begin(model, tokens, stream, callbacks or Callbacks())
        handoff.aux_loss = self._aux_loss(model, stream, 1.0) if output_router_logits else None
        stage = TiledLogprobs(context, handoff, len(stream.all_targets()), temperature)
        with self.parallelism.ranks.per_rank_rng(model.device):
            found = [run_up_to(stage.forward, context, handoff, tokens, stream.last_position), stage.is_first_guess]
        if is_batch:
            labelled = rows.targets != IGNORE
            numbers = stream.find_targets(torch.cat([*stream.numbers_of_rows()])[labelled], rows.targets[labelled])
            found = [_in_batch(x, numbers, rows.places[labelled], labels.shape)[:, :-1] for x in found]
        return LogprobsOutput(*found, stage.balance)

    def hidden_states(
        self,
        model: PreTrainedModel,
        input_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        output_router_logits: bool | None = None,
        **others: Any,
    ) -> MoeModelOutputWithPast:
        """Takes the backbone's arguments. Padding gets zeros."""
        given = inputs_embeds if input_ids is None else input_ids
        targets = torch.full(() if given is None else given.shape[:2], IGNORE, device="cpu")
        tokens, rows = self._read(model, targets, input_ids, inputs_embeds, attention_mask, position_ids, others)
        stream = self._shared(rows, tokens)
        routes = _wants_routers(model, output_router_logits)
        reserved = held_by_caller(model, targets.numel(), routes)
        context, handoff = self._begin(model, tokens, stream, Callbacks(), reserved=reserved)
        handoff.router_logits = RouterLogits(model) if routes else None
        stage = TiledHiddenStates(context, handoff)
        with self.parallelism.ranks.per_rank_rng(model.device):
            hidden = run_up_to(stage.forward, context, handoff, tokens, stream.last_position)
        numbers = torch.cat([*stream.numbers_of_rows()])
        hidden, *routed = (_in_batch(x, numbers, rows.places, targets.shape) for x in (hidden, *stage.router_logits))
        return MoeModelOutputWithPast(hidden, router_logits=tuple(x.flatten(0, 1) for x in routed) or None)

    def spec(self, model: PreTrainedModel) -> TraceSpec:
        accumulates = any(x.grad is not None for x in model.parameters())
        autocast = Autocast(model.device)
        dtype = autocast.dtype if autocast.enabled else model.dtype
        fla = choose_fla(model, model.device, dtype, self.parallelism.grid.size)
        return TraceSpec(
            model,
            model.device.type,
            self.parallelism.grid,
            self.attn_impl,
            accumulates=accumulates,
            tensor=self.parallelism.tensor.size,
            is_divided=self.parallelism.tensor.size > 1 or is_fsdp_managed(layers_of(model)[0]),
            liger=choose_liger(self.config.use_liger_kernel, model.config, model.device, model.dtype).is_on,
            fla=bool(fla and fla.is_on),
        )

    def offloaded_layers(self, model: PreTrainedModel, copies: copy_stream.Copier) -> Sequence[nn.Module]:
        """The layers whose frozen weights are on the host, after seeing to it that they are."""
        layers = list(layers_of(model)) if self.config.offload_weights and copies.has_host else []
        offload_layers(layers, copies)
        return layers

    def _read(
        self,
        model: PreTrainedModel,
        targets: Tensor,
        input_ids: Tensor | None,
        inputs_embeds: Tensor | None,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        others: dict[str, Any],
        stream: Stream | None = None,
    ) -> tuple[Tensor, Stream]:
        """The flattened batch, and its rows one after another unless there is a `stream`."""
        check_model(model, self.config.offload_weights)
        check_others(model, others, position_ids)
        tokens = flat_tokens(input_ids, inputs_embeds, targets, model.device)
        stream = stream or make_stream(targets, attention_mask, position_ids)
        _check_labels(stream, text_config(model).vocab_size)
        return tokens, stream

    def _shared(self, rows: Stream, tokens: Tensor) -> Stream:
        return with_prefixes_shared(rows, tokens) if self.share_prefix and not tokens.is_floating_point() else rows

    def _begin(
        self,
        model: PreTrainedModel,
        tokens: Tensor,
        stream: Stream,
        callbacks: Callbacks,
        divisor: Tensor | None = None,
        reserved: float = 0,
    ) -> tuple[CallContext, Handoff]:
        """Only a call that ends in the loss has a `divisor`. Its plan leaves `reserved` bytes of the device alone."""
        config, device, copier = text_config(model), model.device, copy_stream.copier_for(model.device)
        offloaded = self.offloaded_layers(model, copier)
        budget = self.budget or self.planner.free_budget(model, self.config, copier.has_host)
        budget = budget._replace(device=budget.device - reserved, spare=max(budget.spare - reserved, 0))
        plan = self._plan(model, budget, tokens, stream, divisor)
        context = CallContext(
            model=model,
            device=device,
            depths=range(config.num_hidden_layers),
            tiles=cut_tiles(stream, plan.tile_size, device, self.parallelism.grid, self.parallelism.ranks.rank),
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
        return context, handoff

    def _aux_loss(self, model: PreTrainedModel, stream: Stream, weight: float) -> MoeAuxLoss:
        return MoeAuxLoss(model, self.parallelism.ranks, weight, stream.batches, self.parallelism.grid)

    def _plan(
        self, model: PreTrainedModel, budget: MemoryBudget, tokens: Tensor, stream: Stream, divisor: Tensor | None
    ) -> CallPlan:
        spec = self.spec(model)
        liger = spec.liger
        if divisor is None:
            spec, divisor = spec.without_loss(), torch.ones((), device=model.device)
        choice = self.planner.choose(spec, len(stream), self.config, budget)
        if self.parallelism.ranks.size * self.parallelism.tensor.size > 1:
            agreed = self.parallelism.agree(model, tokens, stream, divisor, self.config, choice.plan)
            if agreed != replace(self.config, **_agreed_on(choice.plan)):
                choice = self.planner.choose(spec, len(stream), agreed, budget)
        if folder := choice.plan.limits.folder:
            check_space(folder, choice.memory.disk)
        return replace(choice.plan, liger=liger, fla=spec.fla)


def _check_labels(stream: Stream, vocabulary: int) -> None:
    labels = stream.targets[stream.targets != IGNORE]
    if ((labels < 0) | (labels >= vocabulary)).any():
        raise Refused(f"labels must be {IGNORE} or token ids below {vocabulary}.")


def _wants_routers(model: PreTrainedModel, asked: bool | None) -> bool:
    return getattr(text_config(model), "output_router_logits", False) if asked is None else asked


def _in_batch(values: Tensor, numbers: Tensor, places: Tensor, shape: torch.Size) -> Tensor:
    """[rows, length, ...], with `values[numbers]` at these `places` of the flattened batch and zeros elsewhere."""
    if len(values) == shape.numel() and torch.equal(numbers, places) and len(places) == len(values):
        return values.unflatten(0, shape)
    index = upload(numbers.new_full([shape.numel()], -1).index_put_([places], numbers).view(shape), values.device)
    values = values if len(values) else torch.cat([values, values.new_zeros(1, *values.shape[1:])])
    return values[index].masked_fill_((index < 0).view(*shape, *[1] * (values.ndim - 1)), 0)


def _agreed_on(plan: CallPlan) -> dict[str, Any]:
    return {name: getattr(plan, name) for name in ("tile_size", "keep_attention", "keep_layers")}
