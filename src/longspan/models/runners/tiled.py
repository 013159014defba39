"""`--engine tiled`: longspan's engine."""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from longspan.batch.row import IGNORE, Row
from longspan.engine.engine import Engine
from longspan.engine.fused.liger import check_liger
from longspan.engine.generation.decoder import Decoder
from longspan.engine.hf.embed_and_head import steady_length
from longspan.engine.hf.structure import text_config
from longspan.engine.hf.support import check_config, check_model
from longspan.engine.offload import copy_stream
from longspan.engine.planner.choose import MemoryBudget, Planner
from longspan.engine.planner.footprint import TraceSpec
from longspan.engine.planner.generation import plan_generation
from longspan.engine.prepare import attach, causal_lm, engine_of
from longspan.engine.selfcheck.parity import check_exact, check_generation
from longspan.engine.settings import EngineConfig
from longspan.engine.shared_prefix import tree_of_rows
from longspan.engine.tiled.context import Callbacks
from longspan.engine.tiled.rank_sync import Parallelism
from longspan.models.runners.base import Activations, Batch, Runner, Scores
from longspan.options.schema import LengthOptions
from longspan.parallel.ranks import Ranks
from longspan.utils.devices import GIB, upload
from longspan.utils.errors import Refused


def engine_config(options: LengthOptions) -> EngineConfig:
    asked = {field.name: getattr(options, field.name) for field in dataclasses.fields(EngineConfig)}
    return EngineConfig(**{name: value for name, value in asked.items() if value != "auto"})


def tree_batch(rows: Sequence[Row], batches: Sequence[int], device: torch.device) -> Batch:
    """For `loss` and `token_losses`. `batches` has a number for each row, which is equal within one balance loss."""
    ids, stream = tree_of_rows([row.ids for row in rows], [row.labels for row in rows], batches)
    return {"input_ids": ids.unsqueeze(0).to(device), "labels": ids.unsqueeze(0), "stream": stream}


def holds_tree(model: nn.Module, ranks: Ranks, tokens: int, longest: int) -> bool:
    """Whether every one of `ranks` has room for it, for a model whose weights are not sharded."""
    engine, lm = engine_of(model), causal_lm(model)
    assert engine.budget
    own = engine.planner.holds_tree(engine.spec(lm), tokens, longest, engine.config, engine.budget)
    return all(ranks.compare([own], lm.device)[0])


def trace_ahead(model: nn.Module, tokens: int, ends_in_loss: bool) -> None:
    """Make the traces that a training call of so many `tokens` will be planned by, as a step's first or a later one."""
    engine = engine_of(model)
    assert engine.budget
    spec = engine.spec(causal_lm(model))
    spec = spec if ends_in_loss else spec.without_loss()
    for accumulates in (False, True):
        engine.planner.choose(spec._replace(accumulates=accumulates), tokens, engine.config, engine.budget)


