"""The two ways to run a model's layers: in tiles by the engine, or whole by transformers (`--engine stock`)."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig, PreTrainedModel

from longspan.batch.row import IGNORE, Row
from longspan.engine import prepare
from longspan.engine.classifier import logits_of_rows
from longspan.engine.engine import Engine, Progress
from longspan.engine.fused.liger import check_liger
from longspan.engine.generation.decoder import Decoder
from longspan.engine.hf import support
from longspan.engine.hf.embed_and_head import steady_length
from longspan.engine.hf.structure import text_config
from longspan.engine.offload import copy_stream
from longspan.engine.planner.choose import Planner
from longspan.engine.planner.generation import plan_generation
from longspan.engine.planner.memory import MemoryBudget
from longspan.engine.prepare import causal_lm, engine_of
from longspan.engine.settings import EngineConfig
from longspan.engine.tiled.heads import CrossEntropy, Head, Output
from longspan.engine.tiled.rank_sync import Parallelism
from longspan.engine.tiled.stream import targets_of
from longspan.engine.token_batch import TokenBatch
from longspan.engine.vision.inputs import stock_inputs
from longspan.models.hub_code import check_stock_kernels
from longspan.options.schema import BuildOptions, LengthOptions
from longspan.parallel.ranks import Ranks
from longspan.utils.devices import upload
from longspan.utils.errors import Refused
from longspan.utils.swap import swapped

_LOSS_CHUNK = 1024  # tokens whose logits the stock runner converts to fp32 at once


@dataclass(frozen=True)
class Runner(ABC):
    options: BuildOptions

    @abstractmethod
    def check_config(self, config: PreTrainedConfig, device_type: str) -> None:
        """Refuse what the configuration alone rules out."""

    @abstractmethod
    def attach(
        self,
        model: nn.Module,
        parallelism: Parallelism | None = None,
        budget: MemoryBudget | None = None,
        planner: Planner | None = None,
    ) -> None:
        """Make the model ready for `run`. This is the last step of building it."""

    @abstractmethod
    def run(
        self,
        model: nn.Module,
        rows: Sequence[Row],
        head: Head,
        tree: Sequence[int] | None = None,
        on_progress: Progress | None = None,
    ) -> Output:
        """Run one forward pass on `rows`, each a single document. `tree` is as for `TokenBatch.from_rows`.

        `head` is `CrossEntropy`, which gives one loss, or `Logprobs`, which gives a value for each label, row after
        row.
        """

    @abstractmethod
    def classify(
        self,
        model: nn.Module,
        rows: Sequence[Row],
        tree: Sequence[int] | None = None,
        on_progress: Progress | None = None,
    ) -> Tensor:
        """Like `run`, for a classifier or a reward model. Returns its logits in fp32, as [rows, classes]."""

    def decoder(self, model: PreTrainedModel) -> Decoder | None:
        """The decoder that generates replies with a model after `attach`.

        None means that transformers generates them.
        """
        return None


class TiledRunner(Runner):
    def check_config(self, config: PreTrainedConfig, device_type: str) -> None:
        support.check_config(config)
        if self.options.use_liger_kernel is True:
            check_liger(device_type)
        if self.options.offload_weights and not self.options.can_offload_weights:
            raise Refused("--offload_weights cannot move 8-bit weights. Drop --offload_weights, or use --quant_bits 4.")

    def attach(
        self,
        model: nn.Module,
        parallelism: Parallelism | None = None,
        budget: MemoryBudget | None = None,
        planner: Planner | None = None,
    ) -> None:
        config, attn_impl = engine_config(self.options), self.options.attn_impl
        prepare.attach(model, Engine(config, attn_impl, parallelism or Parallelism(), budget, planner or Planner()))

    def run(
        self,
        model: nn.Module,
        rows: Sequence[Row],
        head: Head,
        tree: Sequence[int] | None = None,
        on_progress: Progress | None = None,
    ) -> Output:
        batch = TokenBatch.from_rows(rows, tree)
        output = prepare.run(model, batch, head, on_progress)
        if head.is_scalar:
            return output
        places = upload(batch.targets_of(rows), output.value.device)
        assert output.correct is not None
        return output._replace(value=output.value[places], correct=output.correct[places])

    def classify(
        self,
        model: nn.Module,
        rows: Sequence[Row],
        tree: Sequence[int] | None = None,
        on_progress: Progress | None = None,
    ) -> Tensor:
        pad = text_config(causal_lm(model)).pad_token_id
        return logits_of_rows(rows, tree, pad, lambda batch, head: prepare.run(model, batch, head, on_progress))

    def decoder(self, model: PreTrainedModel) -> Decoder:
        engine, copier = engine_of(model), copy_stream.copier_for(model.device)
        assert engine.budget
        ranks = engine.parallelism.ranks
        plan = plan_generation(model, engine.config, engine.attn_impl, engine.budget, ranks.size)
        offloaded = engine.offloaded_layers(model, copier)
        return Decoder(model, plan, copier, ranks, offloaded, steady_length(text_config(model)))


class StockRunner(Runner):
    """The unmodified model on a padded batch, with transformers' own gradient checkpointing."""

    def check_config(self, config: PreTrainedConfig, device_type: str) -> None:
        check_stock_kernels(config, self.options, device_type)

    def attach(
        self,
        model: nn.Module,
        parallelism: Parallelism | None = None,
        budget: MemoryBudget | None = None,
        planner: Planner | None = None,
    ) -> None:
        if (lm := causal_lm(model)).supports_gradient_checkpointing:
            # transformers is renaming this method; 5.17 has only the old name.
            enable = getattr(lm, "activation_checkpointing_enable", None) or lm.gradient_checkpointing_enable
            enable({"use_reentrant": False})

    def run(
        self,
        model: nn.Module,
        rows: Sequence[Row],
        head: Head,
        tree: Sequence[int] | None = None,
        on_progress: Progress | None = None,
    ) -> Output:
        device = causal_lm(model).device

        def padded(columns: Sequence[Tensor], value: int = 0) -> Tensor:
            return pad_sequence(list(columns), batch_first=True, padding_value=value).to(device, torch.long)

        ids = [torch.from_numpy(row.ids) for row in rows]
        labels = padded([torch.from_numpy(row.labels) for row in rows], IGNORE)
        arguments: dict[str, object] = {
            "input_ids": padded(ids),
            **stock_inputs(causal_lm(model), padded(ids), [row.visuals for row in rows]),
            "attention_mask": padded(list(map(torch.ones_like, ids))),
        }
        if head.routers or getattr(text_config(model), "output_router_logits", False):
            arguments["output_router_logits"] = head.routers
        if isinstance(head, CrossEntropy):
            # The model's loss is a mean over this batch. Not every model heeds `num_items_in_batch`.
            output = model(**arguments, labels=labels, use_cache=False)
            correct = (output.logits.argmax(-1)[:, :-1] == labels[:, 1:]).sum()
            return Output(output.loss * (sum(row.trained for row in rows) / head.divisor), correct)
        output, targets = model(**arguments, use_cache=False), targets_of(labels).flatten()
        logits, places = output.logits.flatten(0, 1), (targets != IGNORE).nonzero().flatten()
        # Under autograd all chunks would be kept anyway, and each would get a gradient of the size of all logits.
        chunks = [places] if torch.is_grad_enabled() else places.split(_LOSS_CHUNK)
        losses = [cross_entropy(logits[x].float(), targets[x], reduction="none") for x in chunks]
        correct = (logits.argmax(-1) == targets)[places].float()
        return Output(-torch.cat(losses), correct, output.aux_loss if head.routers else None)

    def classify(
        self,
        model: nn.Module,
        rows: Sequence[Row],
        tree: Sequence[int] | None = None,
        on_progress: Progress | None = None,
    ) -> Tensor:
        lm, ids = causal_lm(model), [torch.from_numpy(row.ids).long() for row in rows]
        if (pad := text_config(lm).pad_token_id) is None:  # a batch needs one, and any that ends no row will do
            pad = min(set(range(len(rows) + 1)) - {int(x[-1]) for x in ids})
        mask = pad_sequence(list(map(torch.ones_like, ids)), batch_first=True).to(lm.device)
        batch = pad_sequence(ids, batch_first=True, padding_value=pad).to(lm.device)
        visuals = stock_inputs(lm, batch, [row.visuals for row in rows])
        with swapped(text_config(lm), "pad_token_id", pad):
            return model(input_ids=batch, attention_mask=mask, **visuals, use_cache=False).logits.float()


