"""All that differs between the tiled engine and the stock model, in the order in which a command meets it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from longspan.batch.row import Row
from longspan.engine.generation.decoder import Decoder
from longspan.engine.planner.choose import MemoryBudget, PlanChoice, Planner
from longspan.engine.planner.footprint import TraceSpec
from longspan.engine.tiled.rank_sync import Parallelism
from longspan.options.schema import BuildOptions

Batch = dict[str, Any]


class Activations(NamedTuple):
    parts: dict[str, float]  # bytes on the device, by name
    choice: PlanChoice | None  # None where nothing is planned
    is_bound: bool = False  # by arithmetic, and not traced


class Scores(NamedTuple):
    """For each row of a call, of its labelled tokens. Every rank that shares the call has them all."""

    logprobs: list[Tensor]
    is_first_guess: list[Tensor]
    balance: Tensor | None  # the experts' balance loss, if it was asked for


class Runner(ABC):
    has_planner: ClassVar[bool]  # it fits each call into a budget, and chooses its own kernels

    def __init__(self, options: BuildOptions) -> None:
        self.options = options

    # Building.

    @property
    @abstractmethod
    def can_offload_weights(self) -> bool: ...

    @abstractmethod
    def check_config(self, config: PreTrainedConfig, device_type: str) -> None:
        """Refuse what the configuration alone rules out."""

    @abstractmethod
    def loading_arguments(self) -> dict[str, object]:
        """For `from_pretrained`."""

    @abstractmethod
    def before_adapters(self, model: PreTrainedModel) -> None: ...

    @abstractmethod
    def check_model(self, model: PreTrainedModel) -> None:
        """Refuse a model that cannot train exactly. It may be on the meta device."""

    @abstractmethod
    def attach(
        self,
        model: nn.Module,
        parallelism: Parallelism | None = None,
        budget: MemoryBudget | None = None,
        planner: Planner | None = None,
    ) -> None:
        """The last step of building."""

    # Planning.

    @abstractmethod
    def activations(
        self, spec: TraceSpec, rows: int, tokens: int, planner: Planner, budget: MemoryBudget, exact: bool
    ) -> Activations:
        """Of a call with so many `rows`, and `tokens` in all of them."""

    @abstractmethod
    def memory_remedies(self, device: torch.device, capacity: float | None, tile_size: int | None) -> list[str]:
        """What to try after running out. `capacity` and `tile_size` are those that were planned with, if known."""

    # Training.

    @abstractmethod
    def watch_layers(self, model: nn.Module, on_layer: Callable[[], None]) -> None:
        """Give a sign of life in each layer, if `loss` reports no progress."""

    @abstractmethod
    def loss(
        self,
        model: nn.Module,
        batch: Batch,
        device: torch.device,
        labelled: int,
        share: float,
        on_progress: Callable[[float], None],
    ) -> tuple[Tensor, Tensor]:
        """A call's part of its step's mean loss, and how many labels were the model's first guess.

        `batch` is on the host. It has this `share` of the step's `labelled` tokens.
        """

    def scores(
        self,
        model: nn.Module,
        rows: Sequence[Row],
        batches: Sequence[int] | None,
        device: torch.device,
        balances: bool,
        on_progress: Callable[[float], None],
    ) -> Scores:
        """Under autograd. With `batches`, as `tree_batch` takes them, the rows share their prefixes."""
        raise NotImplementedError

    # Inference.

    @abstractmethod
    def check_generation(self, model: PreTrainedModel) -> None: ...

    @abstractmethod
    def decoder(self, model: PreTrainedModel) -> Decoder | None:
        """For an attached model. None leaves generation to transformers."""

    @abstractmethod
    def token_losses(self, model: nn.Module, batch: Batch, on_losses: Callable[[Tensor, Tensor], None]) -> None:
        """Give `on_losses` the positions and losses of one row's labelled tokens that this rank computes."""
