"""The input and the results of a trace: a run of the engine on fake tensors that measures its memory and work."""

import math
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from longspan.engine.planner.meter import Work
from longspan.engine.planner.tower import VisualSizes
from longspan.parallel.grid import Grid


class TraceSpec(NamedTuple):
    """The model and the settings to trace."""

    model: PreTrainedModel  # real, or on the meta device
    device_type: str  # the device that the real run will use
    grid: Grid = Grid()
    attn_impl: str = "auto"
    packed: bool = False  # trace the frozen weights as quantised, although they are not quantised yet
    accumulates: bool = True  # the parameters already have gradients, as in every call of a step but the first
    tensor: int = 1  # the number of tensor-parallel ranks
    is_divided: bool = False  # the weights are split by tensor parallelism or sharded
    liger: bool = False  # the norms and the loss use Liger's kernels
    fla: bool = False  # linear attention uses flash-linear-attention's kernels
    sparse: bool = False  # sparse attention uses the fused kernels
    experts: bool = False  # a mixture's experts use the fused kernels
    visuals: VisualSizes = VisualSizes()  # no trace runs the tower, but a plan counts it

    @property
    def autocast(self) -> torch.dtype | None:
        """The dtype of the autocast that is active now, or None."""
        return torch.get_autocast_dtype(self.device_type) if torch.is_autocast_enabled(self.device_type) else None

    def without_loss(self) -> "TraceSpec":
        """Return the spec for a call that computes something other than the loss, so Liger's loss saves no memory."""
        return self._replace(liger=False)


class Droppable(NamedTuple):
    """Bytes per token of what a schedule need not hold, because it can be made again."""

    hidden: float  # a layer's input
    carried: tuple[float, ...]  # for each layer: its recurrent states and selected keys
    attention: tuple[float, ...]  # for each layer: attention's results


class Footprint(NamedTuple):
    """The memory and work of one rank at one tile size. Figures are per token on that rank, unless marked otherwise."""

    working: float  # bytes in total, not per token: the working memory, which does not grow with length
    resident: float  # bytes that are always on the device: rotary tables and indices
    hidden: float  # bytes stored for each layer: mainly its input
    attention: float  # further bytes stored for each layer, if attention's results are kept
    kv: float  # bytes of one layer's keys and values, per token of the whole stream
    kv_gradients: float  # bytes of the gradients of `kv`, also per token of the whole stream
    droppable: Droppable
    sent: float = 0  # bytes sent to other ranks, for each layer
    layer: Work = Work()  # work of an average layer, forward and backward, without the attention kernel
    forward: Work = Work()  # the forward pass's part of `layer`
    ends: Work = Work()  # work of the embedding and the head
    graph: float = 0  # bytes for each layer that keeps its autograd graph
    is_bound: bool = False  # whether these figures are an upper bound by formula, and not from a trace
    traced_tokens: int = 0  # `working` already includes the keys and values of this many tokens
    first_call_saving: float = 0  # how much smaller `working` is in a step's first call

    def of_first_call(self) -> "Footprint":
        """Return the footprint for the first call of a step, when the parameters have no gradients yet."""
        return self._replace(working=self.working - self.first_call_saving, first_call_saving=0)


class Graphs(NamedTuple):
    """The memory of layers that keep their autograd graphs and are not recomputed."""

    sizes: tuple[float, ...]  # bytes that each of the model's layers keeps for a token
    beyond: float = math.inf  # bytes that the loss or one tile's backward pass needs on top of all the graphs
    first_call_saving: float = 0  # how much smaller `beyond` is in a step's first call
    layer: Work = Work()  # as in `Footprint`, for a layer that is not recomputed

    def of_first_call(self) -> "Graphs":
        return self._replace(beyond=self.beyond - self.first_call_saving, first_call_saving=0)


class Trace(NamedTuple):
    peak: float  # bytes on the device, besides weights and their gradients
    footprint: Footprint
    flops: float = 0  # FLOPs of the traced layers and the head, including attention if its kernel is fused
    graphs: Graphs = Graphs(())
