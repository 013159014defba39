"""`--engine stock`: the plain model with transformers' own checkpointing, on one rank for each row."""

import math
from collections.abc import Callable, Sequence

import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig, PreTrainedModel

from longspan.batch.row import IGNORE, Row
from longspan.engine.hf.support import quantisation
from longspan.engine.planner.choose import MemoryBudget, Planner
from longspan.engine.planner.footprint import TraceSpec
from longspan.engine.planner.stock import rough_stock_activations, stock_activations
from longspan.engine.planner.trace import UNTRACEABLE
from longspan.engine.tiled.rank_sync import Parallelism
from longspan.models.runners.base import Activations, Batch, Runner, Scores
from longspan.options.schema import ModelOptions
from longspan.utils.errors import Refused

# Quantisations and model types whose stock code fetches its CUDA kernels.
_FETCHING = ("mxfp4", "nvfp4", "fp8", "fbgemm_fp8", "eetq", "rwkv")
_LOSS_CHUNK = 1024  # tokens whose logits are in fp32 at once


class StockRunner(Runner):
    has_planner = False

    @property
    def can_offload_weights(self) -> bool:
        return False

    def check_config(self, config: PreTrainedConfig, device_type: str) -> None:
        check_stock_kernels(config, self.options, device_type)

    def loading_arguments(self) -> dict[str, object]:
        return {} if self.options.attn_impl == "auto" else {"attn_implementation": self.options.attn_impl}

    def before_adapters(self, model: PreTrainedModel) -> None:
        if model.supports_gradient_checkpointing:
            # transformers is renaming this method; 5.17 has only the old name.
            enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable({"use_reentrant": False})

    def check_model(self, model: PreTrainedModel) -> None:
        """Any model is exact in its own code."""

    def attach(
        self,
        model: nn.Module,
        parallelism: Parallelism | None = None,
        budget: MemoryBudget | None = None,
        planner: Planner | None = None,
    ) -> None:
        """The model stays as it is."""

    def activations(
        self, spec: TraceSpec, rows: int, tokens: int, planner: Planner, budget: MemoryBudget, exact: bool
    ) -> Activations:
        length = math.ceil(tokens / rows)
        try:
            return Activations({"activations": stock_activations(spec, rows, length)}, None)
        except UNTRACEABLE:
            return Activations({"activations": rough_stock_activations(spec, rows, length)}, None, is_bound=True)

    def memory_remedies(self, device: torch.device, capacity: float | None, tile_size: int | None) -> list[str]:
        return ["do without the stock engine, which holds a whole row's activations (use --engine tiled)"]

    def watch_layers(self, model: nn.Module, on_layer: Callable[[], None]) -> None:
        for layers in model.modules():
            if isinstance(layers, nn.ModuleList):
                for layer in layers:
                    layer.register_forward_pre_hook(lambda *_: on_layer())

    def loss(
        self,
        model: nn.Module,
        batch: Batch,
        device: torch.device,
        labelled: int,
        share: float,
        on_progress: Callable[[float], None],
    ) -> tuple[Tensor, Tensor]:
        batch = {name: x.to(device) if isinstance(x, Tensor) else x for name, x in batch.items()}
        output = model(**batch, use_cache=False)  # not every stock model heeds num_items_in_batch
        correct = (output.logits.argmax(-1)[:, :-1] == batch["labels"][:, 1:]).sum()
        return output.loss * share, correct

    def scores(
        self,
        model: nn.Module,
        rows: Sequence[Row],
        batches: Sequence[int] | None,
        device: torch.device,
        balances: bool,
        on_progress: Callable[[float], None],
    ) -> Scores:
        ids = [torch.from_numpy(row.ids).to(device, torch.long) for row in rows]
        batch = {"input_ids": ids, "attention_mask": list(map(torch.ones_like, ids))}
        asked = {"output_router_logits": True} if balances else {}
        output = model(
            **{name: pad_sequence(x, batch_first=True) for name, x in batch.items()}, **asked, use_cache=False
        )
        logprobs, hits = [], []
        for row, logits in zip(rows, output.logits, strict=True):
            labels = torch.from_numpy(row.labels[1:]).to(device, torch.long)
            logits, labels = logits[: len(labels)][labels != IGNORE].float(), labels[labels != IGNORE]
            logprobs.append(-nn.functional.cross_entropy(logits, labels, reduction="none"))
            hits.append((logits.argmax(-1) == labels).float())
        return Scores(logprobs, hits, output.aux_loss if balances else None)

    def check_generation(self, model: PreTrainedModel) -> None:
        """Any model is exact in its own code."""

    def decoder(self, model: PreTrainedModel) -> None:
        return None

    @torch.no_grad()
    def token_losses(self, model: nn.Module, batch: Batch, on_losses: Callable[[Tensor, Tensor], None]) -> None:
        logits, targets = model(input_ids=batch["input_ids"], use_cache=False).logits[0], batch["labels"][0, 1:]
        for positions in (targets != IGNORE).nonzero().flatten().split(_LOSS_CHUNK):
            losses = nn.functional.cross_entropy(logits[positions].float(), targets[positions], reduction="none")
            on_losses(positions, losses)


def check_stock_kernels(config: PreTrainedConfig, options: ModelOptions, device_type: str) -> None:
    """Refuse what would download and run a kernel from the hub, unless the user trusts such code."""
    if options.trust_remote_code:
        return
    allow = "To let transformers download and run it, add --trust_remote_code true."
    if options.attn_impl.startswith("flash_attention_"):
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
        compatible = getattr(kind, "_compatible_flash_implementations", None) or [options.attn_impl]
        is_installed = getattr(transformers.utils, f"is_flash_attn_{options.attn_impl[-1]}_available")()
        if not is_installed or options.attn_impl not in compatible:
            raise Refused(
                f"With --engine stock, --attn_impl {options.attn_impl} would be a kernel from the hub here. "
                f"Use --attn_impl sdpa, or install its package. {allow}"
            )
    for name in (config.model_type, quantisation(config).get("quant_method")):
        if device_type == "cuda" and name in _FETCHING:
            raise Refused(f"On a GPU transformers runs {name} models with a kernel from the hub. {allow}")