class TiledRunner(Runner):
    has_planner = True

    @property
    def can_offload_weights(self) -> bool:
        return self.options.quant_bits != 8

    def check_config(self, config: PreTrainedConfig, device_type: str) -> None:
        check_config(config)
        if self.options.use_liger_kernel is True:
            check_liger(device_type)
        if self.options.offload_weights and not self.can_offload_weights:
            raise Refused("--offload_weights cannot move 8-bit weights. Use --quant_bits 4, or leave it out.")

    def loading_arguments(self) -> dict[str, object]:
        return {}

    def before_adapters(self, model: PreTrainedModel) -> None:
        """Nothing: the engine recomputes by itself."""

    def check_model(self, model: PreTrainedModel) -> None:
        check_model(model)
        check_exact(model)

    def attach(
        self,
        model: nn.Module,
        parallelism: Parallelism | None = None,
        budget: MemoryBudget | None = None,
        planner: Planner | None = None,
    ) -> None:
        config, attn_impl = engine_config(self.options), self.options.attn_impl
        engine = Engine(config, attn_impl, parallelism or Parallelism(), budget, planner or Planner())
        attach(model, dataclasses.replace(engine, share_prefix=False))  # the commands pass trees, from `tree_batch`

    def activations(
        self, spec: TraceSpec, rows: int, tokens: int, planner: Planner, budget: MemoryBudget, exact: bool
    ) -> Activations:
        choice = planner.choose(spec, tokens, engine_config(self.options), budget, exact)
        memory = choice.memory
        parts = {
            "tile": memory.tile,
            "K/V": memory.kv,
            "positions": memory.positions,
            "store": memory.stored,
            "graphs": memory.graphs,
        }
        return Activations(parts, choice, choice.footprint.is_bound)

    def memory_remedies(self, device: torch.device, capacity: float | None, tile_size: int | None) -> list[str]:
        remedies = []
        if self.options.offload == "none":
            remedies.append("use --offload auto")
        if capacity:
            remedies.append(f"plan for less with --device_memory {0.85 * capacity / GIB:.1f}GiB")
        else:
            remedies.append("plan for less with a lower --device_memory")
        if not tile_size:
            remedies.append("lower --tile_size")
        elif tile_size > 1:
            remedies.append(f"lower --tile_size from {tile_size} to {tile_size // 2}")
        if device.type == "cuda":
            remedies.append("share each row among more GPUs with --sequence_parallel_size")
        return remedies

    def watch_layers(self, model: nn.Module, on_layer: Callable[[], None]) -> None:
        """Nothing: `loss` reports every tile."""

    def loss(
        self,
        model: nn.Module,
        batch: Batch,
        device: torch.device,
        labelled: int,
        share: float,
        on_progress: Callable[[float], None],
    ) -> tuple[Tensor, Tensor]:
        batch = batch | {"input_ids": upload(batch["input_ids"], device)}  # the engine reads all else on the host
        output = model(**batch, num_items_in_batch=labelled, balance_weight=share, callbacks=Callbacks(on_progress))
        return output.loss, output.correct_tokens

    def scores(
        self,
        model: nn.Module,
        rows: Sequence[Row],
        batches: Sequence[int] | None,
        device: torch.device,
        balances: bool,
        on_progress: Callable[[float], None],
    ) -> Scores:
        ids, stream = tree_of_rows(
            [x.ids for x in rows], [x.labels for x in rows], batches or [0] * len(rows), bool(batches)
        )
        batch = {"input_ids": upload(ids.unsqueeze(0), device), "labels": ids.unsqueeze(0), "stream": stream}
        output = model(**batch, logprobs_at=1.0, output_router_logits=balances, callbacks=Callbacks(on_progress))
        tokens, targets = [], []
        for row, numbers in zip(rows, stream.numbers_of_rows(), strict=True):
            labels = torch.from_numpy(row.labels[1:])
            tokens.append(numbers[:-1][labels != IGNORE])
            targets.append(labels[labels != IGNORE])
        places, sizes = (
            upload(stream.find_targets(torch.cat(tokens), torch.cat(targets)), device),
            list(map(len, tokens)),
        )
        logprobs, hits = (list(x[places].split(sizes)) for x in (output.logprobs, output.is_first_guess))
        return Scores(logprobs, hits, output.aux_loss)

    def check_generation(self, model: PreTrainedModel) -> None:
        check_generation(model)

    def decoder(self, model: PreTrainedModel) -> Decoder:
        engine, copier = engine_of(model), copy_stream.copier_for(model.device)
        assert engine.budget
        ranks = engine.parallelism.ranks
        plan = plan_generation(model, engine.config, engine.attn_impl, engine.budget, ranks.size)
        offloaded = engine.offloaded_layers(model, copier)
        return Decoder(model, plan, copier, ranks, offloaded, steady_length(text_config(model)))

    @torch.no_grad()
    def token_losses(self, model: nn.Module, batch: Batch, on_losses: Callable[[Tensor, Tensor], None]) -> None:
        model(**batch, callbacks=Callbacks(on_losses=on_losses))