def choose_runner(options: BuildOptions) -> Runner:
    return TiledRunner(options) if options.is_tiled else StockRunner(options)


def engine_config(options: LengthOptions) -> EngineConfig:
    asked = {field.name: getattr(options, field.name) for field in dataclasses.fields(EngineConfig)}
    return EngineConfig(**{name: value for name, value in asked.items() if value != "auto"})


def holds_tree(model: nn.Module, ranks: Ranks, tokens: int, longest: int) -> bool:
    """Whether all `ranks` have the memory to run a prefix tree of `tokens` tokens in one pass.

    `longest` is the length of the tree's longest row. The model's weights must not be sharded.
    """
    engine, lm = engine_of(model), causal_lm(model)
    assert engine.budget
    own = engine.planner.holds_tree(engine.spec(lm), tokens, longest, engine.config, engine.budget)
    return all(ranks.compare([own], lm.device)[0])


def trace_ahead(model: nn.Module, tokens: int, ends_in_loss: bool) -> None:
    """Trace the memory of a training pass of `tokens` tokens now, so that the planner has it cached.

    Two cases are traced: a step's first pass, and a later pass that adds to existing gradients.
    """
    engine = engine_of(model)
    assert engine.budget
    spec = engine.spec(causal_lm(model))
    spec = spec if ends_in_loss else spec.without_loss()
    for accumulates in (False, True):
        engine.planner.choose(spec._replace(accumulates=accumulates), tokens, engine.config, engine.budget)
